"""The type of a label: true and false, numbers, or texts."""

import re
from typing import Any

import numpy as np
import pandas as pd

from stepstore.errors import StepstoreError
from stepstore.messages.notes import warn
from stepstore.selection.cells import THOUSANDS, Untyped, as_text
from stepstore.selection.own_columns import empty_value
from stepstore.selection.values import MISSING_MARKS

_FLAGS = {"true": True, "false": False}
_ANSWERS = _FLAGS | {"yes": True, "no": False}
_LARGEST_EXACT = 10**15  # A float, which a column with empty cells needs, would round a larger whole number.
_NUMBER = re.compile(r"[-+]?(0|[1-9][0-9]{0,14}|(?=[.,]))([.,][0-9]+)?([eE][-+]?[0-9]{1,3})?")


def typed(cells: pd.Series) -> np.ndarray:
    """Return a column as booleans, integers, floats or texts. Among the first two, an empty cell makes all floats."""
    kind = cells.dtype.kind
    # Widened as it is, the 0.7 of float32 would fail `score>=0.7`.
    if kind == "f" and getattr(cells.dtype, "itemsize", 8) < 8:
        return np.asarray(cells.to_numpy(np.float32, na_value=np.nan).astype(str).astype(float))
    if kind == "f" or (kind in "biu" and not (cells.astype(float).abs() >= _LARGEST_EXACT).any()):
        dtype = float if kind == "f" or cells.hasnans else bool if kind == "b" else np.int64
        return np.asarray(cells.to_numpy(dtype, na_value=np.nan) if dtype is float else cells.to_numpy(dtype))
    try:
        codes, distinct = pd.factorize(cells)
    except TypeError:  # Lists and dicts cannot be compared like this, and are stored as JSON anyway.
        codes, distinct = pd.factorize(cells.map(as_text, na_action="ignore"))
    listed = [*distinct.tolist(), None] if (codes < 0).any() else distinct.tolist()
    values = [_value_of(cell) for cell in listed]
    filled = [value for value in values if value is not None]
    if filled and all(isinstance(value, bool | int | float) for value in filled) and _stay_apart(listed, values):
        is_exact = len(filled) == len(values)
        return np.asarray(np.array(values, None if is_exact else float)[codes])
    texts = np.array(list(map(as_text, listed)), object)
    if any("\ud800" <= character <= "\udfff" for text in texts if not text.isascii() for character in text):
        raise StepstoreError(f"Column {cells.name!r} holds half of a character, which is no Unicode text; mend it.")
    return np.asarray(texts[codes])


def _value_of(cell: Any) -> Any:
    """Return the flag or number that a cell holds, None if it has no value, and else the cell."""
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if isinstance(cell, int) and abs(cell) >= _LARGEST_EXACT:
        return str(cell)
    if not isinstance(cell, str):
        return cell
    word = cell.strip().lower()
    if not word or word in MISSING_MARKS:
        return None
    if not isinstance(cell, Untyped):
        return cell
    if _NUMBER.fullmatch(word):
        return int(word) if word.lstrip("+-").isdecimal() else float(word.replace(",", "."))
    return _FLAGS.get(word, cell)


def _stay_apart(cells: list[Any], values: list[Any]) -> bool:
    """Tell whether a file's cells mean the numbers that they look like. 1,200 may not, nor 3.1 beside 3.10."""
    written = {cell.strip(): value for cell, value in zip(cells, values, strict=True) if isinstance(cell, Untyped)}
    with_commas = [text for text in written if "," in text]
    if with_commas and all(THOUSANDS.fullmatch(text.replace(",", ".")) for text in with_commas):
        return False
    fractions = [value for text, value in written.items() if isinstance(value, float) and value % 1]
    return len(set(fractions)) == len(fractions)


def note_near_numbers(cells: pd.Series, values: np.ndarray) -> None:
    """Warn of a column that is text only because of a few cells, such as a judge's "about 5"."""
    if values.dtype != object:
        return
    meanings = {text: _value_of(Untyped(text)) for text in pd.unique(values)}
    numbers = [text for text, value in meanings.items() if type(value) in (int, float)]
    others = [text for text, value in meanings.items() if isinstance(value, str)]
    if 0 < len(others) <= len(numbers):
        warn(
            f"Column {cells.name!r} is kept as text, since {others[0]!r:.100} is no plain number like its other cells."
        )
    elif numbers and not others and any(isinstance(cell, Untyped) for cell in cells):
        warn(f"Column {cells.name!r} is kept as text, since its numbers may be codes, or have commas for thousands.")


def with_fill(values: np.ndarray, fill: Any, name: str, *, is_needed: bool) -> np.ndarray:
    """Append the value of the rows that a table leaves out. If there are none, the column's type stays as it is."""
    if not is_needed:
        return np.append(values, np.array([empty_value(values.dtype)], values.dtype))
    if np.ndim(fill):
        raise StepstoreError(f"`fill=` is {fill!r:.200}; give one value, or a dict with one for each column.")
    if values.dtype == object and isinstance(_value_of(Untyped(fill)), bool):
        flags = pd.Series(values).str.strip().str.lower().map(_ANSWERS)
        if flags.notna().all():  # Beside yes and no, a fill of false must not become a third class.
            values = flags.to_numpy(bool)
    if values.dtype == object:
        return np.append(values, np.array(["" if pd.isna(fill) else as_text(fill)], object))
    number = None if pd.isna(fill) else _value_of(Untyped(fill) if isinstance(fill, str) else fill)
    if not isinstance(number, bool | int | float | None):
        raise StepstoreError(
            f"Column {name!r} holds numbers, and `fill=` is {fill!r:.200}; give a number, or one value for each column."
        )
    return np.append(values, np.nan if number is None else number)
