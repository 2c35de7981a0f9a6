"""Scoring single units by how well their quantile bins predict a target."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np

from stepstore.analysis.probes.base import FOLDS, UnitScorer
from stepstore.analysis.probes.bins import Bins, quantile_bins
from stepstore.analysis.probes.samples import Sample
from stepstore.analysis.probes.tally import Tally
from stepstore.machine.capacity import usable_cores
from stepstore.reducing.loop import Reducer, feed, merged
from stepstore.reducing.resources import MEMORY_BUDGET, task_resources
from stepstore.reducing.tasks import FEWEST_TASK_VALUES, neighbours, once
from stepstore.selection.rows import TiledRows
from stepstore.store.reading.sources import RowSource

BINS = 32
_ROWS_PER_BIN = 8
_EDGE_BYTES = 32 << 20
_FEWEST_EDGE_ROWS = 2048
_TALLY_BYTES_PER_UNIT = 12 * FOLDS * BINS


class BinnedScorer(UnitScorer):
    """Predicts the mean target of the quantile bin that a unit's value falls in. All rows are cross-validated."""

    name = "binned"
    scores_held_out = False

    def lazy_fold_errors(self, sources: Sequence[RowSource], sample: Sample) -> list[Any]:
        errors = []
        for width, alike in itertools.groupby(sources, lambda source: source.width):
            errors.extend(_lazy_errors(list(alike), width, sample))
        return errors


@dataclass(frozen=True)
class _Part:
    """Some rows of a sample, for one task to tally."""

    rows: TiledRows
    n_folds: int
    fold: np.ndarray
    target: np.ndarray

    @classmethod
    def of(cls, sample: Sample, places: np.ndarray) -> "_Part":
        n_folds = min(FOLDS, int(sample.split_key.max()) + 1)
        # The sums of a centred target stay precise, however far it is from 0.
        target = sample.target[places] - sample.target.mean()
        return cls(sample.rows[places], n_folds, sample.split_key[places] % n_folds, target.astype(float))

    def tally(self, bins: Bins) -> Tally:
        return Tally(bins, self.n_folds, self.fold, self.target)


def _lazy_errors(sources: Sequence[RowSource], width: int, sample: Sample) -> list[Any]:
    """Return a task for each of some sources of one width.

    A first task finds the bins from some rows, and tallies those rows. Further tasks then share the other rows.
    """
    is_first = _rows_for_edges(sample, width)
    first_bytes = width * (4 * int(is_first.sum()) + _TALLY_BYTES_PER_UNIT)
    groups = neighbours(sources, first_bytes)
    first = once(_Part.of(sample, np.flatnonzero(is_first)))
    others = [once(part) for part in _other_parts(sample, np.flatnonzero(~is_first), width, len(groups))]
    n_bins = max(2, min(BINS, len(sample.rows) // _ROWS_PER_BIN))
    errors = []
    for group in groups:
        shared = once(group)
        started = dask.delayed(_start_tallies)(shared, first, n_bins, len(groups), len(group) * first_bytes)
        bins = dask.delayed(_bins_of)(started)
        later = [dask.delayed(_tally_part)(shared, part, bins, len(groups) * len(others)) for part in others]
        errors.extend(dask.delayed(_merged_errors, nout=len(group))(started, *later))
    return errors


def _rows_for_edges(sample: Sample, width: int) -> np.ndarray:
    """Mark a bounded random choice of whole tiles. It does not depend on the target, so all folds can share bins."""
    tiles, inverse, sizes = np.unique(sample.rows.tile, return_inverse=True, return_counts=True)
    order = np.argsort(np.random.default_rng(sample.seed).permutation(len(tiles)))
    is_chosen = sizes[order].cumsum() - sizes[order] < max(_FEWEST_EDGE_ROWS, _EDGE_BYTES // (4 * width))
    return np.isin(inverse, order[is_chosen])


def _other_parts(sample: Sample, places: np.ndarray, width: int, n_groups: int) -> list[_Part]:
    """Divide some rows of a sample, so that a few groups of sources still give each core a task."""
    # The tallies of all parts, and that of the first rows, are in memory together until they are merged.
    most_in_memory = max(1, MEMORY_BUDGET // (width * _TALLY_BYTES_PER_UNIT) - 1)
    most_worth_a_task = 1 + len(places) * width // FEWEST_TASK_VALUES
    n_parts = min(math.ceil(usable_cores() / n_groups), most_in_memory, most_worth_a_task)
    return [_Part.of(sample, places[part]) for part in sample.rows[places].batches(math.ceil(len(places) / n_parts))]


class _Batches(Reducer[dict[int, np.ndarray]]):
    """Keeps the batches as they are, each under the place of its first row."""

    fewest_rows = Tally.fewest_rows

    def __init__(self) -> None:
        self._batches: dict[int, np.ndarray] = {}

    def update(self, places: slice, values: np.ndarray) -> None:
        self._batches[places.start] = values

    def finish(self) -> dict[int, np.ndarray]:
        return self._batches


def _start_tallies(sources: Sequence[RowSource], part: _Part, n_bins: int, n_tasks: int, n_bytes: int) -> list[Tally]:
    with task_resources(n_tasks, n_bytes):
        kept = [_Batches() for _ in sources]
        feed(kept, sources, part.rows)
        tallies = []
        for batches in map(_Batches.finish, kept):
            tally = part.tally(quantile_bins(list(batches.values()), n_bins))
            for start, values in batches.items():
                tally.update(slice(start, start + len(values)), values)
            tallies.append(tally)
        return tallies


def _bins_of(tallies: Sequence[Tally]) -> list[Bins]:
    return [tally.bins for tally in tallies]


def _tally_part(sources: Sequence[RowSource], part: _Part, bins: Sequence[Bins], n_tasks: int) -> list[Tally]:
    with task_resources(n_tasks, sum(source.width for source in sources) * _TALLY_BYTES_PER_UNIT):
        tallies = [part.tally(own) for own in bins]
        feed(tallies, sources, part.rows)
        return tallies


def _merged_errors(*parts: Sequence[Tally]) -> list[np.ndarray]:
    """Return the errors of each source, given each part's tallies of all sources."""
    return [merged(tallies) for tallies in zip(*parts, strict=True)]
