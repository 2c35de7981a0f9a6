"""Turning the errors of single units into scores and ranks, with their intervals."""

import numpy as np

from stepstore.analysis.common.bootstrap import interval, resampled_counts, widened
from stepstore.analysis.common.means import around, ratio_margins, widest

_RESAMPLES = 200
SCORES = ("r2", "r2_low", "r2_high", "rank", "rank_low", "rank_high")


def _ranks(scores: np.ndarray) -> np.ndarray:
    """Rank scores from 1 for the highest. In a tie, the lower unit comes first."""
    ranks = np.empty(len(scores), np.float32)
    ranks[np.argsort(-scores, kind="stable")] = np.arange(1, len(scores) + 1)
    return ranks


def _resampled_ranks(scores: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Do the same for each row of float32 scores, several times faster. In a tie, `ranks` decides."""
    out, numbers = np.empty_like(scores), np.arange(1, len(ranks) + 1, dtype=np.float32)
    order = np.argsort(ranks)
    for resample, own in zip(scores, out, strict=True):
        # A float64 has 29 more bits than a float32, and there the old rank is kept. So plain sorting finds the order.
        keys = (2.0 - resample).clip(1).astype(np.float32).astype(float)
        keys.view(np.int64)[:] |= ranks.astype(np.int64) - 1
        keys.sort()
        own[order[keys.view(np.int64) & (1 << 29) - 1]] = numbers
    return out


def rank_units(by_unit: np.ndarray, baseline: np.ndarray, seed: int) -> np.ndarray:
    """Turn (unit, fold) errors into a (score, unit) array of the `SCORES`. The folds are resampled."""
    r2, n_folds = 1 - by_unit.sum(axis=1) / baseline.sum(), int(np.count_nonzero(baseline))
    ranks, bounds = _ranks(r2), np.full((2, 2, len(r2)), np.nan)
    if n_folds > 1:  # One fold gives no interval.
        counts = np.vstack(list(resampled_counts(len(baseline), _RESAMPLES, seed)))
        weights = counts / (counts @ baseline)[:, None].clip(np.finfo(np.float32).tiny)
        # Widening is linear, so it is applied to the folds' weights, which are far fewer than the units' scores.
        weights = widened(weights, 1 / baseline.sum(), n_folds)
        resampled = np.hstack(
            [(1 - weights @ part.T).astype(np.float32) for part in np.array_split(by_unit, 1 + len(r2) // 4096)]
        )
        margins = ratio_margins(by_unit.T[baseline > 0], baseline[baseline > 0])[::-1]
        scores = widest(_bounds(resampled), around(r2, margins))
        bounds = np.stack([scores.clip(max=1), _bounds(_resampled_ranks(resampled, ranks))])
    return np.vstack([r2, bounds[0], ranks, bounds[1]])


def _bounds(resampled: np.ndarray) -> np.ndarray:
    """Return each unit's interval. Its ends are values that occurred, so those of a rank are whole numbers."""
    ends = interval(np.arange(len(resampled)), interpolate=False)
    parts = np.array_split(resampled, 1 + resampled.shape[1] // 512, axis=1)
    return np.vstack([np.sort(part.T.copy())[:, ends] for part in parts]).T
