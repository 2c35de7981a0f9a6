"""Dividing maps and reductions among Dask tasks."""

import itertools
import math
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np

from stepstore.machine.capacity import usable_cores
from stepstore.reducing.loop import MergingReducer, feed, merged
from stepstore.reducing.resources import task_resources
from stepstore.selection.rows import Rows, TiledRows
from stepstore.store.reading.sources import RowSource

# A task has its own reducer to set up and to merge, so there are few, of a size between these.
FEWEST_TASK_VALUES = 1 << 24
_MOST_TASK_VALUES = 1 << 31
_TASK_BYTES = 256 << 20
_NO_ROWS = Rows(np.empty(0, int), np.empty(0, int))


def once(value: object) -> Any:
    """Put an object that many tasks use into one graph node, so that Dask neither hashes it nor sends it repeatedly."""
    return dask.delayed(_Opaque(value), name=f"shared-{uuid.uuid4().hex}", traverse=False).value


class _Opaque:
    """Hides a value from Dask, which would otherwise look inside lists and dataclasses for more tasks."""

    def __init__(self, value: object) -> None:
        self.value = value


def lazy_array(function: Callable[..., np.ndarray], *args: Any, shape: tuple[int, ...], dtype: Any = float) -> da.Array:
    """Return a Dask array of one chunk, which `function(*args)` computes."""
    return da.from_delayed(dask.delayed(function)(*args), shape, dtype)


def reduce_lazily(
    start: Callable[[], MergingReducer[Any]],
    source: RowSource,
    rows: TiledRows,
    units: np.ndarray | None = None,
    *,
    n_bytes: int = 0,
) -> Any:
    """Return a Dask task that reduces a source at some rows, on all cores.

    `start` returns a new reducer, and `n_bytes` is the memory that one needs.
    """
    n_values, cores = len(rows) * source.width, usable_cores()
    n_tasks = min(1 + n_values // FEWEST_TASK_VALUES, cores * (1 + n_values // (cores * _MOST_TASK_VALUES)))
    shared = once((start, source, units))
    parts = [
        dask.delayed(_reduce_part)(shared, once(rows[part]), part.start, n_bytes)
        for part in rows.batches(math.ceil(len(rows) / n_tasks))
    ]
    return dask.delayed(merged)(parts)


def _reduce_part(shared: tuple[Any, ...], rows: TiledRows, first_place: int, n_bytes: int) -> MergingReducer[Any]:
    start, source, units = shared
    with task_resources(usable_cores(), n_bytes):
        reducer: MergingReducer[Any] = start()
        feed([reducer], [source], rows, units, first_place=first_place)
    return reducer


def neighbours(sources: Sequence[RowSource], n_bytes: int) -> list[list[RowSource]]:
    """Divide sources among tasks, in their order, given the memory that the reducer of each needs.

    On a disk each source gets a task. At a URL a task takes several layers of one array, which `feed` fetches together.
    """

    def remote_arrays(source: RowSource) -> set[str]:
        return {stored.name for stored, _ in source.stored_reads(_NO_ROWS) if stored.is_remote}

    most = max(1, min(_TASK_BYTES // max(1, n_bytes), math.ceil(len(sources) / usable_cores())))
    tasks = []
    for arrays, alike in itertools.groupby(sources, remote_arrays):
        listed, size = list(alike), most if arrays else 1
        tasks += [listed[first : first + size] for first in range(0, len(listed), size)]
    return tasks
