"""Naming the models and runs of a store, and finding them."""

import re

from stepstore.errors import DamagedStoreError, StepstoreError
from stepstore.store.folders.base import Folder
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


def children(folder: Folder) -> list[Folder]:
    """Return the folders inside a store or model. Where listing is impossible, the metadata names them."""
    if folder.listable:
        names = folder.children()
    else:
        listed = (records.read_group_metadata(folder) or {}).get("consolidated_metadata") or {}
        names = sorted(name for name in listed.get("metadata", {}) if "/" not in name)
    return [folder / name for name in names if not name.startswith(".")]


def members(folder: Folder) -> list[Folder]:
    """Return the children that have their zarr.json, and so exist as groups."""
    return [child for child in children(folder) if child.size(records.METADATA) is not None]


def find_groups(folder: Folder) -> list[Folder]:
    """Return the folders of all runs and weights at or below a store, model or run."""
    if records.kind_of(folder) is None:
        raise StepstoreError(f"No stepstore data at {folder}; give STORE, STORE/MODEL or STORE/MODEL/RUN.")
    return _groups_below(folder)


def _groups_below(folder: Folder) -> list[Folder]:
    try:
        kind = records.kind_of(folder)
    except DamagedStoreError:
        return [folder]  # The damage is reported when the group is opened.
    if kind in ("store", "model"):
        return [group for child in members(folder) for group in _groups_below(child)]
    return [folder] if kind else []


def find_runs(folder: Folder) -> list[Folder]:
    return [group for group in find_groups(folder) if group.name != WEIGHTS]
