"""Scoring single units by the mean target in each of their quantile bins."""

import numpy as np

from stepstore.analysis.probes.samples import Features, Sample

BINS = 32
FOLDS = 20
_EDGE_BYTES = 32 << 20
_ROWS_PER_BIN = 8


def fold_errors(features: Features, sample: Sample) -> np.ndarray:
    """(unit + 1, fold): each fold's squared error under bins learnt from the others. The last row predicts the mean."""
    n_folds, width = min(FOLDS, sample.group.max() + 1), features.width
    n_bins = max(2, min(BINS, len(sample.rows) // _ROWS_PER_BIN))
    fold, target = sample.group % n_folds, sample.target - sample.target.mean()
    edges = _edges(features, sample, n_bins)
    counts, sums = np.zeros((2, width, n_folds * n_bins))
    for batch, inputs in features.batches(sample):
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
    squares = np.bincount(fold, target**2)
    errors = squares + (counts * means**2 - 2 * means * sums).sum(axis=2)
    return np.vstack([errors, squares + fold_counts * overall**2 - 2 * overall * fold_sums])


def _edges(features: Features, sample: Sample, n_bins: int) -> np.ndarray:
    """(unit, edge) quantiles of a bounded sample of whole tiles. They do not depend on the target."""
    tiles, inverse = np.unique(sample.rows.tile, return_inverse=True)
    turn = np.random.default_rng(sample.seed).permutation(len(tiles))[inverse]
    chosen = np.sort(np.argsort(turn, kind="stable")[: _EDGE_BYTES // (4 * features.width)])
    ordered = np.sort(np.ascontiguousarray(features.read(sample, chosen).T), axis=1)
    return np.ascontiguousarray(ordered[:, len(chosen) * np.arange(1, n_bins) // n_bins])
