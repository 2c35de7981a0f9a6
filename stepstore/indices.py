"""Reading what a user gave to pick prompts, units, heads or layers: numbers, or a mask."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from stepstore.errors import StepstoreError


def as_indices(given: Any, what: str, among: np.ndarray | range) -> np.ndarray:
    """Return numbers in the order given. A mask must have an entry for each of `among`, and picks from those."""
    values = np.atleast_1d(given if hasattr(given, "__array__") or not isinstance(given, Iterable) else list(given))
    if values.dtype == object and all(isinstance(value, bool | np.bool_) for value in values):
        values = values.astype(bool)
    if values.dtype == bool:
        if values.shape != (len(among),):
            raise StepstoreError(f"The mask has {values.size} entries for {len(among)} {what}; give one for each.")
        return np.asarray(among)[values]
    try:
        if values.ndim == 1 and not (values.astype(float) % 1).any():
            return values.astype(np.int64)
    except (TypeError, ValueError):
        pass
    raise StepstoreError(f"The {what} are not a list of whole numbers; give those, or a mask of booleans.")
