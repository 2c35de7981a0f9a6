"""Scoring single units by how well their quantile bins predict a target."""

from collections.abc import Sequence
from typing import Any

import dask
import numpy as np

from stepstore.analysis.probes.base import FOLDS, UnitScorer
from stepstore.analysis.probes.samples import Sample
from stepstore.reducing.loop import Reducer, feed
from stepstore.reducing.resources import task_resources
from stepstore.reducing.tasks import once
from stepstore.store.reading.sources import RowSource

BINS = 32
_EDGE_BYTES, _FEWEST_EDGE_ROWS = 32 << 20, 2048
_ROWS_PER_BIN, _ROWS_PER_SPARSE_BIN = 8, 4
# This many values, with what is computed from them, stay in the processor's cache.
_BLOCK_VALUES = 1 << 17


class BinnedScorer(UnitScorer):
    """Predicts the mean target of the quantile bin that a unit's value falls in. All rows are cross-validated."""

    name = "binned"
    scores_held_out = False

    def lazy_fold_errors(self, sources: Sequence[RowSource], sample: Sample) -> list[Any]:
        sample_node = once(sample)
        return [dask.delayed(_fold_errors)(once(source), sample_node, len(sources)) for source in sources]


def _fold_errors(source: RowSource, sample: Sample, n_tasks: int = 1) -> np.ndarray:
    """Return the errors of `UnitScorer.lazy_fold_errors`. Each fold is predicted from the bin means of the others."""
    n_folds, is_first = min(FOLDS, sample.split_key.max() + 1), _rows_for_edges(sample, source.width)
    fold, target = sample.split_key % n_folds, sample.target - sample.target.mean()
    with task_resources(n_tasks, _EDGE_BYTES + source.width * (4 * _FEWEST_EDGE_ROWS + 16 * FOLDS * BINS)):
        values = source.read(sample.rows[is_first])
        tally = _Tally(values, n_folds, max(2, min(BINS, len(sample.rows) // _ROWS_PER_BIN)))
        tally.add(values, fold[is_first], target[is_first])
        del values
        others = np.flatnonzero(~is_first)
        feed([_Tallying(tally, fold[others], target[others])], [source], sample.rows[others])
        counts, sums, squares = (np.bincount(fold, target**power) for power in range(3))
        overall = (sums.sum() - sums) / (counts.sum() - counts)
        # The sum of (target - mean)² is expanded, so that it follows from the counts and sums without a second pass.
        return squares + np.vstack([*tally.errors_less_squares(overall), counts * overall**2 - 2 * overall * sums])


def _rows_for_edges(sample: Sample, width: int) -> np.ndarray:
    """Mark a bounded random choice of whole tiles. The bins' edges come from those, and they are read first."""
    tiles, inverse, sizes = np.unique(sample.rows.tile, return_inverse=True, return_counts=True)
    order = np.argsort(np.random.default_rng(sample.seed).permutation(len(tiles)))
    is_chosen = sizes[order].cumsum() - sizes[order] < max(_FEWEST_EDGE_ROWS, _EDGE_BYTES // (4 * width))
    return np.isin(inverse, order[is_chosen])


def _blocks(n_units: int, values_a_unit: int) -> list[slice]:
    size = max(16, _BLOCK_VALUES // values_a_unit)
    return [slice(start, start + size) for start in range(0, n_units, size)]


class _Tally:
    """The number of rows and the sum of their targets, for each unit, fold and bin."""

    def __init__(self, values: np.ndarray, n_folds: int, n_bins: int) -> None:
        """The edges are quantiles of these values. They do not depend on the target, so all folds can use them."""
        edges, is_tied = list[np.ndarray](), list[bool]()
        span = max(2, len(values) // n_bins) - 1
        for block in _blocks(values.shape[1], len(values)):
            ordered = values[:, block].T.copy()
            ordered.sort()
            is_tied += (ordered[:, span:] == ordered[:, :-span]).any(axis=1).tolist()
            for own, plain, tied in zip(ordered, _quantiles(ordered, n_bins), is_tied[block], strict=True):
                edges.append(_edges_around_ties(own, n_bins, span) if tied else plain)
        self._is_tied, self._n_edges = np.array(is_tied), np.array([len(each) for each in edges])
        self._edges = np.full((len(edges), self._n_edges.max()), np.inf, np.float32)
        self._edges[np.arange(self._n_edges.max()) < self._n_edges[:, None]] = np.concatenate(edges)
        # The count is the real part and the sum the imaginary one, so that one addition does both.
        self._cells = np.zeros((len(edges), n_folds, 1 + self._n_edges.max()), complex)

    def add(self, values: np.ndarray, fold: np.ndarray, target: np.ndarray) -> None:
        blocks, (_, n_folds, n_bins) = _blocks(len(self._cells), len(values)), self._cells.shape
        n_units = len(self._cells[blocks[0]])
        first_cells = (np.arange(n_units)[:, None] * n_folds + fold) * n_bins
        weights = np.tile(1 + 1j * target, n_units)
        for block in blocks:
            bins = _bins(values[:, block].T.copy(), self._edges[block, : self._n_edges[block].max()])
            np.add.at(self._cells[block].reshape(-1), (first_cells[: len(bins)] + bins).ravel(), weights[: bins.size])

    def errors_less_squares(self, overall: np.ndarray) -> list[np.ndarray]:
        """Return (unit, fold) errors for each block of units. An empty bin predicts the fold's `overall` mean."""
        errors = []
        for block in _blocks(len(self._cells), 8 * self._cells[0].size):
            own = self._cells[block]
            others = own.sum(axis=1, keepdims=True) - own
            means = np.where(others.real > 0, others.imag / np.maximum(others.real, 1), overall[:, None])
            is_missed = ((others.real == 0) & (own.real > 0)).any(axis=2) & self._is_tied[block, None]
            for place in zip(*np.nonzero(is_missed), strict=True):
                _fill_from_neighbours(means[place], others.real[place] > 0)
            errors.append((means * (own.real * means - 2 * own.imag)).sum(axis=2))
        return errors


class _Tallying(Reducer[_Tally]):
    fewest_rows = 1024

    def __init__(self, tally: _Tally, fold: np.ndarray, target: np.ndarray) -> None:
        self._tally, self._fold, self._target = tally, fold, target

    def update(self, places: slice, values: np.ndarray) -> None:
        self._tally.add(values, self._fold[places], self._target[places])

    def finish(self) -> _Tally:
        return self._tally


def _bins(by_unit: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Count the edges below each value. That is vectorised, and so several times faster than a binary search."""
    bins, size = np.empty(by_unit.shape, np.uint8), 1 + 4 * _BLOCK_VALUES // (1 + by_unit.shape[1] * edges.shape[1])
    for start in range(0, len(bins), size):
        units = slice(start, start + size)
        (by_unit[units, None] > edges[units, :, None]).view(np.uint8).sum(axis=1, dtype=np.uint8, out=bins[units])
    return bins


def _quantiles(ordered: np.ndarray, n_bins: int) -> np.ndarray:
    return np.asarray(ordered[..., ordered.shape[-1] * np.arange(1, n_bins) // n_bins])


def _edges_around_ties(ordered: np.ndarray, n_bins: int, span: int) -> np.ndarray:
    """Give each very common value a bin of its own, such as a sparse feature's 0, and divide up the rest."""
    common, rest = np.empty(0, ordered.dtype), ordered
    # Taking the commonest values out makes the bins of the rest smaller, so that more values may fill one.
    while len(found := np.unique(rest[span:][rest[span:] == rest[:-span]])):
        common, rest = np.append(common, found), rest[~np.isin(rest, found)]
        span = max(_ROWS_PER_SPARSE_BIN, len(rest) // max(1, n_bins - len(common)))
    n_others = max(1, min(n_bins - len(common), len(rest) // _ROWS_PER_SPARSE_BIN))
    return np.unique(np.concatenate([np.nextafter(common, -np.inf), common, _quantiles(rest, n_others)]))


def _fill_from_neighbours(means: np.ndarray, is_known: np.ndarray) -> None:
    """Interpolate the means of bins that only the fold itself has rows in. Tied values often are such."""
    means[~is_known] = np.interp(np.flatnonzero(~is_known), np.flatnonzero(is_known), means[is_known])
