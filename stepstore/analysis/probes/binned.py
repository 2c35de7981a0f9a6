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
_ROWS_PER_BIN = 8


class BinnedScorer(UnitScorer):
    """Predicts the mean target of the quantile bin that a unit's value falls in. All rows are cross-validated."""

    name = "binned"

    def lazy_fold_errors(self, sources: Sequence[RowSource], sample: Sample) -> list[Any]:
        sample_node = once(sample)
        return [dask.delayed(_fold_errors)(once(source), sample_node) for source in sources]


def _fold_errors(source: RowSource, sample: Sample) -> np.ndarray:
    """Return the errors of `UnitScorer.lazy_fold_errors`. Each fold is predicted from the bin means of the others."""
    n_folds, width = min(FOLDS, sample.split_key.max() + 1), source.width
    n_bins = max(2, min(BINS, len(sample.rows) // _ROWS_PER_BIN))
    fold, target = sample.split_key % n_folds, sample.target - sample.target.mean()
    edges = _edges(source, sample, n_bins)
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
    # The sum of (target - mean)² is expanded, so that it follows from the counts and sums without a second pass.
    squares = np.bincount(fold, target**2)
    errors = squares + (counts * means**2 - 2 * means * sums).sum(axis=2)
    return np.vstack([errors, squares + fold_counts * overall**2 - 2 * overall * fold_sums])


def _edges(source: RowSource, sample: Sample, n_bins: int) -> np.ndarray:
    """Return the (unit, edge) borders of the bins.

    They are quantiles of a bounded sample of whole tiles. They do not depend on the target, so all folds can use them.
    """
    tiles, inverse = np.unique(sample.rows.tile, return_inverse=True)
    turn = np.random.default_rng(sample.seed).permutation(len(tiles))[inverse]
    chosen = np.sort(np.argsort(turn, kind="stable")[: _EDGE_BYTES // (4 * source.width)])
    ordered = np.sort(np.ascontiguousarray(source.read(sample.rows[chosen]).T), axis=1)
    return np.ascontiguousarray(ordered[:, len(chosen) * np.arange(1, n_bins) // n_bins])
