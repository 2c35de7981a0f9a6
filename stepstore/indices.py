"""Reading what a user gave to pick prompts, units, heads or layers: numbers, or a mask."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.messages import warn


def as_indices(given: Any, what: str, among: np.ndarray | range) -> np.ndarray:
    """Return numbers in the order given. A mask must have an entry for each of `among`, and picks from those."""
    if hasattr(given, "iloc") and given.ndim == 1 and given.dtype == bool and set(given.index) == set(among):
        given = given.reindex(among)  # This mask comes from a table, which may have been sorted since.
    is_iterator = isinstance(given, Iterable) and not isinstance(given, str) and not hasattr(given, "__array__")
    values = np.atleast_1d(list(given) if is_iterator else given)
    if values.dtype == object and all(isinstance(value, bool | np.bool_) for value in values):
        values = values.astype(bool)
    if values.dtype == bool:
        if values.shape != (len(among),):
            raise StepstoreError(f"The mask has {values.size} entries for {len(among)} {what}; give one for each.")
        return np.asarray(among)[values]
    try:
        if values.ndim == 1 and not (values.astype(float) % 1).any():
            if len(values) == len(among) > 2 and set(values.tolist()) == {0, 1}:
                warn(f"These 0s and 1s are taken for the numbers of {what}; for a mask, give booleans.")
            return values.astype(np.int64)
    except (TypeError, ValueError):
        pass
    raise StepstoreError(f"The {what} are not a list of whole numbers; give those, or a mask of booleans.")
