"""Building Dask graphs over a run, with one task for each part of its rows and each layer."""

import itertools
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask
import dask.array as da
import numpy as np

from stepstore.analysis.common.step_grid import StepAxis
from stepstore.selection.rows import Rows
from stepstore.selection.steps import Bounds
from stepstore.store.format.layout import tile_of
from stepstore.store.format.sites import Site
from stepstore.store.reading.reader import RunReader

_ONE_LAYER_BYTES, _ALL_LAYERS_BYTES = 64 << 20, 256 << 20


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
    """The rows that one task handles. They are whole tiles, of a few blocks or of a range of one block's steps."""

    run: RunReader
    """The run, narrowed to the part's prompts."""
    rows: Rows


def _split_prompts(run: RunReader, axis: StepAxis, most_rows: int) -> list[np.ndarray]:
    """Split the prompts' places between blocks. A long text ends up with few others, since they are padded to it."""
    _, firsts = np.unique(run.prompts // tile_of(run.group.specs).prompts, return_index=True)
    cuts, n_prompts, n_rows, longest = [], 0, 0, 0
    for first, n_steps in zip(firsts.tolist(), np.split(axis.stops - axis.starts, firsts[1:]), strict=True):
        n_prompts, n_rows, longest = n_prompts + len(n_steps), n_rows + n_steps.sum(), max(longest, n_steps.max())
        if first and (n_rows > most_rows or n_prompts * longest > 3 * most_rows):
            cuts.append(first)
            n_prompts, n_rows, longest = len(n_steps), n_steps.sum(), n_steps.max()
    return np.split(np.arange(len(run)), cuts)


def _split_steps(run: RunReader, starts: np.ndarray, stops: np.ndarray, most_rows: int) -> dict[range, Bounds]:
    """Split the steps of some prompts into ranges, and return the prompts' bounds within each that has any rows."""
    first, stop, size = int(starts.min()), int(stops.max()), tile_of(run.group.specs).steps
    if (stops - starts).sum() <= most_rows:
        ranges = [range(first, stop)]
    else:
        size *= max(1, most_rows // (size * len(run)))
        ranges = [range(start, min(start + size, stop)) for start in range(first // size * size, stop, size)]
    clipped = {each: (starts.clip(each.start, each.stop), stops.clip(each.start, each.stop)) for each in ranges}
    return {steps: bounds for steps, bounds in clipped.items() if np.less(*bounds).any()}


class StepGraph:
    """Builds lazy (prompt, step, ...) arrays from functions that give a value for each row of a part.

    The work follows the rows that exist. The padding lies in chunks of its own, which cost nothing unless they are
    asked for.
    """

    def __init__(
        self, run: RunReader, axis: StepAxis, prepare: Callable[[Part], Part] | None = None, *, is_wide: bool = False
    ) -> None:
        """`prepare` adds to a part what all its tasks need. `is_wide` says that results are as wide as the stream."""
        self._run, self._bounds = run, axis.chunk_bounds()
        # At a URL, one task reads all the layers of a part, since they lie together and can be fetched together.
        holds_all_layers = is_wide or run.group.folder.is_remote
        n_bytes = min(_ONE_LAYER_BYTES, _ALL_LAYERS_BYTES // (len(run.layers) if holds_all_layers else 1))
        most_rows = max(1, n_bytes // (4 * run.model.width))
        self._narrowed, self._parts = [], []
        for places in _split_prompts(run, axis, most_rows):
            self._narrowed.append(each := run.narrowed(run.prompts[places]))
            split = _split_steps(each, axis.starts[places], axis.stops[places], most_rows)
            self._parts.append(
                {steps: dask.delayed(_make_part)(once((each, split[steps], prepare))) for steps in split}
            )

    def array(
        self,
        function: Callable[..., np.ndarray],
        *args: Any,
        layers: Sequence[int] | None = None,
        trailing: tuple[int, ...] = (),
        site: Site | None = None,
    ) -> da.Array:
        """Return a (prompt, step, [layer,] *trailing) array of what `function(part, *args[, layer])` gives.

        `site` is what the function reads at each layer.
        """
        name = f"{function.__name__.strip('_')}-{uuid.uuid4().hex}"
        together = len(layers or ()) if self._run.group.folder.is_remote else 1
        # One task computes the rows of one part for one batch of layers. Further tasks put those rows into chunks.
        batches = [layers[start : start + together] for start in range(0, len(layers), together)] if layers else [()]
        tasks: dict[Any, Any] = {}
        numbered = enumerate(batches)
        for (prompt_chunk, parts), (layer_chunk, batch) in itertools.product(enumerate(self._parts), numbered):
            keys = {steps: (f"rows-{name}", prompt_chunk, steps.start, layer_chunk) for steps in parts}
            tasks |= {keys[steps]: (_Call(function, args, batch, site), part.key) for steps, part in parts.items()}
            inner_shape = (len(batch), *trailing) if layers else trailing
            inner_index = (layer_chunk, *[0] * len(trailing))[: len(inner_shape)]
            for step_chunk, (start, stop) in enumerate(itertools.pairwise(self._bounds)):
                needed = [key for steps, key in keys.items() if steps.start < stop and start < steps.stop]
                pad = _Pad((len(self._narrowed[prompt_chunk]), stop - start, *inner_shape), start)
                tasks[name, prompt_chunk, step_chunk, *inner_index] = (pad, *needed)
        prepared = [part for parts in self._parts for part in parts.values()]
        graph = dask.highlevelgraph.HighLevelGraph.from_collections(name, tasks, dependencies=prepared)
        sizes = [map(len, self._narrowed), np.diff(self._bounds).tolist(), *([map(len, batches)] if layers else [])]
        return da.Array(graph, name, (*map(tuple, sizes), *((size,) for size in trailing)), np.float32)


def _make_part(recipe: tuple[RunReader, Bounds, Callable[[Part], Part] | None]) -> Part:
    run, bounds, prepare = recipe
    part = Part(run, Rows.of(run.group, run.prompts, *bounds))
    return prepare(part) if prepare else part


_Cells = tuple[np.ndarray, np.ndarray, np.ndarray]
"""For each row, the position of its prompt in the part, its step, and its values."""


class _Call:
    """The callable of one task. Holding its arguments here keeps Dask from mistaking them for keys of the graph."""

    def __init__(
        self,
        function: Callable[..., np.ndarray],
        args: tuple[Any, ...],
        layers: Sequence[int],
        site: Site | None,
    ) -> None:
        self._function, self._args, self._layers, self._site = function, args, layers, site

    def __call__(self, part: Part) -> _Cells:
        if self._site and len(self._layers) > 1:
            sources = [part.run.source(self._site, layer) for layer in self._layers]
            part = replace(part, run=part.run.holding(sources, part.rows))
        if self._layers:
            values = np.stack([self._function(part, *self._args, layer) for layer in self._layers], axis=1)
        else:
            values = self._function(part, *self._args)
        return np.searchsorted(part.run.prompts, part.rows.prompt), part.rows.step, values


class _Pad:
    """The callable that puts rows into one chunk of the result, with NaN where a prompt has no row."""

    def __init__(self, shape: tuple[int, ...], first_step: int) -> None:
        self._shape, self._first_step = shape, first_step

    def __call__(self, *parts: _Cells) -> np.ndarray:
        chunk = np.full(self._shape, np.nan, np.float32)
        for prompts, steps, values in parts:
            here = (steps >= self._first_step) & (steps < self._first_step + self._shape[1])
            chunk[prompts[here], steps[here] - self._first_step] = values if here.all() else values[here]
        return chunk
