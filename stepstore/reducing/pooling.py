"""Choosing the rows of an analysis: every step, or one row for each prompt that sums up its steps."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import dask.array as da
import numpy as np
import xarray as xr

from stepstore.analysis.common.first_position import note_first_position
from stepstore.analysis.common.graphs import lazy_array, once
from stepstore.arguments.checks import require_choice
from stepstore.arguments.choices import POOLS
from stepstore.selection.rows import Rows
from stepstore.selection.selecting import recorded_bounds
from stepstore.selection.steps import Steps
from stepstore.store.format.arrays import positions_by_key
from stepstore.store.format.group import Group
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.sources import RowSource, read_in_batches

_TASK_PROMPTS = 2048


@dataclass(frozen=True)
class Pooling:
    """Some steps of each prompt, and how they are pooled. A pooled row goes by the last of its steps."""

    how: str | None
    group: Group
    prompts: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, run: RunReader, steps: Steps | None, how: str | None) -> "Pooling":
        if how is not None:
            require_choice("value of --pool:", how, POOLS)
        return cls(how, run.group, run.prompts, *recorded_bounds(run, steps))

    def rows(self) -> Rows:
        starts = np.maximum(self.starts, self.stops - 1) if self.how else self.starts
        return Rows.of(self.group, self.prompts, starts, self.stops)

    def note_first_position(self, run: RunReader, source: RowSource) -> None:
        """Warn if the first position dominates the steps that go into a mean or a maximum."""
        if self.how in ("mean", "max") and self.starts.min() < 0:
            note_first_position(run, source, Rows.of(self.group, self.prompts, self.starts, self.stops))

    def over(self, source: RowSource) -> RowSource:
        """Return the source that has the values of `rows`."""
        return _PooledSource(source, self) if self.how in ("mean", "max") else source


def pool_label(how: str | None) -> dict[str, str]:
    """Return the attribute with which a result says how it was pooled, if it was."""
    return {"pool": how} if how else {}


@dataclass(frozen=True)
class _PooledSource:
    base: RowSource
    pooling: Pooling

    @property
    def width(self) -> int:
        return self.base.width

    def read(self, rows: Rows, units: np.ndarray | None = None) -> np.ndarray:
        pooling, is_mean = self.pooling, self.pooling.how == "mean"
        places = np.searchsorted(pooling.prompts, rows.prompt)
        starts, stops = pooling.starts[places], pooling.stops[places]
        steps, row_of = Rows.of(pooling.group, rows.prompt, starts, stops), {p: i for i, p in enumerate(rows.prompt)}
        combine, neutral, dtype = (np.add, 0, np.float64) if is_mean else (np.maximum, -np.inf, np.float32)
        out = np.full((len(rows), self.width if units is None else len(units)), neutral, dtype)
        for batch, values in read_in_batches(self.base, steps, units):
            for prompt, here in positions_by_key(steps.prompt[batch]).items():
                combine(own := out[row_of[prompt]], combine.reduce(values[here], dtype=dtype), out=own)
        if is_mean:
            out /= (stops - starts)[:, None]
        return out.astype(np.float32, copy=False)


def lazy_by_prompt(
    pooling: Pooling, source: RowSource, function: Callable[[np.ndarray], np.ndarray], **trailing: int
) -> xr.DataArray:
    """Apply a function to each prompt's pooled values. A prompt without steps gets NaN.

    `trailing` has the names and sizes of the dimensions that the function's results have after the rows.
    """
    parts, node = [], once((pooling.over(source), function))
    for start in range(0, len(pooling.prompts), _TASK_PROMPTS):
        own = {name: getattr(pooling, name)[start : start + _TASK_PROMPTS] for name in ("prompts", "starts", "stops")}
        shape = len(own["prompts"]), *trailing.values()
        parts.append(lazy_array(_by_prompt, once(replace(pooling, **own)), node, shape, shape=shape, dtype=np.float32))
    return xr.DataArray(da.concatenate(parts), {"prompt": pooling.prompts}, ("prompt", *trailing))


def _by_prompt(
    part: Pooling, work: tuple[RowSource, Callable[[np.ndarray], np.ndarray]], shape: tuple[int, ...]
) -> np.ndarray:
    (source, function), rows, out = work, part.rows(), np.full(shape, np.nan, np.float32)
    for batch, values in read_in_batches(source, rows):
        out[np.searchsorted(part.prompts, rows.prompt[batch])] = function(values)
    return out
