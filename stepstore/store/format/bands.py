"""How a run's prompts divide into bands and blocks, which chunks those have, and which bands are committed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stepstore.store.folders.base import Folder
from stepstore.store.folders.cache import cache
from stepstore.store.folders.overlapping import map_requests
from stepstore.store.format import records
from stepstore.store.format.arrays import ArraySpec, Index, grid, split_key
from stepstore.store.format.group import Group
from stepstore.store.format.layout import cells_covering, is_prefill, prefill_lengths, steps_written
from stepstore.store.format.shards import digest_of


def band_specs(run: Group) -> list[ArraySpec]:
    """Return the arrays that are written band by band, with n_steps last."""
    return sorted((spec for spec in run.specs.values() if not run.is_fixed(spec)), key=lambda s: s.name == "n_steps")


def block_size(run: Group) -> int:
    return run.specs["n_steps"].chunks[0]


def band_size(run: Group) -> int:
    """Return the number of prompts in a band. In format 1 a band is one block."""
    return run.specs["n_steps"].object_shape[0]


def _prompts(run: Group, number: int, size: int) -> range:
    return range(number * size, min((number + 1) * size, run.specs["n_steps"].shape[0]))


def block_prompts(run: Group, block: int) -> range:
    return _prompts(run, block, block_size(run))


def band_prompts(run: Group, band: int) -> range:
    return _prompts(run, band, band_size(run))


def band_blocks(run: Group, band: int) -> range:
    prompts = band_prompts(run, band)
    return range(prompts.start // block_size(run), prompts[-1] // block_size(run) + 1)


def count_bands(run: Group) -> int:
    return -(-run.specs["n_steps"].shape[0] // band_size(run))


def prompt_lengths(run: Group) -> np.ndarray:
    """Return the number of tokens in each of a run's prompts."""
    return cache.remembered((run.scope, "n_input"), lambda: run.read("n_input"), lambda lengths: lengths.nbytes)


def lengths_in(run: Group, spec: ArraySpec, prompts: Any, n_steps: Any) -> np.ndarray:
    """Return how many steps some prompts have in an array, given the lengths of their generations."""
    if not is_prefill(spec):
        return np.asarray(n_steps)
    return prefill_lengths(spec, run.attrs["settings"]["prompt_steps"], prompt_lengths(run)[prompts] - 1)


def written_chunks(run: Group, spec: ArraySpec, prompts: range, n_steps: Sequence[int] | np.ndarray) -> Iterator[Index]:
    """Yield the indices of an array's chunks for whole blocks, given the length of each of their generations."""
    size, lengths = spec.chunks[0], lengths_in(run, spec, prompts, n_steps)
    for start in range(0, len(prompts), size):
        number = prompts[start] // size
        if "step" not in spec.dims:
            yield from ((number, *index) for index in grid(spec.shape[1:], spec.chunks[1:]))
            continue
        for tile in cells_covering(steps_written(spec, int(lengths[start : start + size].max())), spec.chunks[1]):
            yield from ((number, tile, *index) for index in grid(spec.shape[2:], spec.chunks[2:]))


def objects_by_band(run: Group, folder: Folder) -> dict[int, set[str]]:
    """List the keys of the objects of a run's bands that a folder has, committed or not."""
    present, names = defaultdict(set), {spec.name for spec in band_specs(run)}
    for key in folder.walk():
        if (place := split_key(key)) and place[0] in names:
            present[place[1][0]].add(key)
    return present


def read_progress(run: Group) -> tuple[np.ndarray, np.ndarray]:
    """Return two arrays: each prompt's number of steps, and whether its band is committed."""
    n_prompts = run.specs["n_steps"].shape[0]
    if mark := run.read_mark():
        if len(mark["n_steps"]) != n_prompts:
            raise run.error_for(records.METADATA, f"has another number of prompts than {records.COMPLETE}")
        return np.array(mark["n_steps"], np.int32), np.ones(n_prompts, bool)
    n_steps, committed = np.zeros(n_prompts, np.int32), np.zeros(n_prompts, bool)
    for band, commit in enumerate(map_requests(run.folder, run.find_commit, range(count_bands(run)))):
        if commit:
            prompts = band_prompts(run, band)
            n_steps[prompts], committed[prompts] = commit["n_steps"], True
    return n_steps, committed


def band_digests(run: Group, bands: Sequence[int]) -> list[str]:
    """Return a hash of each of these committed bands' contents. No chunk is read."""

    def digest(band: int) -> str:
        commit = run.commit(band)
        if "contents" in commit:
            return str(commit["contents"])
        # Earlier releases wrote no such hash, so it is computed from the table at the end of each shard.
        places = {key: place for key in commit["objects"] if (place := split_key(key))}
        return digest_of({key: run.stored_object(run.specs[name], at).table() for key, (name, at) in places.items()})

    if run.band_contents:
        return [run.band_contents[band] for band in bands]
    return list(map_requests(run.folder, digest, bands))


def missing_bands(run: Group) -> list[int]:
    """Return the numbers of the bands that have no commit yet."""
    _, committed = read_progress(run)
    return np.flatnonzero(~committed[:: band_size(run)]).tolist()
