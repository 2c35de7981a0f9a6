"""The 95% interval and the p-value of a mean, which also hold for skewed and rare outcomes.

Student's interval and the bootstrap know only the values that were seen. A sample that has missed a rare, large value
has both too low a mean and too little spread, and so they are too sure of it. As in Wilson's interval for a rate, each
candidate for the true mean is here judged by the variance that the values would have if it were true.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtr

from stepstore.analysis.common.bootstrap import (
    effective_count,
    interval,
    resampled_means,
    standard_errors_in_interval,
    unit_sums,
)

_UNSEEN_SKEW = 4
"""A small sample shows only part of a long tail, so its skew counts this many times."""
_SMALL_SAMPLE = 20
"""Beyond this many units the sample shows more of the tail, and that factor fades towards 1."""
_FEW_UNITS = 7
"""With this many units the jumps count half, since Student's t is large already and the skew is mostly noise."""
_TAIL_OF_ONE_SIGN = 10
"""With this factor, log-normal values up to a sigma of 1.5 are covered from 5 units on."""
_NORMAL_KURTOSIS = 3
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Mean:
    """The mean of a sample over its first axis, with what its interval needs. Each array has the shape of one row."""

    value: np.ndarray
    se: np.ndarray
    n_units: float
    jumps: np.ndarray
    """How far below and above the others the values may lie of which the sample has too few, along a first axis."""

    @classmethod
    def of(cls, values: np.ndarray, units: np.ndarray, spread: Any = 0.0) -> "Mean":
        """Describe values without NaN, whose units of evidence are numbered from 0.

        If they are differences, `spread` is how large one could be. It matters where few of them are other than 0.
        """
        sums, sizes = unit_sums(values, units)
        n_units, mean = effective_count(sizes), sums.sum(axis=0) / len(values)
        deviations = (sums - np.multiply.outer(sizes, mean)) * n_units / len(values)
        squares = np.square(deviations)
        variance = squares.sum(axis=0) / n_units
        weights = squares / np.maximum(squares.sum(axis=0), np.finfo(float).tiny)
        # Nothing lies beyond 0 and 1, so a rate or a change in one hides no longer tail.
        is_rate = np.isin(values, (-1, 0, 1)).all(axis=0) & (spread <= 1)
        unseen = 1 + (_UNSEEN_SKEW - 1) * np.sqrt(min(1, _SMALL_SAMPLE / n_units))
        skew = (weights * deviations).sum(axis=0) * np.where(is_rate, 1, unseen)
        # Outliers on both sides cancel in the skew, but show in the kurtosis.
        outliers = np.sqrt((weights * squares).sum(axis=0)) - np.sqrt(_NORMAL_KURTOSIS * variance)
        either_way = np.maximum(outliers, _jump_from_ties((sums.T / sizes).T, spread))
        se = np.sqrt(variance / (n_units - 1)) if n_units >= 2 else np.nan * mean
        # A handful of units cannot show their skew, so for those it is inferred from the sign of the values.
        trust = 1 / (1 + (_FEW_UNITS / n_units) ** 2)
        inferred = np.where(is_rate, 0, _jump_away_from_zero(values, mean, np.sqrt(variance))) * (1 - trust)
        seen = np.maximum([-skew, skew], either_way) * trust
        return cls(mean, se, n_units, np.maximum(seen, [-inferred, inferred]))

    def margins(self) -> np.ndarray:
        """Return how far the interval reaches below and above the mean, along a new first axis."""
        # The margin m solves m² = t² (se² + jump m / n), where the last term is the variance that the jumps would add.
        t = standard_errors_in_interval(self.n_units)
        half = t**2 * self.jumps / (2 * self.n_units)
        return np.asarray(half + np.hypot(half, t * self.se))

    def interval(self) -> np.ndarray:
        return around(self.value, self.margins())

    def p_value(self) -> float:
        """Return the two-sided p-value of a true mean of 0. It is under 0.05 if the interval excludes 0."""
        distance, jump = abs(float(self.value)), self.jumps[int(self.value < 0)]
        error = np.sqrt(self.se**2 + jump * distance / self.n_units)
        return float(2 * stdtr(self.n_units - 1, -distance / error)) if distance else 1.0


def _jump_away_from_zero(values: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Return how far out values of one sign may lie. The more they vary for their mean, the longer their tail is."""
    has_one_sign = ((values >= 0).all(axis=0) | (values <= 0).all(axis=0)) & (mean != 0)
    variation = np.where(has_one_sign, deviation, 0) / np.where(has_one_sign, mean, 1)
    return np.asarray(_TAIL_OF_ONE_SIGN * np.sign(mean) * variation**2 * deviation)


def _jump_from_ties(unit_means: np.ndarray, spread: Any) -> np.ndarray:
    """Return how far an unseen value may lie from the others if nearly all are equal, so that they cannot show it."""
    usual, span = np.median(unit_means, axis=0), np.ptp(unit_means, axis=0)
    span = np.where(span > 1e-12 * np.abs(usual), span, np.abs(usual))
    span = np.where(np.abs(usual) <= _ROUNDING * spread, np.maximum(span, spread), span)
    n_others = np.count_nonzero(np.abs(unit_means - usual) > _ROUNDING * span, axis=0)
    tied_share = np.maximum(len(unit_means) - n_others - 1, 0) / max(len(unit_means) - 1, 1)
    # Each value that differs from the rest says more about how large such values are.
    return np.asarray(span * 0.5**n_others * tied_share)


def ratio_margins(parts: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return the margins of `parts.sum(axis=0) / totals.sum()`, such as an unexplained share of variance.

    Both have one row for each unit of evidence.
    """
    ratio = parts.sum(axis=0) / totals.sum()
    influence = (parts - np.multiply.outer(totals, ratio)) / totals.mean()
    # If one unit holds nearly all of the total, the ratio is that unit's own, and nothing shows how much it may vary.
    concentration = np.square(totals / totals.sum()).sum()
    unseen = standard_errors_in_interval(len(totals)) * concentration**2 * np.abs(ratio)
    return np.asarray(np.hypot(Mean.of(influence, np.arange(len(totals))).margins(), unseen))


def spread_of(*samples: np.ndarray) -> float:
    """Return how much two values of a metric could differ, from some samples of it. A constant is taken for a rate."""
    values = np.concatenate([np.ravel(sample) for sample in samples])
    values = values[np.isfinite(values)]
    return float(np.ptp(values) or max(1, abs(values[0]))) if len(values) else 1.0


def around(estimate: Any, margins: np.ndarray) -> np.ndarray:
    return np.stack([estimate - margins[0], estimate + margins[1]])


def widest(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the interval that holds two others. The low and high ends lie along the first axis."""
    return np.stack([np.minimum(first[0], second[0]), np.maximum(first[1], second[1])])


def mean_with_interval(
    values: np.ndarray, units_of: Callable[[np.ndarray], np.ndarray], resamples: int, seed: int, spread: float = 0.0
) -> np.ndarray:
    """Return the mean over the first axis, and the ends of its 95% interval, along a new first axis. NaN is skipped.

    `units_of` returns the units of some positions along that axis, numbered from 0. `spread` is that of `Mean.of`.
    """
    columns = values.reshape(len(values), -1)
    out = np.full((3, columns.shape[1]), np.nan)
    patterns, pattern_of = np.unique(~np.isnan(columns), axis=1, return_inverse=True)
    for number, is_known in enumerate(patterns.T):
        if is_known.any():
            known, units = columns[np.ix_(is_known, pattern_of.ravel() == number)], units_of(np.flatnonzero(is_known))
            resampled = resampled_means(known, units, resamples, seed)
            ends = widest(interval(resampled), Mean.of(known, units, spread).interval())
            out[:, pattern_of.ravel() == number] = np.vstack([known.mean(axis=0), ends])
    return out.reshape(3, *values.shape[1:])


def paired_bootstrap(
    differences: np.ndarray, units: np.ndarray, resamples: int, seed: int, spread: float = 1.0
) -> dict[str, float]:
    """Return the mean of some differences, its 95% interval, and the two-sided p-value of no difference.

    `spread` is how large a difference could be, as `spread_of` gives it.
    """
    is_known = ~np.isnan(differences)
    known, (distinct, units) = differences[is_known], np.unique(units[is_known], return_inverse=True)
    if len(distinct) < 2:
        return {"diff": known.mean() if len(known) else np.nan, "diff_low": np.nan, "diff_high": np.nan, "p": np.nan}
    means, mean = resampled_means(known, units, resamples, seed), Mean.of(known, units, spread)
    low, high = widest(interval(means), mean.interval())
    if spread == 1 and np.isin(known, (-1, 0, 1)).all():
        low, high = np.clip([low, high], -1, 1)
    # A resample whose differences cancel counts on both sides, whichever way its sum happened to be rounded.
    rounding = 1e-12 * np.abs(known).max()
    # However well they agree, n differences all have the same sign this often by chance.
    by_signs = 2.0 ** (1 - int(np.count_nonzero(np.abs(np.bincount(units, known)) > rounding)))
    tail = (min((means <= rounding).sum(), (means >= -rounding).sum()) + 1) / (resamples + 1)
    p = min(1.0, max(2 * tail, by_signs, mean.p_value()))
    return {"diff": known.mean(), "diff_low": low, "diff_high": high, "p": p}
