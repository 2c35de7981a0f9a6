"""How two runs differ in one text, at the steps up to which they have read the same ids."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepstore.analysis.differences.aligning import AlignedRuns, Beside, parting_step
from stepstore.analysis.differences.compare import distances, site_sources
from stepstore.analysis.differences.divergence import Divergence, why_no_divergence
from stepstore.errors import StepstoreError
from stepstore.selection.rows import Selection, TiledRows
from stepstore.store.format.sites import RESID_POST
from stepstore.store.reading.reader import RunReader


@dataclass(frozen=True)
class SharedSteps:
    """Two runs of paired prompts, and how many steps of each text follow the same ids in both."""

    runs: AlignedRuns
    counts: np.ndarray

    @classmethod
    def of(cls, a: RunReader, b: RunReader, in_a: list[int], in_b: list[int], most: int) -> "SharedSteps":
        """Pair the sorted prompts `in_a` with `in_b`. At most `most` steps of a text count."""
        runs, counts = AlignedRuns.unchecked(a, b, np.array(in_a), np.array(in_b)), []
        for (ids, tokens), (other_ids, others) in runs.texts():
            parting = parting_step(tokens, others)
            # The step at which two texts part has still read the same ids in both.
            count = len(tokens) if parting is None else min(parting + 1, len(tokens), len(others))
            counts.append(min(count, most) if np.array_equal(ids, other_ids) else 0)
        return cls(runs, np.array(counts))

    def rows(self, first: int = 0, count: int | None = None) -> TiledRows:
        shared = Selection(self.runs.a.table.prompts, np.zeros_like(self.counts), self.counts)
        if count is not None:
            shared = shared.within(first, first + count)
        return self.runs.a.sources.tiling.ordered(shared.rows())

    @property
    def has_divergence(self) -> bool:
        return bool(self.counts.any()) and not why_no_divergence(self.runs.a, self.runs.b)

    def divergence(self, rows: TiledRows) -> np.ndarray:
        return Divergence.of(self.runs).at(rows)

    @cached_property
    def streams(self) -> dict[int, Beside]:
        """The residual streams of both runs, for each layer at which they can be subtracted."""
        with suppress(StepstoreError):
            if self.runs.a.model.width == self.runs.b.model.width:
                return site_sources(self.runs, RESID_POST.name, None)
        return {}

    def relative_distances(self, rows: TiledRows) -> np.ndarray:
        """Return the distance of the streams divided by their mean norm, by (row, layer)."""
        by_layer = [distances(source, rows)[:, 1] for source in self.streams.values()]
        return np.array(by_layer).reshape(len(by_layer), len(rows)).T
