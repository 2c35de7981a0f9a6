"""Scoring single units by how well their quantile bins predict a target."""

from collections.abc import Sequence
from typing import Any

import dask
import numpy as np

from stepstore.analysis.common.graphs import once
from stepstore.analysis.probes.base import FOLDS, UnitScorer
from stepstore.analysis.probes.samples import Sample
from stepstore.store.reading.sources import RowSource

BINS = 32
_EDGE_BYTES = 32 << 20
_ROWS_PER_BIN, _ROWS_PER_SPARSE_BIN = 8, 4


class BinnedScorer(UnitScorer):
    """Predicts the mean target of the quantile bin that a unit's value falls in. All rows are cross-validated."""

    name = "binned"
    scores_held_out = False

    def lazy_fold_errors(self, sources: Sequence[RowSource], sample: Sample) -> list[Any]:
        sample_node = once(sample)
        return [dask.delayed(_fold_errors)(once(source), sample_node) for source in sources]


def _fold_errors(source: RowSource, sample: Sample) -> np.ndarray:
    """Return the errors of `UnitScorer.lazy_fold_errors`. Each fold is predicted from the bin means of the others."""
    n_folds, width = min(FOLDS, sample.split_key.max() + 1), source.width
    n_bins = max(2, min(BINS, len(sample.rows) // _ROWS_PER_BIN))
    fold, target = sample.split_key % n_folds, sample.target - sample.target.mean()
    edges, is_tied = _edges(source, sample, n_bins)
    n_bins = 1 + max(map(len, edges))
    counts, sums = np.zeros((2, width, n_folds * n_bins))
    for batch, inputs in sample.batches(source):
        first_cell = fold[batch] * n_bins
        for unit, values in enumerate(np.ascontiguousarray(inputs.T)):
            cells = first_cell + edges[unit].searchsorted(values)
            counts[unit] += np.bincount(cells, minlength=n_folds * n_bins)
            sums[unit] += np.bincount(cells, target[batch], minlength=n_folds * n_bins)
    counts, sums = (each.reshape(width, n_folds, n_bins) for each in (counts, sums))
    fold_counts, fold_sums = counts[0].sum(axis=1), sums[0].sum(axis=1)
    overall = (fold_sums.sum() - fold_sums) / (fold_counts.sum() - fold_counts)
    others = counts.sum(axis=1, keepdims=True) - counts
    means = np.where(others > 0, (sums.sum(axis=1, keepdims=True) - sums) / np.maximum(others, 1), overall[:, None])
    for unit in np.flatnonzero(is_tied).tolist():
        _fill_from_neighbours(means[unit], others[unit] > 0)
    # The sum of (target - mean)² is expanded, so that it follows from the counts and sums without a second pass.
    squares = np.bincount(fold, target**2)
    errors = squares + (counts * means**2 - 2 * means * sums).sum(axis=2)
    return np.vstack([errors, squares + fold_counts * overall**2 - 2 * overall * fold_sums])


def _edges(source: RowSource, sample: Sample, n_bins: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the upper borders of each unit's bins, and whether it has a value that would fill a bin by itself.

    They are quantiles of a bounded sample of whole tiles. They do not depend on the target, so all folds can use them.
    """
    tiles, inverse = np.unique(sample.rows.tile, return_inverse=True)
    turn = np.random.default_rng(sample.seed).permutation(len(tiles))[inverse]
    chosen = np.sort(np.argsort(turn, kind="stable")[: _EDGE_BYTES // (4 * source.width)])
    ordered = np.sort(np.ascontiguousarray(source.read(sample.rows[chosen]).T), axis=1)
    span = max(2, len(chosen) // n_bins) - 1
    is_tied = (ordered[:, span:] == ordered[:, :-span]).any(axis=1)
    edges = [
        _edges_around_ties(values, n_bins, span) if tied else _quantiles(values, n_bins)
        for values, tied in zip(ordered, is_tied, strict=True)
    ]
    return edges, is_tied


def _quantiles(ordered: np.ndarray, n_bins: int) -> np.ndarray:
    return np.asarray(ordered[len(ordered) * np.arange(1, n_bins) // n_bins])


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
    """Interpolate the (fold, bin) means of bins that only the fold itself has rows in. Tied values often are such."""
    for own, known in zip(means, is_known, strict=True):
        own[~known] = np.interp(np.flatnonzero(~known), np.flatnonzero(known), own[known])
