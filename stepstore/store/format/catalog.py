"""Naming the models and runs of a store, and finding them."""

import re

from stepstore.errors import DamagedStoreError, StepstoreError
from stepstore.store.folders.base import Folder
from stepstore.store.folders.locations import Location, open_folder
from stepstore.store.folders.overlapping import map_requests
from stepstore.store.format import records

WEIGHTS = "weights"


def check_name(what: str, name: str) -> None:
    """Refuse a name for a model or run that would not be a safe folder name."""
    if not re.fullmatch(r"[^\W_][\w.+=@,-]{0,199}", name) or name.lower() in (WEIGHTS, records.METADATA):
        raise StepstoreError(
            f"{name!r} cannot name a {what}; start with a letter or digit, go on with those or . _ - +, "
            f"and avoid '{WEIGHTS}'."
        )


def factor_name(name: str, factor: float) -> str:
    """Name the run of one scaling factor, such as `top10_x-5`."""
    return f"{name}_x{float(factor) + 0.0!r}".removesuffix(".0")  # Adding 0.0 turns -0.0 into 0.0.


def check_store(store: Folder) -> None:
    """Refuse a location to which a store cannot be written."""
    store.require_writable()
    if store.parent.size(store.name) is not None or store.name.lower().endswith(".zip"):
        raise StepstoreError(f"{store} names a file; give a folder as the store (export makes zip files).")
    if store.size(records.METADATA) is not None and (kind := records.kind_of(store)) != "store":
        raise StepstoreError(f"{store} is a {kind or 'foreign Zarr'} folder; give the top folder of a store.")


def locate(location: Location) -> Folder:
    """Return the folder of a store, model or run. A link to a run is followed, unless it has weights beside it."""
    folder = open_folder(location)
    target = folder.link_target
    return target if target is not folder and has_weights(target.parent) > has_weights(folder.parent) else folder


def has_weights(model_folder: Folder) -> bool:
    return (model_folder / WEIGHTS).size(records.METADATA) is not None


def children(folder: Folder, outline: records.Outline | None = None) -> list[Folder]:
    """Return the folders inside a store or model. Where listing is impossible, its outline names them."""
    if folder.listable:
        names = folder.children()
    else:
        outline = outline or records.read_outline(folder) or records.Outline()
        names = sorted(name for name in outline.nodes if "/" not in name)
    return [folder / name for name in names if not name.startswith(".")]


def not_found(what: str, folder: Folder, remedy: str) -> StepstoreError:
    """Return the error for a place that does not hold what the user said."""
    or_hidden = ", or your credentials may not read it" if folder.writable and not folder.listable else ""
    return StepstoreError(f"No {what} at {folder}{or_hidden}; {remedy}.")


def find_groups(folder: Folder) -> list[Folder]:
    """Return the folders of all runs and weights at or below a store, model or run."""
    if (outline := records.read_outline(folder)) is None:
        raise not_found("stepstore data", folder, "give STORE, STORE/MODEL or STORE/MODEL/RUN")
    return _groups_below(folder, outline)


def _groups_below(folder: Folder, outline: records.Outline) -> list[Folder]:
    def groups_in(child: Folder) -> list[Folder]:
        try:
            found = records.read_outline(child)
        except DamagedStoreError:
            return [child]  # The damage is reported when the group is opened.
        return _groups_below(child, found) if found else []

    if outline.kind not in ("store", "model"):
        return [folder]
    return [group for groups in map_requests(folder, groups_in, children(folder, outline)) for group in groups]


def find_runs(folder: Folder) -> list[Folder]:
    return [group for group in find_groups(folder) if group.name != WEIGHTS]
