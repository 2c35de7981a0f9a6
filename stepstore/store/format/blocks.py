"""How a run's prompts divide into blocks, and which blocks are committed."""

import numpy as np

from stepstore.store.folders.requests import map_requests
from stepstore.store.format import records
from stepstore.store.format.arrays import ArraySpec
from stepstore.store.format.group import Group


def block_specs(run: Group) -> list[ArraySpec]:
    """Return the arrays that are written block by block, with n_steps last."""
    return sorted((spec for spec in run.specs.values() if not run.is_fixed(spec)), key=lambda s: s.name == "n_steps")


def block_prompts(run: Group, block: int) -> range:
    spec = run.specs["n_steps"]
    return range(block * spec.chunks[0], min((block + 1) * spec.chunks[0], spec.shape[0]))


def count_blocks(run: Group) -> int:
    spec = run.specs["n_steps"]
    return -(-spec.shape[0] // spec.chunks[0])


def read_progress(run: Group) -> tuple[np.ndarray, np.ndarray]:
    """Return two arrays: each prompt's number of steps, and whether its block is committed."""
    n_prompts = run.specs["n_steps"].shape[0]
    if mark := records.read_record(run.folder, records.COMPLETE):
        return np.array(mark["n_steps"], np.int32), np.ones(n_prompts, bool)
    n_steps, committed = np.zeros(n_prompts, np.int32), np.zeros(n_prompts, bool)
    keys = map(records.commit_key, range(count_blocks(run)))
    for block, commit in enumerate(map_requests(run.folder, lambda key: records.read_record(run.folder, key), keys)):
        if commit:
            prompts = block_prompts(run, block)
            n_steps[prompts], committed[prompts] = commit["n_steps"], True
    return n_steps, committed


def missing_blocks(run: Group) -> list[int]:
    """Return the numbers of the blocks that have no commit yet."""
    _, committed = read_progress(run)
    return np.flatnonzero(~committed[:: run.specs["n_steps"].chunks[0]]).tolist()
