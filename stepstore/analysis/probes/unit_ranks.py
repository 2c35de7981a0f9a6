"""Turning the errors of single units into scores and ranks, with their intervals."""

import numpy as np

from stepstore.analysis.common.bootstrap import interval, resampled_counts, widened
from stepstore.analysis.common.means import around, ratio_margins, widest

SCORES = ("r2", "r2_low", "r2_high", "rank", "rank_low", "rank_high")
_RESAMPLES = 200
_UNITS_AT_ONCE = 512
# The bits that a float64 has beyond those of a float32.
_SPARE_BITS = (1 << 29) - 1


def rank_units(errors: np.ndarray, baseline: np.ndarray, seed: int) -> np.ndarray:
    """Turn (unit, fold) errors into a (score, unit) array of the `SCORES`. The intervals come from resampling folds.

    `baseline` has each fold's error of predicting the mean.
    """
    r2 = 1 - errors.sum(axis=1) / baseline.sum()
    order = np.argsort(-r2, kind="stable")  # In a tie, the lower unit comes first.
    ranks = np.argsort(order) + 1
    is_scored = baseline > 0
    if is_scored.sum() < 2:
        no_interval = np.full((2, len(r2)), np.nan)
        return np.vstack([r2, no_interval, ranks, no_interval])
    resampled = _resampled_scores(errors, baseline, seed)
    # R² falls as the errors rise, so its margins are theirs in reverse.
    margins = ratio_margins(errors.T[is_scored], baseline[is_scored])[::-1]
    r2_interval = widest(_interval(resampled), around(r2, margins)).clip(max=1)
    _replace_by_ranks(resampled, order)
    return np.vstack([r2, r2_interval, ranks, _interval(resampled)])


def _blocks(n_units: int) -> list[slice]:
    return [slice(first, first + _UNITS_AT_ONCE) for first in range(0, n_units, _UNITS_AT_ONCE)]


def _resampled_scores(errors: np.ndarray, baseline: np.ndarray, seed: int) -> np.ndarray:
    """Return a (resample, unit) array of R², in float32."""
    counts = np.vstack(list(resampled_counts(len(baseline), _RESAMPLES, seed)))
    weights = counts / (counts @ baseline)[:, None].clip(np.finfo(np.float32).tiny)
    # Widening is linear, so it is applied to the folds' weights, which are far fewer than the units' scores.
    weights = widened(weights, 1 / baseline.sum(), int(np.count_nonzero(baseline)))
    scores = np.empty((_RESAMPLES, len(errors)), np.float32)
    for units in _blocks(len(errors)):
        scores[:, units] = 1 - weights @ errors[units].T
    return scores


def _replace_by_ranks(resampled: np.ndarray, order: np.ndarray) -> None:
    """Overwrite the float32 scores of each resample with their ranks. Tied units are ranked as they come in `order`."""
    places = np.argsort(order)
    ranks = np.arange(1, len(order) + 1, dtype=np.float32)
    for scores in resampled:
        # Each key is positive, is lower for a better score, and has its unit's place in its spare bits. Sorting the
        # keys then finds the order, several times faster than a stable `argsort` would.
        keys = (2 - scores).clip(min=1).astype(np.float64)
        bits = keys.view(np.int64)
        bits |= places
        keys.sort()
        scores[order[bits & _SPARE_BITS]] = ranks


def _interval(resampled: np.ndarray) -> np.ndarray:
    """Return each unit's interval. Its ends are values that occurred, so those of a rank are whole numbers."""
    ends = interval(np.arange(len(resampled)), interpolate=False)
    found = np.empty((2, resampled.shape[1]))
    for units in _blocks(resampled.shape[1]):
        by_unit = resampled[:, units].T.copy()
        by_unit.sort()
        found[:, units] = by_unit[:, ends].T
    return found
