"""The bootstrap: resampling prompts or folds, and reading intervals and p-values off the resamples."""

from collections.abc import Iterator, Sequence

import numpy as np

_PERCENTILES = (2.5, 97.5)


def resampled_counts(n: int, resamples: int, seed: int | Sequence[int]) -> Iterator[np.ndarray]:
    """Yield (resample, n) arrays that say how often each of n items is drawn. Each array has a bounded size."""
    random, per_batch = np.random.default_rng(seed), max(1, 2_000_000 // n)
    for start in range(0, resamples, per_batch):
        size = min(per_batch, resamples - start)
        draws = random.integers(0, n, (size, n)) + n * np.arange(size)[:, None]
        yield np.bincount(draws.ravel(), minlength=size * n).reshape(size, n).astype(np.float64)


def resampled_means(values: np.ndarray, resamples: int, seed: int | Sequence[int]) -> np.ndarray:
    """Return the mean over the first axis of `values` for each resample.

    The draws depend only on the number of items and the seed. So two samples of the same size are resampled in pairs.
    """
    return np.concatenate([counts @ values for counts in resampled_counts(len(values), resamples, seed)]) / len(values)


def interval(resampled: np.ndarray, *, interpolate: bool = True) -> np.ndarray:
    """Return the low and high ends of the 95% interval, from a statistic with one row for each resample.

    Without `interpolate`, both ends are values that occurred, so that the interval of a rank has whole numbers.
    """
    return np.asarray(np.percentile(resampled, _PERCENTILES, axis=0, method="linear" if interpolate else "nearest"))


def paired_bootstrap(differences: np.ndarray, resamples: int, seed: int) -> dict[str, float]:
    """Return the mean of per-prompt differences, its 95% interval, and the two-sided p-value of no difference."""
    known = differences[~np.isnan(differences)]
    if len(known) < 2:
        return {"diff": known.mean() if len(known) else np.nan, "diff_low": np.nan, "diff_high": np.nan, "p": np.nan}
    means = resampled_means(known, resamples, seed)
    low, high = interval(means)
    # A resample whose differences cancel counts on both sides, whichever way its sum happened to be rounded.
    rounding = 1e-12 * np.abs(known).max()
    tail = (min((means <= rounding).sum(), (means >= -rounding).sum()) + 1) / (resamples + 1)
    return {"diff": known.mean(), "diff_low": low, "diff_high": high, "p": min(1.0, 2 * tail)}
