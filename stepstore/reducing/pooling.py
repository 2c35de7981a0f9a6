"""Choosing the rows of an analysis: every selected step, or one row for each prompt that sums up its steps."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stepstore.arguments.checks import require_choice
from stepstore.arguments.choices import POOLS
from stepstore.reducing.loop import reduce_rows
from stepstore.reducing.totals import Totals
from stepstore.selection.rows import Rows, Selection, TiledRows
from stepstore.selection.steps import Steps
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.sources import RowSource, StoredRead
from stepstore.store.reading.tiling import Tiling


@dataclass(frozen=True)
class Pooling:
    """Some steps of each prompt, and how they are pooled. A pooled row goes by the last of its steps."""

    how: Any
    selection: Selection
    tiling: Tiling

    @classmethod
    def of(cls, run: RunReader, steps: Steps | None, how: str | None) -> "Pooling":
        if how is not None:
            require_choice("value of `pool=`:", how, POOLS)
        selection = run.select(steps)
        return cls(how, selection.last() if how == "last" else selection, run.sources.tiling)

    def __getitem__(self, places: slice | np.ndarray) -> "Pooling":
        """Keep the prompts at these places."""
        return replace(self, selection=self.selection[places])

    def rows(self) -> TiledRows:
        """Return the rows of the analysis."""
        return self.tiling.ordered((self.selection.last() if self.how else self.selection).rows())

    def rows_read(self) -> TiledRows:
        """Return the rows whose activations go into those."""
        return self.tiling.ordered(self.selection.rows())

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

    def stored_reads(self, rows: Rows) -> Iterable[StoredRead]:
        return ()  # A few pooled rows can stand for more steps than fit in memory.

    def read(self, rows: Rows, units: np.ndarray | None = None) -> np.ndarray:
        prompts, group_of_row = np.unique(rows.prompt, return_inverse=True)
        steps = self.pooling[np.searchsorted(self.pooling.selection.prompts, prompts)].rows_read()
        width = self.width if units is None else len(units)
        totals = Totals(self.pooling.how, np.searchsorted(prompts, steps.prompt), len(prompts), width)
        return reduce_rows(totals, self.base, steps, units).astype(np.float32)[group_of_row]
