"""The cells of a user's table: their limits, the JSON and the fields inside them, and the type of a column."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from stepstore.errors import StepstoreError

MAX_DEPTH = 100
MAX_DIGITS = 1000
MAX_CELL_SIZE = 20_000_000
"""The most characters of a text, and the most items of a list."""
_TOO_DEEP = f"is nested over {MAX_DEPTH} levels deep; flatten it"
_TOO_MANY_DIGITS = f"has a number of over {MAX_DIGITS:,} digits; write it as a text"
TOO_LARGE = f"has a cell of over {MAX_CELL_SIZE:,} characters or items; shorten or remove it"
_TOO_HIGH = 10**MAX_DIGITS

DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+][0-9]{1,2})?")
THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
"""A number such as 1.200, whose point could mark thousands."""
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")


class Untyped(str):
    """A cell of a file that does not say whether it is a text or a number, as a CSV file does not."""

    __slots__ = ()


class CellLimitError(ValueError):
    """A cell is past one of the limits. The message goes on from a subject that the caller supplies, such as a row."""


def plain(value: Any, depth: int = 0) -> Any:
    """Turn arrays and tensors into lists, and bytes into text, at any depth. Refuse what is past the limits."""
    if depth > MAX_DEPTH:
        raise CellLimitError(_TOO_DEEP)
    if hasattr(value, "tolist"):
        if np.prod(getattr(value, "shape", ()), dtype=float) > MAX_CELL_SIZE:
            raise CellLimitError(TOO_LARGE)
        value = value.tolist()
    if isinstance(value, str | bytes | list | tuple) and len(value) > MAX_CELL_SIZE:
        raise CellLimitError(TOO_LARGE)
    if isinstance(value, int) and abs(value) >= _TOO_HIGH:
        raise CellLimitError(_TOO_MANY_DIGITS)
    if isinstance(value, Mapping):
        return {key: plain(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        # Lists of token ids are long, so small numbers are spared the call.
        return [each if type(each) is int and 0 <= each < _TOO_HIGH else plain(each, depth + 1) for each in value]
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):  # Other bytes, such as an image, are refused if the model is to read them.
            return value.decode()
    return value


def from_json(text: str) -> Any:
    """Parse JSON, and say which limit it is past where the parser itself gives up."""
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        raise
    except (ValueError, RecursionError) as error:
        raise CellLimitError(_TOO_DEEP if isinstance(error, RecursionError) else _TOO_MANY_DIGITS) from None


def parsed(value: Any, where: str | None = None) -> Any:
    """Return the list or dict that a cell holds as JSON. Any other cell stays as it is.

    So does JSON past the limits, unless `where` names a row for which that is to be an error.
    """
    try:
        return plain(from_json(value)) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    except ValueError as error:
        if where and isinstance(error, CellLimitError):
            raise StepstoreError(f"{where}, {error}.") from None
        return value


def as_text(value: Any) -> str:
    """Write any cell of a table as text, with lists and dicts as JSON."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def field_of(cell: Any, path: str) -> Any:
    """Return what a path such as `answers.0.text` leads to inside a cell, or None. A number is a place in a list."""
    for key in path.split("."):
        cell = parsed(cell)
        if isinstance(cell, list):
            cell = {str(place): each for place, each in enumerate(cell)}
        cell = cell.get(key) if isinstance(cell, dict) else None
    return cell


def typed_column(cells: Sequence[Any]) -> np.ndarray:
    """Convert a column to booleans or numbers if all its cells are such, and else to text.

    A text stays a text. `Untyped` cells become numbers only if the numbers spell them back, which 1.10 and 007 do not.
    An empty cell among numbers becomes NaN.
    """
    if all(isinstance(cell, bool) for cell in cells):
        return np.array(cells, bool)
    texts = [as_text(cell) for cell in cells]
    bare = [text.strip() for text in texts]
    filled = [cell for cell, text in zip(cells, bare, strict=True) if text]
    if not filled or not all(DECIMAL.fullmatch(text) for text in bare if text) or not _are_numbers(filled):
        return np.array(texts, object)
    if all(_INTEGER.fullmatch(text) for text in bare):
        return np.array([int(text) for text in bare], np.int64)
    return np.array([float(text or "nan") for text in bare], np.float64)


def _are_numbers(cells: Sequence[Any]) -> bool:
    """Tell whether nothing is lost if cells that all look like numbers become numbers."""
    written = [cell for cell in cells if isinstance(cell, str)]
    if not all(isinstance(cell, Untyped) for cell in written):
        return False
    if written and all(cell == f" {cell.strip()}" for cell in written):  # These are tokens, each with its space.
        return False
    spellings = {cell.strip().lower() for cell in written}
    # As texts these would be doubted later, though the file's reader has found that their points are decimal points.
    if all(map(THOUSANDS.fullmatch, spellings)):
        return True
    return all(map(_is_spelt_back, spellings)) and len(set(map(float, spellings))) == len(spellings)


def _is_spelt_back(text: str) -> bool:
    number = float(text)
    return text == repr(number) or text == np.format_float_positional(number, trim="-")
