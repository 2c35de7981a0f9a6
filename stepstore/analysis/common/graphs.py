"""Building Dask graphs over a run, with one task for each part of its prompts and each layer."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import dask.array as da
import numpy as np

from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.rows import Rows

_PART_BYTES = 64 << 20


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


@dataclass(frozen=True)
class Part:
    """The prompts that one task handles: whole blocks, of which one layer takes at most 64 MB plus one block."""

    run: RunReader
    max_steps: int

    @property
    def rows(self) -> Rows:
        return self.run.rows()

    def on_grid(self, rows: Rows, values: np.ndarray) -> np.ndarray:
        """Turn (row, ...) values into a (prompt, step, ...) array, with NaN past the end of each generation."""
        grid = np.full((len(self.run.prompts), self.max_steps, *values.shape[1:]), np.nan, np.float32)
        grid[np.searchsorted(self.run.prompts, rows.prompt), rows.step] = values
        return grid


def split_into_parts(run: RunReader) -> list[Part]:
    block_size, max_steps = run.group.specs["token"].chunks
    _, starts = np.unique(run.prompts // block_size, return_index=True)
    rows_before = (np.cumsum(run.n_steps) - run.n_steps)[starts]
    _, first_blocks = np.unique(rows_before // (_PART_BYTES // (4 * run.model.width)), return_index=True)
    return [Part(run.narrowed(prompts), max_steps) for prompts in np.split(run.prompts, starts[first_blocks[1:]])]


def over_parts(
    parts: Sequence[Part],
    states: Sequence[Any],
    function: Callable[..., np.ndarray],
    *args: Any,
    layers: Sequence[int] | None = None,
    trailing: tuple[int, ...] = (),
) -> da.Array:
    """Return a lazy (prompt, step, [layer,] *trailing) array, with one chunk for each part and layer.

    `states` has one Dask task for each part. A chunk is `function(state, *args)`, with the layer as a last argument if
    `layers` is given.
    """
    sizes = tuple(len(part.run.prompts) for part in parts)
    name = f"{function.__name__.strip('_')}-{uuid.uuid4().hex}"
    per_layer = [()] if layers is None else [(layer,) for layer in layers]
    tasks = {}
    for p, state in enumerate(states):
        for position, layer in enumerate(per_layer):
            key = (name, p, 0, *[position] * len(layer), *[0] * len(trailing))
            tasks[key] = (_Call(function, (*args, *layer), has_layer=layers is not None), state.key)
    graph = dask.highlevelgraph.HighLevelGraph.from_collections(name, tasks, dependencies=states)
    layer_chunks = [] if layers is None else [(1,) * len(layers)]
    chunks = (sizes, (parts[0].max_steps,), *layer_chunks, *((size,) for size in trailing))
    return da.Array(graph, name, chunks, np.float32)


class _Call:
    """The callable of one task. Holding its arguments here keeps Dask from mistaking them for keys of the graph."""

    def __init__(self, function: Callable[..., np.ndarray], args: tuple[Any, ...], has_layer: bool) -> None:
        self._function, self._args, self._has_layer = function, args, has_layer

    def __call__(self, state: Any) -> np.ndarray:
        grid = self._function(state, *self._args)
        return grid[:, :, None] if self._has_layer else grid
