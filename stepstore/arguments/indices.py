"""Reading what a user gave to pick prompts, units, heads or layers: numbers, or a mask."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from stepstore.errors import StepstoreError

_MOST_REPEATS = 1_000_000
"""A list may name things more than once, so it can be this much longer than what it picks from."""


def as_indices(given: Any, what: str, among: np.ndarray | range) -> np.ndarray:
    """Return numbers in the order given. A mask must have an entry for each of `among`, and picks from those."""
    if hasattr(given, "iloc") and given.ndim == 1 and given.dtype == bool and set(given.index) == set(among):
        given = given.reindex(among)  # This mask comes from a table, which may have been sorted since.
    is_iterator = isinstance(given, Iterable) and not isinstance(given, str) and not hasattr(given, "__array__")
    most = len(among) + _MOST_REPEATS
    values = np.atleast_1d(list(itertools.islice(given, most + 1)) if is_iterator else given)
    if values.size > most:
        raise StepstoreError(f"Over {most:,} {what} are listed, and there are {len(among):,}; list fewer.")
    if values.dtype == object and all(isinstance(value, bool | np.bool_) for value in values):
        values = values.astype(bool)
    if values.dtype == bool:
        if values.shape != (len(among),):
            raise StepstoreError(f"The mask has {values.size} entries for {len(among)} {what}; give one for each.")
        return np.asarray(among)[values]
    if not _are_whole_numbers(values):
        raise StepstoreError(f"The {what} are not a list of whole numbers; give those, or a mask of booleans.")
    numbers = values.astype(np.int64)
    if len(numbers) == len(among) > 2 and numbers.any() and np.isin(numbers, (0, 1)).all():
        raise StepstoreError(
            f"One 0 or 1 for each of the {what} could be a mask or their numbers; give booleans for a mask, or else "
            "list each number once."
        )
    return numbers


def _are_whole_numbers(values: np.ndarray) -> bool:
    try:
        floats = values.astype(float)
    except (TypeError, ValueError, OverflowError):
        return False
    return values.ndim == 1 and bool((np.abs(floats) < 2**63).all()) and not (floats % 1).any()
