"""Keeping the consolidated metadata of a model's folder and of its store up to date."""

from collections import defaultdict
from collections.abc import Collection

import msgspec

from stepstore.errors import DamagedStoreError
from stepstore.store.folders.base import Folder
from stepstore.store.folders.overlapping import map_requests
from stepstore.store.format import catalog, records

Nodes = dict[str, msgspec.Raw]


def consolidate(model: Folder, written: Collection[str] | None = None) -> None:
    """Rewrite the metadata of a model's folder and of its store, so that they list all the groups below them.

    `written` names the runs that may have changed. Of the others, only those that are not listed yet are read, so the
    cost hardly grows with the store. Without it, all are read.
    """
    _update(model, "model", None if written is None else {*written, catalog.WEIGHTS})
    _update(model.parent, "store", None)


def _update(folder: Folder, kind: str, written: Collection[str] | None) -> None:
    # Another writer may add a run at the same moment. Repeating until nothing changes makes a lock unnecessary.
    while True:
        found = _current(folder)
        nodes = _nodes_below(folder, found.nodes if found else {}, written)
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


def _nodes_below(folder: Folder, listed: Nodes, written: Collection[str] | None) -> Nodes:
    """Return the metadata of all the nodes that are below a folder now, given those that it lists."""
    by_child: dict[str, Nodes] = defaultdict(dict)
    for path, node in listed.items() if written is not None else ():
        by_child[path.partition("/")[0]][path] = node
    names = [name for name in folder.children() if not name.startswith(".")]
    stale = [name for name in names if name not in by_child or name in (written or ())]
    by_child |= zip(stale, map_requests(folder, lambda name: _nodes_of(folder / name), stale), strict=True)
    return {path: node for name in names for path, node in by_child[name].items()}


def _nodes_of(child: Folder) -> Nodes:
    if (outline := _current(child)) is None:
        return {}
    own = records.group_metadata(outline.kind, outline.attributes, {}, outline.attributes["format_version"])
    below = {f"{child.name}/{path}": node for path, node in outline.nodes.items()}
    return {child.name: msgspec.Raw(records.dump(own)), **below}
