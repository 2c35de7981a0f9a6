"""Dividing each unit's values into quantile bins."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_ROWS_PER_SPARSE_BIN = 4
_QUANTILE_ROWS = 2048
_UNITS_SORTED_AT_ONCE = 128
_ROWS_COPIED_AT_ONCE = 256


@dataclass(frozen=True)
class Bins:
    """The bins of all units of a source. The number of a value's bin is how many of its unit's edges lie below it."""

    edges: np.ndarray
    """A (unit, edge) array, padded with infinity where a unit has fewer edges than another."""
    is_tied: np.ndarray
    """For each unit, whether one of its values is common enough to fill a bin."""


def quantile_bins(batches: Sequence[np.ndarray], n_bins: int) -> Bins:
    """Find about `n_bins` bins of equal size for each unit, from some batches of (row, unit) values.

    Sorting is slower than reading, so most units use a sample of the rows. A unit with a very common value uses all
    rows, since a sparse feature has few other values to divide.
    """
    width = batches[0].shape[1]
    sampled = _sampled(batches)
    span = _span(sampled, n_bins)
    span_of_all = _span(batches, n_bins)
    quantiles = np.empty((width, n_bins - 1), np.float32)
    is_tied = np.empty(width, bool)
    around_ties = {}
    for first in range(0, width, _UNITS_SORTED_AT_ONCE):
        units = slice(first, min(first + _UNITS_SORTED_AT_ONCE, width))
        ordered = _sorted_by_unit(sampled, units)
        quantiles[units] = _quantiles(ordered, n_bins)
        is_tied[units] = (ordered[:, span:] == ordered[:, :-span]).any(axis=1)
        if is_tied[units].any() and sampled is not batches:
            ordered = _sorted_by_unit(batches, units)
        for place in np.flatnonzero(is_tied[units]):
            around_ties[first + place] = _edges_around_ties(ordered[place], n_bins, span_of_all)

    n_edges = np.full(width, n_bins - 1)
    n_edges[is_tied] = [len(own) for own in around_ties.values()]
    edges = np.full((width, n_edges.max()), np.inf, np.float32)
    if not is_tied.all():
        edges[~is_tied, : n_bins - 1] = quantiles[~is_tied]
    for unit, own in around_ties.items():
        edges[unit, : len(own)] = own
    return Bins(edges, is_tied)


def _sampled(batches: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """Return a random choice of the rows, unless there are so few that it would save little."""
    share = _QUANTILE_ROWS / sum(map(len, batches))
    if share >= 0.5:
        return batches
    random = np.random.default_rng(0)
    return [values[random.random(len(values)) < share] for values in batches]


def _span(batches: Sequence[np.ndarray], n_bins: int) -> int:
    """A sorted value that equals the one this many places later is common enough to fill a bin."""
    return max(2, sum(map(len, batches)) // n_bins) - 1


def _sorted_by_unit(batches: Sequence[np.ndarray], units: slice) -> np.ndarray:
    """Return the sorted values of some units, as a (unit, row) array."""
    ordered = np.empty((units.stop - units.start, sum(map(len, batches))), np.float32)
    filled = 0
    for values in batches:
        # Transposing is much faster in pieces that stay in the processor's cache.
        for first_row in range(0, len(values), _ROWS_COPIED_AT_ONCE):
            piece = values[first_row : first_row + _ROWS_COPIED_AT_ONCE, units]
            ordered[:, filled : filled + len(piece)] = piece.T
            filled += len(piece)
    ordered.sort()
    return ordered


def _quantiles(ordered: np.ndarray, n_bins: int) -> np.ndarray:
    return np.asarray(ordered[..., ordered.shape[-1] * np.arange(1, n_bins) // n_bins])


def _edges_around_ties(ordered: np.ndarray, n_bins: int, span: int) -> np.ndarray:
    """Give each very common value a bin of its own, such as a sparse feature's 0, and divide up the rest.

    A value is very common if it occurs more than `span` times.
    """
    common = np.empty(0, ordered.dtype)
    rest = ordered
    # Taking the commonest values out makes the bins of the rest smaller, so that more values may fill one.
    while len(found := np.unique(rest[span:][rest[span:] == rest[:-span]])):
        common = np.append(common, found)
        rest = rest[~np.isin(rest, found)]
        span = max(_ROWS_PER_SPARSE_BIN, len(rest) // max(1, n_bins - len(common)))
    n_others = max(1, min(n_bins - len(common), len(rest) // _ROWS_PER_SPARSE_BIN))
    return np.unique(np.concatenate([np.nextafter(common, -np.inf), common, _quantiles(rest, n_others)]))
