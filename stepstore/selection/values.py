"""The values of a column: reading them as numbers or labels, and testing them against a condition."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from stepstore.errors import StepstoreError
from stepstore.messages.notes import warn
from stepstore.selection.cells import DECIMAL, THOUSANDS

_LIKE_A_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,' ]*([eE][-+]?\d+)?%?")
_FLAGS = {"true": "1", "1": "1", "false": "0", "0": "0"}
TRUTH = _FLAGS | {"yes": "1", "no": "0"}
MISSING_MARKS = {"na", "n/a", "#n/a", "<na>", "nan", "null", "none"}
_DATE_WITH_YEAR_LAST = re.compile(r"\d\d?[/-]\d\d?[/-](\d{4}|(?<=/)\d\d)\b")
COMPARISONS = {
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
    """Convert a column to floats, and refuse any value that is not a finite number, or that could be two numbers."""
    numbers = pd.to_numeric(pd.Series(values), errors="coerce").to_numpy(float)
    if not np.isfinite(numbers).all():
        bad = values[~np.isfinite(numbers)].tolist()[0]
        raise StepstoreError(
            f"Column {name!r} holds {bad!r:.200} where a number is needed; mend it, or leave those prompts out."
        )
    if values.dtype == object:
        pointed = [text.strip() for text in pd.unique(values) if isinstance(text, str) and "." in text]
        if pointed and all(map(THOUSANDS.fullmatch, pointed)):
            first = pointed[0]
            raise StepstoreError(
                f"Column {name!r} holds {first!r}, whose point could mark thousands; write it as "
                f"{first.replace('.', '')} or as {first}0."
            )
    return numbers


def as_quantities(values: np.ndarray, name: str) -> np.ndarray:
    """Convert a column of numbers, or of true and false, to floats. A cell without a value gives NaN."""
    numbers, is_known = np.full(len(values), np.nan), ~(is_empty(values) | _is_marked_as_missing(values))
    truths = [TRUTH.get(str(value).strip().lower()) for value in values[is_known]]
    numbers[is_known] = truths if all(truths) else as_numbers(values[is_known], name)
    return numbers


def holds_numbers(values: np.ndarray) -> bool:
    """Tell whether a column holds quantities. Texts such as 0.50 do, unless two are one number, as 1.1 and 1.10 are."""
    if values.dtype.kind in "biuf":
        return True
    texts = {str(value).strip() for value in pd.unique(values)} - {""}
    return bool(texts) and all(map(DECIMAL.fullmatch, texts)) and len(set(map(float, texts))) == len(texts)


def holds_quantities(values: np.ndarray) -> bool:
    """Tell whether all cells with a value are true or false, or are numbers that are written alike."""
    if values.dtype.kind in "biuf":
        return True
    texts = {str(value).strip().lower() for value in pd.unique(values)} - MISSING_MARKS - {""}
    are_numbers = all(map(DECIMAL.fullmatch, texts)) and _are_formatted_alike(list(texts))
    return bool(texts) and (are_numbers or texts <= TRUTH.keys())


def is_empty(values: np.ndarray) -> np.ndarray:
    """Tell which cells have no value. Those are NaN among numbers, and blank among texts."""
    if values.dtype.kind in "biuf":
        return np.isnan(values)
    codes, distinct = pd.factorize(values, use_na_sentinel=False)  # A column of steps repeats a few texts many times.
    return np.asarray(pd.Series(distinct, dtype=str).str.strip(" ").eq("").to_numpy(bool)[codes])


def are_same(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare two arrays of one column's values. Two empty cells are the same."""
    return np.asarray((first == second) | (is_empty(first) & is_empty(second)))


def value_keys(values: Iterable[Any]) -> list[str]:
    """Return texts that are the same for equal values.

    Texts are equal only as they are written, spaces included. The exception is a column with nothing but true and
    false, or 1 and 0, in which the spelling does not matter.
    """
    texts = list(map(_spelt, values))
    is_flag = all(text.lower() in _FLAGS for text in texts if text.strip())
    return [_FLAGS.get(text.lower(), text) for text in texts] if is_flag else texts


def _spelt(value: Any) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float | np.floating) else str(value)


def as_labels(values: np.ndarray) -> np.ndarray:
    """Write values as names of classes. Equal values get the spelling that comes first, and the number 1.0 is 1."""
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    spellings: dict[str, str] = {}
    keyed = zip(value_keys(distinct), distinct, strict=True)
    return np.array([spellings.setdefault(key, _spelt(value)) for key, value in keyed], object)[codes]


def as_cells(values: np.ndarray) -> np.ndarray:
    """Write values as `as_labels` does, but as an empty text where there is none."""
    return np.where(is_empty(values), "", as_labels(values))


def as_categories(values: np.ndarray) -> np.ndarray:
    """Return keys to group by. Numbers stay as they are, texts become labels, and an empty text is None."""
    if values.dtype.kind in "biuf":
        return values
    labels = as_labels(values)
    labels[is_empty(values)] = None
    return labels


def column_in(condition: str) -> str:
    """Return the name of the column that a condition is about."""
    return re.split("!=|[<>=]", str(condition))[0].strip()


def matches(condition: str, column: Callable[[str], np.ndarray]) -> np.ndarray:
    """Test a condition such as `keep>=5` on every value of its column. The user's text is never evaluated as code.

    An empty cell meets no comparison with a value. `keep=` selects the empty cells, and `keep!=` the others.
    """
    if not isinstance(condition, str):
        raise StepstoreError("A condition is a text such as 'keep>=5'; for a mask or numbers, use select.")
    parts = re.fullmatch(rf"(.+?)({'|'.join(COMPARISONS)})(.*)", condition, flags=re.DOTALL)
    if parts is None:
        raise StepstoreError(f"{condition!r} is no condition; write it as 'keep>=5' or 'language=en'.")
    name, sign, text = parts[1].strip(), parts[2], parts[3].strip()
    values = column(name)
    if re.search(r"\s(and|or|&+|\|+)\s+\w+\s*[<>=!]", text) and text not in set(values):
        raise StepstoreError(f"{condition!r} is several conditions; give each by itself, and all must hold.")
    # In `name = Dan` the spaces are layout. In `name= Dan` the space may be that of a token.
    typed = text if parts[1].endswith(" ") else parts[3]
    filled = ~is_empty(values)
    if text.lower() not in MISSING_MARKS:
        filled &= ~_is_marked_as_missing(values)
    if typed.strip(" ") in ("", "''", '""'):
        if sign[0] in "<>":
            raise StepstoreError(f"{condition!r} has no value to compare with; add one.")
        return filled if sign == "!=" else ~filled
    met = np.zeros(len(values), bool)
    if filled.any():
        met[filled] = _compared(values[filled], name, sign, typed)
    return met


def _is_marked_as_missing(values: np.ndarray) -> np.ndarray:
    """Find cells such as NA and null among flags or numbers. Among other texts, NA may be a name."""
    if values.dtype.kind in "biuf":
        return np.zeros(len(values), bool)
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    words = [str(value).strip().lower() for value in distinct]
    others = set(words) - MISSING_MARKS - {""}
    are_marks = bool(others) and all(word in TRUTH or DECIMAL.fullmatch(word) for word in others)
    return np.array([are_marks and word in MISSING_MARKS for word in words], bool)[codes]


def _compared(values: np.ndarray, name: str, sign: str, typed: str) -> Any:
    """Compare cells, none of which is empty, with a value as it was typed."""
    text, compare = typed.strip(), COMPARISONS[sign]
    if values.dtype == bool:
        return compare(values, _truth(text, name) == "1")
    if values.dtype.kind in "iuf":
        is_flag = text.lower() in TRUTH and np.isin(values, (0, 1)).all()
        return compare(values, _number(_truth(text, name) if is_flag else text, name))
    if sign[0] in "<>":
        # Compared as text, "12" would come before "5".
        if _LIKE_A_NUMBER.fullmatch(text) or all(_LIKE_A_NUMBER.fullmatch(value.strip()) for value in set(values)):
            return compare(as_numbers(values, name), _number(text, name))
        _require_alphabetical_order(pd.unique(values), text, name)
        return compare(values, text)
    codes, distinct = pd.factorize(values)
    cells = list(map(str, distinct))
    equal = _equal_texts(cells, typed)
    if not equal.any():
        _check_absent_value(cells, sign, text, name)
    return compare(equal[codes], True)


def _require_alphabetical_order(cells: np.ndarray, text: str, name: str) -> None:
    """Refuse to compare texts that the alphabet would put in the wrong order, as it does v10 and v9."""

    def padded(spelling: str) -> str:
        return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), spelling)

    for cell in cells:
        if _DATE_WITH_YEAR_LAST.match(cell) or (cell < text) != (padded(cell) < padded(text)):
            raise StepstoreError(
                f"Column {name!r} holds {cell!r:.200}, which cannot be compared alphabetically with {text!r}; use a "
                "column of numbers, or of dates such as 2024-07-26."
            )


def _truth(text: str, name: str) -> str:
    if (truth := TRUTH.get(text.strip("'\"").lower())) is None:
        raise StepstoreError(f"Column {name!r} holds true and false, and {text!r} is neither; give one of them.")
    return truth


def _number(text: str, name: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise StepstoreError(
            f"{name!r} is compared as a number, and {text!r} is none; write one such as 5.5, or nothing for an empty "
            "cell."
        )
    return number


def _equal_texts(cells: list[str], typed: str) -> np.ndarray:
    """Find the cells that equal a text as it was typed. If none does, ignore the spaces and quotes around it."""
    bare, stripped = typed.strip().strip("'\""), [cell.strip() for cell in cells]
    words = {cell.lower() for cell in stripped}
    is_asked_as_flag = bare.lower() in ("true", "false") and words <= TRUTH.keys()
    if is_asked_as_flag or (words <= {"true", "false"} and bare.lower() in TRUTH):
        return np.array([TRUTH[cell.lower()] == TRUTH[bare.lower()] for cell in stripped])
    if bare.lower() in ("true", "false"):  # The column also has other values, such as "unknown".
        return np.array([cell.lower() == bare.lower() for cell in stripped])
    for texts, text in ((cells, typed), (cells, typed.strip()), (cells, bare), (stripped, bare.strip())):
        *keys, wanted = value_keys([*texts, text])
        if wanted in keys:
            return np.array([key == wanted for key in keys])
    if all(map(DECIMAL.fullmatch, [bare, *stripped])) and _are_formatted_alike(stripped):
        return np.array([float(cell) == float(bare) for cell in stripped])
    return np.zeros(len(cells), bool)


def _are_formatted_alike(numbers: list[str]) -> bool:
    """Tell quantities, such as 0.50 and 0.75 or 5E-01, from labels such as the versions 3.9 and 3.10."""
    return len({len(text.partition(".")[2]) for text in numbers}) == 1 or "e" in "".join(numbers).lower()


def _check_absent_value(cells: list[str], sign: str, text: str, name: str) -> None:
    """Refuse a value that a column spells otherwise. With `!=`, the rows that the user means to drop would stay."""
    if {cell.lower() for cell in cells} <= {"true", "false"}:
        _truth(text, name)

    def loosely(spelling: str) -> float | str:
        bare = spelling.strip("'\" ")
        return float(bare) if DECIMAL.fullmatch(bare) else bare.casefold()

    if (sign == "!=" or DECIMAL.fullmatch(text)) and (alike := [c for c in cells if loosely(c) == loosely(text)]):
        raise StepstoreError(f"Column {name!r} never holds {text!r}, but it holds {alike[0]!r}; write it that way.")
    if sign == "!=":
        listed = set(map(loosely, re.split(r"[,;|=]|\s(?:or|and)\s", text.strip("[](){}"))))
        if held := [cell for cell in cells if loosely(cell) in listed]:
            raise StepstoreError(
                f"Column {name!r} never holds {text!r}, but it holds {held[0]!r}; write one condition for each value, "
                f"as in {name}!={held[0]}."
            )
        warn(f"Column {name!r} never holds {text!r}, so that condition leaves nothing out but empty cells.")
