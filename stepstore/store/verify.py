"""Checking every byte of a store against its checksums, and removing damaged bands so that they are made again."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from stepstore.errors import DamagedStoreError, StepstoreError
from stepstore.progress import progress_bar
from stepstore.store.folders.base import Folder
from stepstore.store.folders.locations import Location
from stepstore.store.format import arrays, catalog, records
from stepstore.store.format.arrays import ArraySpec, Index
from stepstore.store.format.attributes import Json, RunAttributes, WeightsAttributes
from stepstore.store.format.bands import band_prompts, band_size, band_specs, count_bands, written_chunks
from stepstore.store.format.group import Group, identity_of, open_group
from stepstore.store.reading.weights import require_same_model
from stepstore.store.writing import run_writer, weights
from stepstore.store.writing.bands import clear_band
from stepstore.store.writing.claims import claim
from stepstore.store.writing.groups import member_documents


@dataclass(frozen=True)
class Damage:
    """One fault that `verify` found."""

    group: str
    """The path of the run or the weights that have the fault."""
    fault: str
    """The damaged object, and what is wrong with it."""
    prompts: range | None = None
    """The prompts that are affected, or None if the fault is not in one band of prompts."""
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
        repair: Remove the damaged bands of prompts, so that the next `extract` call for their run makes them again.
        progress: Whether to show a progress bar.

    Returns:
        The faults that were found, and the runs that are unfinished.

    Examples:
        >>> result = ss.verify("store")
        >>> result.damage, result.unfinished
        ([], [])
    """
    top = catalog.locate(path)
    if repair:
        top.require_writable()
    damage, unfinished = list(_groups_without_metadata(top)), []
    opened: dict[str, Group | None] = {}
    for folder in _with_their_weights(catalog.find_groups(top)):
        try:
            group = opened[str(folder)] = _open(folder)
        except DamagedStoreError as error:
            opened[str(folder)] = None
            damage.append(Damage(str(folder), _fault(error), repairable=folder.size(records.METADATA) is None))
            continue
        found = list(_check_fixed(group))
        if group.attrs["stepstore"] == "run":
            found += _check_bands(group, progress)
            if folder.size(records.COMPLETE) is None:
                unfinished.append(str(folder))
        if repair and found:
            _repair(group, found)
        damage += [*found, *_check_model(group, opened.get(str(folder.parent / catalog.WEIGHTS)))]
    return Verification(list(opened), damage, unfinished)


def _with_their_weights(folders: list[Folder]) -> list[Folder]:
    """Put the weights of these runs before them, unless the runs were exported without any."""

    def is_without_weights(run: Folder) -> bool:
        with suppress(DamagedStoreError):
            return bool((outline := records.read_outline(run)) and outline.attributes.get("without_weights"))
        return False

    needed = [
        run.parent / catalog.WEIGHTS
        for run in folders
        if catalog.has_weights(run.parent) or not is_without_weights(run)
    ]
    return list({str(folder): folder for folder in (*needed, *folders)}.values())


def _open(folder: Folder) -> Group:
    if folder.size(records.METADATA) is None:
        raise records.damaged(folder, records.METADATA, "is missing")
    group = open_group(folder)
    group.attributes_as(RunAttributes if group.attrs["stepstore"] == "run" else WeightsAttributes)
    if group.identity not in (None, identity_of(group.metadata["attributes"], group.specs.values())):
        raise records.damaged(folder, records.METADATA, "was changed after the run was created")
    return group


def _check_model(run: Group, its_weights: Group | None) -> Iterator[Damage]:
    try:
        require_same_model(run, its_weights or run)
    except StepstoreError as error:
        yield Damage(str(run.folder), _fault(error), repairable=False)


def _fault(error: StepstoreError) -> str:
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


def _chunk_faults(group: Group, spec: ArraySpec, chunks: Iterable[Index]) -> Iterator[str]:
    """Check the objects that should hold these chunks."""
    for index, _, positions in spec.locate(np.array(list(chunks), int).reshape(-1, len(spec.dims))):
        try:
            group.stored_object(spec, index).check(positions)
        except DamagedStoreError as error:
            yield _fault(error)


def _check_fixed(group: Group) -> Iterator[Damage]:
    for key, document in _listed_documents(group).items():
        if not _is_same_json(group.folder.get(key), document):
            yield Damage(str(group.folder), f"{group.folder}/{key} is missing or changed")
    for spec in group.specs.values():
        if group.is_fixed(spec):
            faults = _chunk_faults(group, spec, arrays.grid(spec.shape, spec.chunks))
            yield from (Damage(str(group.folder), fault) for fault in faults)


def _listed_documents(group: Group) -> dict[str, Json]:
    listed = group.metadata["consolidated_metadata"]["metadata"]
    return member_documents({name: listed[name] for name in group.specs})


def _arrays_in(document: Json) -> dict[str, ArraySpec]:
    members = document["consolidated_metadata"]["metadata"] if document["node_type"] == "group" else {"a": document}
    return {name: ArraySpec.from_metadata(name, member) for name, member in members.items()}


def _is_same_json(data: bytes | None, expected: Json) -> bool:
    try:
        return _arrays_in(json.loads(data or b"")) == _arrays_in(expected)
    except (ValueError, KeyError, TypeError):
        return False


def _check_bands(run: Group, progress: bool) -> list[Damage]:
    damage = []
    try:
        mark = run.read_record(records.COMPLETE)
    except DamagedStoreError as error:
        mark = None
        damage.append(Damage(str(run.folder), _fault(error)))
    bands, present = range(count_bands(run)), _objects_by_band(run)
    with (
        ThreadPoolExecutor(8 if run.folder.is_remote else 4) as pool,
        progress_bar(f"Verifying {run.folder.name}", len(bands), show=progress) as advance,
    ):
        for band, faults in enumerate(pool.map(lambda n: list(_band_faults(run, n, mark, present[n])), bands)):
            damage += [Damage(str(run.folder), fault, band_prompts(run, band)) for fault in faults]
            advance(1)
    return damage


def _objects_by_band(run: Group) -> dict[int, set[str]]:
    """List the objects that are there, if the folder can be listed."""
    present, names = defaultdict(set), {spec.name for spec in band_specs(run)}
    for key in run.folder.walk() if run.folder.listable else ():
        if (found := re.fullmatch(r"(.+)/c[./](\d+)([./]\d+)*", key)) and found[1] in names:
            present[int(found[2])].add(key)
    return present


def _band_faults(run: Group, band: int, mark: Json | None, present: set[str]) -> Iterator[str]:
    folder, prompts = run.folder, band_prompts(run, band)
    try:
        commit = run.commit(band) if mark else run.find_commit(band)
    except DamagedStoreError as error:
        yield _fault(error)
        return
    if commit is None:
        return
    if mark and commit["n_steps"] != mark["n_steps"][prompts.start : prompts.stop]:
        yield f"{folder}/{records.commit_key(band)} was changed after the run was complete"
    for spec in band_specs(run):
        yield from _chunk_faults(run, spec, written_chunks(run, spec, prompts, commit["n_steps"]))
    yield from (f"{folder}/{key} was written after its commit" for key in sorted(present - commit["objects"].keys()))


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
            for key, document in _listed_documents(group).items():
                folder.put(key, records.dump(document))
            for band in {each.prompts.start // band_size(group) for each in damage if each.prompts}:
                folder.delete(records.commit_key(band))
                folder.sync([records.commit_key(band)])
                clear_band(group, band)
