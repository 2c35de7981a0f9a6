"""Keeping the consolidated metadata of a model's folder and of its store up to date."""

import msgspec

from stepstore.errors import DamagedStoreError
from stepstore.store.folders.base import Folder
from stepstore.store.folders.overlapping import map_requests
from stepstore.store.format import records
from stepstore.store.format.layout import PREFILL

Nodes = dict[str, msgspec.Raw]


def consolidate(model: Folder) -> None:
    """Rewrite the metadata of a model's folder and of its store, so that they list all the groups below them."""
    _update(model, "model")
    _update(model.parent, "store")


def _update(folder: Folder, kind: str) -> None:
    by_child: dict[str, Nodes] = {}
    # Another writer may add a run at the same moment. Repeating until nothing changes makes a lock unnecessary.
    while True:
        found = _current(folder)
        names = [name for name in folder.children() if not name.startswith(".")]
        # A model's metadata changes with each new run. That of a run never does, so it is read only once.
        unread = [name for name in names if kind == "store" or not by_child.get(name)]
        by_child |= zip(unread, map_requests(folder, lambda name: _nodes_of(folder / name), unread), strict=True)
        nodes = {path: node for name in names for path, node in by_child[name].items()}
        if found and nodes == found.nodes:
            return
        # Release 1 can go on using a folder for as long as it holds nothing newer.
        is_old = found and found.attributes["format_version"] == 1 and not _has_newer_group(nodes)
        version = 1 if is_old else records.FORMAT_VERSION
        document = records.group_metadata(kind, found.attributes if found else {}, nodes, version)
        folder.put(records.METADATA, msgspec.json.encode(document), durably=True)
        if found is None:
            folder.parent.sync([folder.name])


def _has_newer_group(nodes: Nodes) -> bool:
    children = (msgspec.json.decode(node, type=records.Outline) for path, node in nodes.items() if "/" not in path)
    return any(child.attributes.get("format_version") != 1 for child in children)


def _current(folder: Folder) -> records.Outline | None:
    try:
        return records.read_outline(folder)
    except DamagedStoreError:
        return None


def _nodes_of(child: Folder) -> Nodes:
    if (outline := _current(child)) is None:
        return {}
    own = records.group_metadata(outline.kind, outline.attributes, {}, outline.attributes["format_version"])
    # xarray cannot open a tree in which a child's steps differ from its parent's, so a run's prefill is not listed.
    listed = (path for path in outline.nodes if outline.kind != "run" or path.partition("/")[0] != PREFILL)
    below = {f"{child.name}/{path}": outline.nodes[path] for path in listed}
    return {child.name: msgspec.Raw(records.dump(own)), **below}
