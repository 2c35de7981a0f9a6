"""Checking every byte of a store against its checksums, and removing damaged blocks so that they are made again."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from stepstore.errors import DamagedStoreError
from stepstore.progress import progress_bar
from stepstore.store.folders.base import Folder
from stepstore.store.folders.locations import Location, open_folder
from stepstore.store.format import arrays, catalog, records
from stepstore.store.format.arrays import ArraySpec, Index
from stepstore.store.format.attributes import Json, RunAttributes, WeightsAttributes
from stepstore.store.format.blocks import block_prompts, block_specs, count_blocks
from stepstore.store.format.group import Group, open_group
from stepstore.store.format.layout import is_tiled
from stepstore.store.writing import run_writer, weights
from stepstore.store.writing.blocks import clear_block
from stepstore.store.writing.claims import claim


@dataclass(frozen=True)
class Damage:
    """One fault that `verify` found."""

    group: str
    """The path of the run or the weights that have the fault."""
    fault: str
    """The damaged object, and what is wrong with it."""
    prompts: range | None = None
    """The prompts that are affected, or None if the fault is not in one block of prompts."""
    repairable: bool = True
    """Whether a repair, followed by the same `extract` call, mends it. If not, the object must be copied again."""


@dataclass(frozen=True)
class Verification:
    """What `verify` found."""

    groups: list[str]
    """The paths of the runs and weights that were checked."""
    damage: list[Damage]
    """Every fault that was found. It is empty for a sound store."""
    unfinished: list[str]
    """The paths of the runs that have not been completed."""


def verify(path: Location, *, repair: bool = False, progress: bool = True) -> Verification:
    """Read every stored byte, and compare it with its checksum.

    Args:
        path: A store, a model's folder in it, or one run.
        repair: Remove damaged blocks, so that the next `extract` call for each run generates them again.
        progress: Whether to show a progress bar.

    Returns:
        The faults that were found, and the runs that are unfinished.

    Examples:
        >>> result = ss.verify("store")
        >>> result.damage, result.unfinished
        ([], [])
    """
    top = open_folder(path)
    if repair:
        top.require_writable()
    folders = catalog.find_groups(top)
    needed = {str(f.parent): f.parent / catalog.WEIGHTS for f in folders}
    folders = list({str(folder): folder for folder in (*needed.values(), *folders)}.values())
    damage, unfinished = list(_groups_without_metadata(top)), []
    for folder in folders:
        if folder.size(records.METADATA) is None:
            damage.append(Damage(str(folder), f"{folder}/{records.METADATA} is missing"))
            continue
        try:
            group = open_group(folder)
            group.attributes_as(RunAttributes if group.attrs["stepstore"] == "run" else WeightsAttributes)
        except DamagedStoreError as error:
            damage.append(Damage(str(folder), _fault(error), repairable=False))
            continue
        found = list(_check_fixed(group))
        if group.attrs["stepstore"] == "run":
            found += _check_blocks(group, progress)
            if folder.size(records.COMPLETE) is None:
                unfinished.append(str(folder))
        if repair and found:
            _repair(group, found)
        damage += found
    return Verification(list(map(str, folders)), damage, unfinished)


def _fault(error: DamagedStoreError) -> str:
    """Return an error's message without the remedy at its end."""
    return str(error).rpartition("; ")[0]


def _groups_without_metadata(folder: Folder) -> Iterator[Damage]:
    """Find models and runs that have lost their zarr.json. A normal listing would silently leave them out."""
    try:
        kind = records.kind_of(folder)
    except DamagedStoreError:
        return  # This damage is reported when the group is opened.
    for child in catalog.children(folder) if kind in ("store", "model") else ():
        if child.size(records.METADATA) is not None:
            yield from _groups_without_metadata(child)
        elif child.name != catalog.WEIGHTS and (not child.listable or any(records.COMMITS in k for k in child.walk())):
            yield Damage(str(child), f"{child}/{records.METADATA} is missing", repairable=False)


def _object_fault(group: Group, spec: ArraySpec, index: Index) -> str | None:
    try:
        group.whole_object(spec, index)
    except DamagedStoreError as error:
        return _fault(error)
    return None


def _check_fixed(group: Group) -> Iterator[Damage]:
    for name, spec in group.specs.items():
        key = f"{name}/{records.METADATA}"
        if not _is_same_json(group.folder.get(key), _listed_metadata(group, name)):
            yield Damage(str(group.folder), f"{group.folder}/{key} is missing or changed")
        if group.is_fixed(spec):
            faults = (_object_fault(group, spec, index) for index in arrays.grid(spec.shape, spec.object_shape))
            yield from (Damage(str(group.folder), fault) for fault in faults if fault)


def _listed_metadata(group: Group, name: str) -> Json:
    return dict(group.metadata["consolidated_metadata"]["metadata"][name])


def _is_same_json(data: bytes | None, expected: Json) -> bool:
    try:
        found, wanted = (ArraySpec.from_metadata("a", each) for each in (json.loads(data or b""), expected))
        return found == wanted
    except (ValueError, KeyError, TypeError):
        return False


def _check_blocks(run: Group, progress: bool) -> list[Damage]:
    damage = []
    try:
        mark = records.read_record(run.folder, records.COMPLETE)
    except DamagedStoreError as error:
        mark = None
        damage.append(Damage(str(run.folder), _fault(error)))
    blocks = range(count_blocks(run))
    with (
        ThreadPoolExecutor(4) as pool,
        progress_bar(f"Verifying {run.folder.name}", len(blocks), show=progress) as advance,
    ):
        for block, faults in enumerate(pool.map(lambda block: list(_block_faults(run, block, mark)), blocks)):
            damage += [Damage(str(run.folder), fault, block_prompts(run, block)) for fault in faults]
            advance(1)
    return damage


def _block_faults(run: Group, block: int, mark: Json | None) -> Iterator[str]:
    folder, prompts = run.folder, block_prompts(run, block)
    if mark is None and folder.size(records.commit_key(block)) is None:
        return
    try:
        commit = run.commit(block)
    except DamagedStoreError as error:
        yield _fault(error)
        return
    if mark and commit["n_steps"] != mark["n_steps"][prompts.start : prompts.stop]:
        yield f"{folder}/{records.commit_key(block)} was changed after the run was complete"
    for spec in block_specs(run):
        n_tiles = -(-max(commit["n_steps"]) // spec.chunks[1]) if is_tiled(spec) else 1
        indices = [(block, tile, 0, 0)[: len(spec.dims)] for tile in range(n_tiles)]
        yield from filter(None, (_object_fault(run, spec, index) for index in indices))
        if is_tiled(spec) and folder.listable:
            present = {key for key in folder.walk(spec.key((block,))) if "/." not in key}
            yield from (f"{folder}/{key} was written after its commit" for key in present - set(commit["objects"]))


def _repair(group: Group, damage: list[Damage]) -> None:
    folder = group.folder
    is_run = group.attrs["stepstore"] == "run"
    with claim(folder, run_writer.CLAIM if is_run else weights.CLAIM):
        # A run loses its completion mark first, so that readers stop trusting it before any of it is removed. Weights
        # lose their zarr.json, which makes the next job write them again.
        mark = records.COMPLETE if is_run else records.METADATA
        folder.delete(mark)
        folder.sync([mark])
        if is_run:
            for name in group.specs:
                folder.put(f"{name}/{records.METADATA}", [records.dump(_listed_metadata(group, name))])
            block_size = group.specs["n_steps"].chunks[0]
            for block in {each.prompts.start // block_size for each in damage if each.prompts}:
                folder.delete(records.commit_key(block))
                folder.sync([records.commit_key(block)])
                clear_block(group, block)
