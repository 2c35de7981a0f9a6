"""The dimensions `prompt` and `step` of a result, and the padding where a prompt lacks a step."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from stepstore.selection.ragged import Ragged
from stepstore.selection.rows import Selection
from stepstore.selection.selecting import require_rows
from stepstore.selection.steps import Steps, parse_steps
from stepstore.store.reading.array_view import IndexedArray
from stepstore.store.reading.reader import RunReader

GRID = ("prompt", "step")
BOUNDS = ("step_start", "step_stop")
"""The coordinates that give each prompt's first step in a result, and the one after its last."""
CHUNK_PROMPTS, CHUNK_STEPS = 256, 64
GROWING_STEPS = CHUNK_STEPS * 4 ** np.arange(6)
_MOST_EVEN_CHUNKS = 16
_FEW_CELLS, _CELLS_A_VALUE = 1 << 18, 4


def step_chunks(steps: range) -> tuple[int, ...]:
    """Return the sizes of a result's Dask chunks along `step`.

    Chunks of one size suit xarray's `to_zarr`. For long texts they would be too many, so they grow fourfold from 0.
    """
    origin = min(max(0, steps.start), steps.stop)
    is_short = steps.stop - origin <= CHUNK_STEPS * _MOST_EVEN_CHUNKS
    after = range(origin, steps.stop, CHUNK_STEPS) if is_short else (origin + GROWING_STEPS).tolist()
    cuts = {origin, *after, *(origin - GROWING_STEPS).tolist()}
    return tuple(np.diff([steps.start, *sorted(cut for cut in cuts if cut in steps[1:]), steps.stop]).tolist())


@dataclass(frozen=True)
class StepGrid:
    """The rows of a result, and its `step` dimension, which ends with the longest of them."""

    selection: Selection
    steps: range

    @classmethod
    def of(cls, run: RunReader, steps: Steps | None = None, *sites: str) -> "StepGrid":
        selection, choice = run.select(steps, *sites), parse_steps(steps)
        if steps is not None:
            require_rows(run, selection, steps)
        first = 0 if choice.part else selection.span.start
        return cls(selection, range(first, max(first + 1, selection.span.stop)))

    @property
    def coords(self) -> dict[str, Any]:
        bounds = (("prompt", each.clip(self.steps.start, self.steps.stop)) for each in self.selection.bounds)
        return {"prompt": self.selection.prompts, "step": self.steps, **dict(zip(BOUNDS, bounds, strict=True))}

    def padded(self, values: Ragged, prompt_chunks: Any = CHUNK_PROMPTS) -> xr.Variable:
        """Present values as a (prompt, step) variable. It is lazy if it would be large and mostly padding."""
        array = _Padded(values, self.steps)
        if not is_mostly_padding(math.prod(array.shape), len(values.values)):
            return xr.Variable(GRID, array[:])
        return xr.Variable(GRID, array.lazily("padded", (prompt_chunks, step_chunks(self.steps))))


class _Padded(IndexedArray):
    def __init__(self, values: Ragged, steps: range) -> None:
        super().__init__((len(values.n_steps), len(steps)), values.values.dtype)
        self._values, self._first_step = values, steps.start

    def _read(self, picks: list[np.ndarray]) -> np.ndarray:
        return self._values.grid(picks[0], self._first_step + picks[1], fill_of(self.dtype))


def is_mostly_padding(n_cells: int, n_values: int) -> bool:
    return n_cells > max(_FEW_CELLS, _CELLS_A_VALUE * n_values)


def allow_to_zarr(*variables: xr.Variable) -> None:
    """Name Zarr chunks that divide each variable's Dask chunks. Without them, xarray refuses to write uneven ones."""
    for values in variables:
        if values.chunks and any(set(sizes[:-1]) - {sizes[0]} or sizes[-1] > sizes[0] for sizes in values.chunks):
            values.encoding["chunks"] = tuple(math.gcd(*sizes[:-1]) or sizes[0] for sizes in values.chunks)


def fill_of(dtype: np.dtype) -> Any:
    """Return the value that pads an array of this type."""
    return {"f": np.nan, "b": False}.get(dtype.kind, -1)


def on_grid(result: xr.Dataset) -> list[str]:
    """Return the names of the variables and coordinates that have both `prompt` and `step`."""
    return [str(name) for name, values in result.variables.items() if set(GRID) <= set(values.dims)]
