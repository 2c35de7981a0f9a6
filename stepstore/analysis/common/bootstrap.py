"""Means over resampled prompts."""

from collections.abc import Iterator, Sequence

import numpy as np

INTERVAL = (2.5, 97.5)


def resampled_counts(n: int, resamples: int, seed: int | Sequence[int]) -> Iterator[np.ndarray]:
    """(resample, n) counts of how often each of n items is drawn, in batches of bounded size."""
    random, per_batch = np.random.default_rng(seed), max(1, 2_000_000 // n)
    for start in range(0, resamples, per_batch):
        size = min(per_batch, resamples - start)
        draws = random.integers(0, n, (size, n)) + n * np.arange(size)[:, None]
        yield np.bincount(draws.ravel(), minlength=size * n).reshape(size, n).astype(np.float64)


def resampled_means(values: np.ndarray, resamples: int, seed: int | Sequence[int]) -> np.ndarray:
    """(n, column) -> (resample, column). Samples of the same size and seed are resampled alike, and so paired."""
    return np.concatenate([counts @ values for counts in resampled_counts(len(values), resamples, seed)]) / len(values)
