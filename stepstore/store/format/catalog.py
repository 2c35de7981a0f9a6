"""Naming the models and runs of a store, and finding them."""

import re
from contextlib import suppress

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
        if kind is None and identify(store)[0]:
            raise without_metadata(store)
        raise StepstoreError(f"{store} is a {kind or 'foreign Zarr'} folder; give the top folder of a store.")


def locate(location: Location) -> Folder:
    """Return the folder of a store, model or run. A link to a run is followed, unless it has weights beside it."""
    folder = open_folder(location)
    target = folder.link_target
    return target if target is not folder and has_weights(target.parent) > has_weights(folder.parent) else folder


def has_weights(model_folder: Folder) -> bool:
    return (model_folder / WEIGHTS).size(records.METADATA) is not None


def has_commits(folder: Folder) -> bool:
    """Tell whether a folder has the committed prompts of a run, in their place or set aside."""
    if not folder.listable:
        return any(folder.size(key) is not None for key in (records.COMPLETE, records.commit_key(0)))
    return bool(folder.walk(records.COMMITS) or folder.walk(records.SET_ASIDE))


def identify(folder: Folder) -> tuple[str | None, records.Outline | None]:
    """Return a folder's kind and outline. A group with damaged metadata has no outline, and is known by its files."""
    with suppress(DamagedStoreError):
        if outline := records.read_outline(folder):
            return outline.kind, outline
    if kind := _kind_of_damaged_group(folder):
        return kind, None
    return None if folder.size(records.METADATA) is None else kind_by_members(folder), None


def kind_by_members(folder: Folder) -> str | None:
    """Tell a model or a store by the groups inside it."""
    kinds = {_own_kind(child) for child in _children(folder)} if folder.listable else set()
    if kinds & {"run", WEIGHTS}:
        return "model"
    return "store" if "model" in kinds else None


def _kind_of_damaged_group(folder: Folder) -> str | None:
    if folder.name == WEIGHTS and folder.size(records.METADATA) is not None:
        return WEIGHTS
    return "run" if has_commits(folder) else None


def _own_kind(folder: Folder) -> str | None:
    with suppress(DamagedStoreError):
        return records.kind_of(folder)
    return None


def _children(folder: Folder, outline: records.Outline | None = None) -> list[Folder]:
    """Return the folders inside a store or model. Where listing is impossible, its outline names them."""
    if folder.listable:
        return [folder / name for name in folder.children() if not name.startswith(".")]
    if outline is None or not outline.nodes:
        raise without_metadata(folder)
    # Every path below a member repeats its name, so damage to one of them hides nothing.
    names = {path.partition("/")[0] for path in outline.nodes}
    return [folder / name for name in sorted(names) if re.fullmatch(r"[^.?#\\][^?#\\]*", name)]


def members(folder: Folder, outline: records.Outline | None) -> list[tuple[Folder, str, records.Outline | None]]:
    """Return the stepstore groups inside a store or model, damaged ones included, as `identify` describes them."""

    def identified(child: Folder) -> tuple[Folder, str | None, records.Outline | None]:
        kind, own = identify(child)
        listed = records.decode_outline(bytes(outline.nodes.get(child.name, b""))) if outline and not kind else None
        if listed and listed.attributes.get("stepstore") in records.KINDS:
            # A folder without a zarr.json has been removed or is being written, unless there are groups in it.
            has_groups = child.listable and listed.kind == "model" and any(map(_own_kind, _children(child)))
            kind = listed.kind if has_groups or child.size(records.METADATA) is not None else None
        return child, kind, own

    return [
        (child, kind, own) for child, kind, own in map_requests(folder, identified, _children(folder, outline)) if kind
    ]


def without_metadata(folder: Folder) -> DamagedStoreError:
    """Return the error for a group of ours whose zarr.json no longer says so."""
    fault = "is missing" if folder.size(records.METADATA) is None else "has lost stepstore's metadata"
    return records.damaged(folder, records.METADATA, fault)


def not_found(what: str, folder: Folder, remedy: str) -> StepstoreError:
    """Return the error for a place that does not hold what the user said."""
    or_hidden = ", or your credentials may not read it" if folder.writable and not folder.listable else ""
    return StepstoreError(f"No {what} at {folder}{or_hidden}; {remedy}.")


def find_groups(folder: Folder) -> list[Folder]:
    """Return the folders of all runs and weights at or below a store, model or run. Damaged ones fail when opened."""
    kind, outline = identify(folder)
    if kind is None:
        raise no_data(folder)
    return _groups_below(folder, kind, outline)


def no_data(folder: Folder) -> StepstoreError:
    """Return the error for a folder that `identify` does not know."""
    try:
        records.read_outline(folder)
    except DamagedStoreError as error:
        return error
    return not_found("stepstore data", folder, "give STORE, STORE/MODEL or STORE/MODEL/RUN")


def _groups_below(folder: Folder, kind: str, outline: records.Outline | None) -> list[Folder]:
    if kind not in ("store", "model"):
        return [folder]
    return [group for member in members(folder, outline) for group in _groups_below(*member)]


def find_runs(folder: Folder) -> list[Folder]:
    return [group for group in find_groups(folder) if group.name != WEIGHTS]
