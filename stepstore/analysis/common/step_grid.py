"""Keeping the padding of a (prompt, step) result from costing time or memory.

A result is as long as the token limit, which may be a thousand times the length of its generations. So it knows where
its generations end, and whatever computes all of it leaves the rest out.
"""

import itertools
import math
import operator
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from stepstore.errors import StepstoreError
from stepstore.selection.ragged import Ragged
from stepstore.selection.selecting import recorded_bounds
from stepstore.selection.steps import Bounds, Steps, parse_steps
from stepstore.store.format.arrays import positions_by_key
from stepstore.store.format.group import as_indices
from stepstore.store.reading.reader import RunReader

GRID = ("prompt", "step")
FIRST_STEPS = 64
_BOUNDS = FIRST_STEPS * 4 ** np.arange(6)
_FEWEST_STEPS, _MOST_EVEN_CHUNKS = 16, 16


def step_bounds(longest: int, limit: int) -> list[int]:
    """Return where a result's chunks start and end along `step`.

    Chunks of one size suit xarray's `to_zarr`. Under a high limit they would be too many, and so they grow fourfold.
    """
    longest = _FEWEST_STEPS * max(1, math.ceil(longest / _FEWEST_STEPS))
    if limit <= FIRST_STEPS * _MOST_EVEN_CHUNKS:
        size = max(min(longest, FIRST_STEPS), math.ceil(limit / _MOST_EVEN_CHUNKS))
        return [*range(0, limit, size), limit]
    return sorted({0, *_BOUNDS[longest > _BOUNDS].tolist(), min(longest, limit), limit})


@dataclass(frozen=True)
class StepAxis:
    """The `step` dimension of a result, and which of its steps each prompt has."""

    steps: range
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, run: RunReader, steps: Steps | None = None, *sites: str) -> "StepAxis":
        """Return the axis for the steps that a user chose. Unless they name an end, it reaches the token limit."""
        (starts, stops), wanted = recorded_bounds(run, steps, *sites), parse_steps(steps)
        if steps is not None and not (starts < stops).any():
            raise StepstoreError(f"No text of {run} has the steps {steps!r}; choose others.")
        first = wanted.start if wanted.start >= 0 else int(starts[starts < stops].min())
        stop = int(stops[starts < stops].max()) if wanted.column else min(wanted.stop, run.settings.max_new_tokens)
        return cls(range(first, stop), starts.clip(first, stop), stops.clip(first, stop))

    @property
    def bounds(self) -> Bounds:
        return self.starts, self.stops

    def chunk_bounds(self) -> list[int]:
        """Return the steps at which chunks start and end. They grow in both directions from step 0."""
        first, stop = self.steps.start, self.steps.stop
        origin = min(max(0, first), stop)
        after = step_bounds(int(self.stops.max()) - origin, stop - origin)
        before = [origin - size for size in _BOUNDS.tolist() if origin - size > first]
        return sorted({first, *before, *(origin + bound for bound in after)})

    def padded(self, values: Ragged) -> xr.Variable:
        """Present values as a (prompt, step) variable, without making the padding yet."""
        shape = len(values.n_steps), len(self.steps)
        return LazyArray(shape, values.values.dtype, _Padded(values, self.steps.start)).as_variable(GRID)

    def noted_in(self, result: xr.Dataset) -> xr.Dataset:
        """Note in a result that it has only padding outside each prompt's steps."""
        return with_ends(result, self.stops - self.steps.start, self.starts - self.steps.start)


def allow_to_zarr(values: xr.Variable) -> None:
    """Name Zarr chunks that divide a variable's Dask chunks. Without them, xarray refuses to write uneven ones."""
    if values.chunks and any(set(sizes[:-1]) - {sizes[0]} or sizes[-1] > sizes[0] for sizes in values.chunks):
        values.encoding["chunks"] = tuple(math.gcd(*sizes[:-1]) or sizes[0] for sizes in values.chunks)


def fill_of(dtype: np.dtype) -> Any:
    """Return the value that pads an array of this type."""
    return {"f": np.nan, "b": False}.get(dtype.kind, -1)


def on_grid(result: xr.Dataset) -> list[str]:
    """Return the names of the variables and coordinates that have both `prompt` and `step`."""
    return [str(name) for name, values in result.variables.items() if set(GRID) <= set(values.dims)]


class LazyArray(xr.backends.BackendArray):
    """An array that Dask or xarray can index. `read` takes an array of indices for each dimension."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, read: Callable[..., np.ndarray]) -> None:
        self.shape, self.dtype, self._read = shape, dtype, read
        self.name = uuid.uuid4().hex

    def __getitem__(self, key: Any) -> np.ndarray:
        if isinstance(key, indexing.ExplicitIndexer):
            return np.asarray(
                indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self.__getitem__)
            )
        single = [isinstance(pick, int | np.integer) for pick in key]
        picks = as_indices(self.shape, [[pick] if alone else pick for pick, alone in zip(key, single, strict=True)])
        return self._read(*picks).squeeze(tuple(np.flatnonzero(single)))

    def as_variable(self, dims: Any) -> xr.Variable:
        """Return a variable that acts as if it were in memory, and is read when its values are used."""
        lazy: Any = indexing.LazilyIndexedArray(self)
        return xr.Variable(dims, indexing.MemoryCachedArray(indexing.CopyOnWriteArray(lazy)))


@dataclass(frozen=True)
class _Padded:
    values: Ragged
    first_step: int

    def __call__(self, prompts: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return self.values.grid(prompts, self.first_step + steps, fill_of(self.values.values.dtype))


@dataclass(frozen=True)
class _Ends:
    """Where along `step` each prompt's values start and end, and which arrays that is known of."""

    starts: np.ndarray
    stops: np.ndarray
    prompts: np.ndarray
    steps: np.ndarray
    origins: dict[str, str | None]


def _origin(values: xr.Variable) -> str | None:
    """Return the name of the lazy array that gives a variable's values, or None if they are loaded or rearranged.

    Any change to a Dask array gives it a new name. Any change to a `LazyArray` loads it.
    """
    if values.chunks:
        return str(values.data.name)
    data: Any = values._data  # xarray has no public way to look at a variable without loading it.
    while isinstance(data, indexing.MemoryCachedArray | indexing.CopyOnWriteArray):
        data = data.array
    if isinstance(data, indexing.LazilyIndexedArray) and isinstance(data.array, LazyArray):
        is_whole = all(isinstance(pick, slice) and pick == slice(None) for pick in data.key.tuple)
        return data.array.name if is_whole else None
    return None


def with_ends(result: xr.Dataset, ends: np.ndarray, starts: np.ndarray | None = None) -> xr.Dataset:
    """Note in a result that each prompt has only padding from its end on. Both count from the result's first step."""
    result = result.copy()
    origins = {name: _origin(result.variables[name]) for name in on_grid(result)}
    prompts, steps = (result[dim].to_numpy() for dim in GRID)
    result.encoding["ends"] = _Ends(0 * ends if starts is None else starts, ends, prompts, steps, origins)
    for values in result.variables.values():
        allow_to_zarr(values)
    return result


def _known_bounds(result: xr.Dataset) -> Bounds:
    """Return for each prompt the indices along `step` between which it may hold values.

    A user may have put values into the padding, as with `fillna`. Unless that can be ruled out, all steps count.
    """
    ends = result.encoding.get("ends")
    if (
        isinstance(ends, _Ends)
        and np.array_equal(result["prompt"], ends.prompts)
        and np.array_equal(result.get("step", []), ends.steps)
        and all(_is_padded(result.variables[name], ends.origins.get(name), ends) for name in on_grid(result))
    ):
        return ends.starts, ends.stops
    return np.zeros(result.sizes["prompt"], int), np.full(result.sizes["prompt"], result.sizes.get("step", 1))


def ends_of(result: xr.Dataset) -> np.ndarray:
    """Return for each prompt the index along `step` from which on it has only padding."""
    return _known_bounds(result)[1]


def _is_padded(values: xr.Variable, first_origin: str | None, ends: _Ends) -> bool:
    if origin := _origin(values):
        return origin == first_origin
    index = xr.Variable("step", np.arange(values.sizes["step"]))
    exists = (xr.Variable("prompt", ends.starts) <= index) & (index < xr.Variable("prompt", ends.stops))
    return bool((exists | (values.isnull() if values.dtype.kind == "f" else values == fill_of(values.dtype))).all())


def _prompt_chunks(result: xr.Dataset) -> list[slice]:
    chunked = (values.chunksizes for values in result.data_vars.values() if "prompt" in values.chunksizes)
    sizes = next(chunked, {"prompt": [result.sizes["prompt"]]})["prompt"]
    return [slice(*bounds) for bounds in itertools.pairwise(np.cumsum([0, *sizes]).tolist())]


def _cut(result: xr.Dataset, prompts: slice | np.ndarray, ends: np.ndarray, start: int = 0) -> xr.Dataset:
    steps = slice(start, max(start + 1, ends[prompts].max(initial=0)))
    return result.isel(step=steps, missing_dims="ignore").isel(prompt=prompts)


def trimmed(result: xr.Dataset) -> xr.Dataset:
    """Cut a result off after its longest generation."""
    return _cut(result, slice(None), ends_of(result))


def pieces(result: xr.Dataset) -> Iterator[xr.Dataset]:
    """Yield a result one Dask chunk of prompts at a time, each cut down to the steps at which it has values."""
    starts, ends = _known_bounds(result)
    return (_cut(result, prompts, ends, starts[prompts].min()) for prompts in _prompt_chunks(result))


def by_length(result: xr.Dataset, ends: np.ndarray) -> list[tuple[np.ndarray, xr.Dataset]]:
    """Divide a result into a few of similar length, each cut off after its longest generation.

    Each comes with the positions of its prompts. This suits a lazy reduction, for which `pieces` would be too many.
    """
    chunks = _prompt_chunks(result)
    classes = np.searchsorted(_BOUNDS, [ends[prompts].max(initial=0) for prompts in chunks])
    found = positions_by_key(np.repeat(classes, [prompts.stop - prompts.start for prompts in chunks])).values()
    return [(positions, _cut(result, positions if len(found) > 1 else slice(None), ends)) for positions in found]


def mean_over_grid(result: xr.Dataset) -> xr.Dataset:
    """Average a result's variables over all the prompts and steps that have a value, lazily."""
    divided = [each for _, each in by_length(result, ends_of(result))] if "prompt" in result.dims else [result]
    dims = [dim for dim in GRID if dim in result.dims]
    total = reduce(operator.add, [each.sum(dims) for each in divided])
    count = reduce(operator.add, [each.count(dims) for each in divided])
    return xr.Dataset((total / count.where(count > 0)).data_vars).astype(np.float32)
