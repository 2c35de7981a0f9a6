"""Keeping the consolidated metadata of a model's folder and of its store up to date."""

from stepstore.errors import DamagedStoreError
from stepstore.store.folders.base import Folder
from stepstore.store.format import records
from stepstore.store.format.attributes import Json
from stepstore.store.format.catalog import members


def consolidate(model: Folder) -> None:
    """Rewrite the metadata of a model's folder and of its store, so that they list all the groups below them."""
    for folder, kind in ((model, "model"), (model.parent, "store")):
        # Another writer may add a run at the same moment. Repeating until nothing changes makes a lock unnecessary.
        while (wanted := _describe(folder, kind)) != (found := _current(folder)):
            records.write_last(folder, records.METADATA, wanted)
            if found is None:
                folder.parent.sync([folder.name])


def _current(folder: Folder) -> Json | None:
    try:
        return records.read_group_metadata(folder)
    except DamagedStoreError:
        return None


def _describe(folder: Folder, kind: str) -> Json:
    """Return the metadata that a model's folder or a store should have, given what it holds now."""
    listed: Json = {}
    for child in members(folder):
        if metadata := _current(child):
            below = metadata.get("consolidated_metadata") or {"metadata": {}}
            listed[child.name] = records.group_metadata(metadata["attributes"]["stepstore"], metadata["attributes"], {})
            listed |= {f"{child.name}/{name}": member for name, member in below["metadata"].items()}
    return records.group_metadata(kind, (_current(folder) or {}).get("attributes", {}), listed)
