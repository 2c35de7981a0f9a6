"""The values of a column: reading them as numbers or labels, and testing them against a condition."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from stepstore.errors import StepstoreError
from stepstore.messages import warn

DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+][0-9]{1,2})?")
_LIKE_A_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,' ]*([eE][-+]?\d+)?%?")
_TRUTH = dict.fromkeys(("true", "1", "yes"), True) | dict.fromkeys(("false", "0", "no"), False)
_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}


def as_list(names: str | Sequence[str]) -> list[str]:
    """Accept one name or condition where a list of them is expected."""
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def as_numbers(values: np.ndarray, name: str) -> np.ndarray:
    """Convert a column to floats, and refuse any value that is not a finite number."""
    numbers = pd.to_numeric(pd.Series(values), errors="coerce").to_numpy(float)
    if not np.isfinite(numbers).all():
        bad = values[~np.isfinite(numbers)].tolist()[0]
        raise StepstoreError(
            f"Column {name!r} holds {bad!r} where a number is needed; mend it, or leave those prompts out."
        )
    return numbers


def is_empty(values: np.ndarray) -> np.ndarray:
    """Tell which cells have no value. Those are NaN among numbers, and blank among texts."""
    if values.dtype.kind in "biuf":
        return np.isnan(values)
    return pd.Series(values, dtype=str).str.strip(" ").eq("").to_numpy(bool)


def value_key(value: Any) -> str:
    """Return a text that is the same for equal values, such as 1, "1.0" and "TRUE". Spaces count, as in tokens."""
    text = {"true": "1", "false": "0"}.get(str(value).lower(), str(value))
    return str(float(text)).removesuffix(".0") if DECIMAL.fullmatch(text) else text


def as_labels(values: np.ndarray) -> np.ndarray:
    """Write values as names of classes. Equal values get the spelling that comes first, and 1.0 is written as 1."""
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    spellings: dict[str, str] = {}
    spell = value_key if values.dtype.kind == "f" else str
    return np.array([spellings.setdefault(value_key(value), spell(value)) for value in distinct], object)[codes]


def as_cells(values: np.ndarray) -> np.ndarray:
    """Write values as `as_labels` does, but as an empty text where there is none."""
    return np.where(is_empty(values), "", as_labels(values))


def matches(condition: str, column: Callable[[str], np.ndarray]) -> np.ndarray:
    """Test a condition such as `keep>=5` on every value of its column. The user's text is never evaluated as code."""
    if not isinstance(condition, str):
        raise StepstoreError("A condition is a text such as 'keep>=5'; for a mask or numbers, use select.")
    parts = re.fullmatch(rf"(.+?)({'|'.join(_COMPARISONS)})(.*)", condition, flags=re.DOTALL)
    if parts is None:
        raise StepstoreError(f"{condition!r} is no condition; write it as 'keep>=5' or 'language=en'.")
    name, sign, text = parts[1].strip(), parts[2], parts[3].strip()
    values, compare = column(name), _COMPARISONS[sign]
    if re.search(r"\s(and|or|&+|\|+)\s+\w+\s*[<>=!]", text) and text not in set(values):
        raise StepstoreError(f"{condition!r} is several conditions; give each by itself, and all must hold.")
    if values.dtype == bool:
        if text.lower() not in _TRUTH:
            raise StepstoreError(f"Column {name!r} holds true and false, and {text!r} is neither; give one of them.")
        return np.asarray(compare(values, _TRUTH[text.lower()]))
    if values.dtype.kind in "iuf":
        return np.asarray(compare(values, _number(text, name)))
    if sign[0] in "<>":
        # Compared as text, "12" would come before "5".
        filled = ~is_empty(values)
        if _LIKE_A_NUMBER.fullmatch(text) or all(_LIKE_A_NUMBER.fullmatch(v.strip()) for v in set(values[filled])):
            return np.asarray(compare(as_numbers(values, name), _number(text, name)))
        return np.asarray(compare(values, text), bool) & filled
    # In `name = Dan` the spaces are layout. In `name= Dan` the space may be that of a token.
    equal = _equal_texts(values, text if parts[1].endswith(" ") else parts[3])
    if sign == "!=" and not equal.any():
        warn(f"Column {name!r} never holds {text!r}, so {condition!r} leaves nothing out.")
    return ~equal if sign == "!=" else equal


def _number(text: str, name: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise StepstoreError(
            f"{name!r} is compared as a number, and {text!r} is none; write one such as 5.5."
        ) from None


def _equal_texts(values: np.ndarray, typed: str) -> np.ndarray:
    """Find the cells that equal a text as it was typed. If none does, ignore the spaces and quotes around it."""
    codes, distinct = pd.factorize(values)
    exact, loose = ([value_key(trim(value)) for value in distinct] for trim in (str, str.strip))
    bare = typed.strip()
    for keys, text in ((exact, typed), (exact, bare), (exact, bare.strip("'\"")), (loose, bare.strip("'\" "))):
        if value_key(text) in keys:
            return np.array([key == value_key(text) for key in keys])[codes]
    return np.zeros(len(values), bool)
