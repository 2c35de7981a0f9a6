"""The copies of a group's metadata that its model and its store keep in their consolidated metadata."""

import json
from collections.abc import Iterator
from contextlib import suppress

from stepstore.errors import StepstoreError
from stepstore.store.folders.base import Folder
from stepstore.store.folders.cache import cache
from stepstore.store.format import records
from stepstore.store.format.attributes import Json
from stepstore.store.format.metadata import comparable_parts


def listed_metadata(nodes: records.Nodes, path: str) -> Json | None:
    """Return the zarr.json of the group at a path as these nodes list it, without any prefill, or else None."""
    if path not in nodes:
        return None
    below = f"{path}/"
    members = {name.removeprefix(below): json.loads(bytes(nodes[name])) for name in nodes if name.startswith(below)}
    return records.child_metadata(members) | {"attributes": json.loads(bytes(nodes[path]))["attributes"]}


def copies_of(group: Folder) -> Iterator[tuple[Folder, Json]]:
    """Yield the model's and then the store's folder, each with its copy of a group's metadata, if it has one."""
    model = group.parent
    for above, path in ((model, group.name), (model.parent, f"{model.name}/{group.name}")):
        metadata = None
        with suppress(StepstoreError, OSError, *records.MALFORMED):
            nodes = (records.decode_outline(above.get(records.METADATA)) or records.Outline()).nodes
            cache.put((above.location, "listing"), nodes, sum(map(len, nodes.values())))
            metadata = listed_metadata(nodes, path)
        if metadata is not None:
            yield above, metadata


def contradicting_copy(group: Folder, metadata: Json) -> Folder | None:
    """Find a copy which shows that metadata without a checksum is damaged, and return the folder that has it.

    Damage changes one attribute or array. A copy that differs in more is of a group that the user has since replaced.
    """
    own = _without_model_place(comparable_parts(metadata))

    def count_differences(copy: Json | None) -> int | None:
        with suppress(*records.MALFORMED):
            parts = _without_model_place(comparable_parts(copy or {}))
            return sum(name not in own or own[name] != part for name, part in parts.items())
        return None

    # A model's listing has megabytes, so it is not read again for each of its runs while they agree with it.
    with suppress(*records.MALFORMED):
        if count_differences(listed_metadata(cache.get((group.parent.location, "listing")) or {}, group.name)) == 0:
            return None
    contradicting = None
    for above, copy in copies_of(group):
        if (count := count_differences(copy)) == 0:
            return None
        if count == 1:
            contradicting = contradicting or above
    return contradicting


def _without_model_place(parts: Json) -> Json:
    """Leave out where the model was loaded from, which may differ when a group is copied in from another store."""
    return parts | {"model": parts["model"] | dict.fromkeys(("id", "revision", "adapter"))}
