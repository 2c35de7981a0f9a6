"""Finding a prompt column by the name that a user typed, and filtering by its values."""

import operator
import re
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from stepstore.errors import StepstoreError

_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}


def fold(name: str) -> str:
    """What is left of a column's name when letter case and spacing do not count."""
    return "_".join(name.casefold().split())


def find_column(name: str, names: Iterable[str], owner: object) -> str:
    known = list(names)
    matches = [name] if name in known else [other for other in known if fold(other) == fold(name)]
    if len(matches) != 1:
        raise StepstoreError(f"{owner} has no column {name!r}; use one of: {', '.join(known) or '(it has none)'}.")
    return matches[0]


def as_numbers(values: np.ndarray, name: str) -> np.ndarray:
    numbers = pd.to_numeric(pd.Series(values), errors="coerce").to_numpy(float)
    if not np.isfinite(numbers).all():
        bad = values[~np.isfinite(numbers)].tolist()[0]
        raise StepstoreError(
            f"Column {name!r} holds {bad!r} where a number is needed; mend it, or leave those prompts out."
        )
    return numbers


def matches(condition: str, column: Callable[[str], np.ndarray]) -> np.ndarray:
    """Test `COLUMN OP VALUE` on every prompt. The value is only ever compared, never evaluated."""
    parts = re.fullmatch(rf"(.+?)({'|'.join(_COMPARISONS)})(.*)", condition, flags=re.DOTALL)
    if parts is None:
        raise StepstoreError(f"{condition!r} is no condition; write it as 'keep>=5' or 'language=en'.")
    name, compare, text = parts[1].strip(), _COMPARISONS[parts[2]], parts[3].strip()
    values = column(name)
    if values.dtype.kind in "iuf":
        try:
            return np.asarray(compare(values, float(text)))
        except ValueError:
            raise StepstoreError(f"Column {name!r} holds numbers, and {text!r} is none; give a number.") from None
    if parts[2][0] in "<>" and re.fullmatch(r"-?[\d.]+", text):  # as text, "12" would sort before "5"
        return np.asarray(compare(as_numbers(values, name), pd.to_numeric(text, errors="coerce")))
    if values.dtype == bool:
        return np.asarray(compare(values, text.lower() in ("true", "1", "yes")))
    return np.asarray(compare(values, text), bool)
