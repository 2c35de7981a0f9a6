"""Standard errors, and the bootstrap: resampling units of evidence, and reading intervals off the resamples."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

_PERCENTILES = (2.5, 97.5)


def resampled_counts(n: int, resamples: int, seed: int | Sequence[int]) -> Iterator[np.ndarray]:
    """Yield (resample, n) arrays that say how often each of n items is drawn. Each array has a bounded size."""
    random, per_batch = np.random.default_rng(seed), max(1, 2_000_000 // n)
    for start in range(0, resamples, per_batch):
        size = min(per_batch, resamples - start)
        draws = random.integers(0, n, (size, n)) + n * np.arange(size)[:, None]
        yield np.bincount(draws.ravel(), minlength=size * n).reshape(size, n).astype(np.float64)


def effective_count(sizes: np.ndarray) -> float:
    """Return how many equal units are worth as much as units of these sizes. A few large ones count for little."""
    count = float(sizes.sum() ** 2 / np.square(sizes, dtype=float).sum()) if sizes.any() else 0.0
    return max(count, min(2, int(np.count_nonzero(sizes))))


def standard_errors_in_interval(n_units: Any) -> Any:
    """Return how many standard errors a 95% interval reaches to each side. It is NaN for fewer than two units."""
    return stdtrit(n_units - 1, _PERCENTILES[1] / 100)


def widened(resampled: np.ndarray, estimate: Any, n_units: float) -> np.ndarray:
    """Spread resamples out from their estimate, so that their percentiles make Student's interval.

    Plain percentiles are too narrow for few units: with 5, a 95% interval would hold the truth about 84% of the time.
    """
    if n_units < 2:
        return np.full_like(resampled, np.nan)
    factor = standard_errors_in_interval(n_units) / ndtri(_PERCENTILES[1] / 100) * np.sqrt(n_units / (n_units - 1))
    return np.asarray(estimate + factor * (resampled - estimate))


def unit_sums(values: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each unit's sum over the first axis of `values`, and its size. The units are numbered from 0."""
    sizes = np.bincount(units)
    return np.add.reduceat(values[np.argsort(units, kind="stable")], np.cumsum(sizes) - sizes, dtype=np.float64), sizes


def resampled_means(values: np.ndarray, units: np.ndarray, resamples: int, seed: int | Sequence[int]) -> np.ndarray:
    """Return the mean over the first axis of `values` for each resample of their units, which are numbered from 0.

    The draws depend only on the number of units and the seed. So two samples with the same units are drawn in pairs.
    """
    sums, sizes = unit_sums(values, units)
    means = [((counts @ sums).T / (counts @ sizes)).T for counts in resampled_counts(len(sizes), resamples, seed)]
    return widened(np.concatenate(means), sums.sum(axis=0) / len(units), effective_count(sizes))


def standard_error(values: np.ndarray, units: np.ndarray) -> float:
    """Return the standard error of a mean whose values may depend on each other within a unit. NaN is skipped."""
    known = ~np.isnan(values)
    values, units = values[known], units[known]
    if (n_units := effective_count(np.bincount(units))) < 2:
        return np.nan
    deviations = np.bincount(units, values - values.mean())
    return float(np.sqrt(np.square(deviations).sum() * n_units / (n_units - 1)) / len(values))


def interval(resampled: np.ndarray, *, interpolate: bool = True) -> np.ndarray:
    """Return the low and high ends of the 95% interval, from a statistic with one row for each resample.

    Without `interpolate`, both ends are values that occurred, so that the interval of a rank has whole numbers.
    """
    return np.asarray(np.percentile(resampled, _PERCENTILES, axis=0, method="linear" if interpolate else "nearest"))
