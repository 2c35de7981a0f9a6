"""Turning a table into prompts: filling the template, checking chat messages, and keeping the other columns."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepstore.errors import StepstoreError, require_positive
from stepstore.tables import MAX_ROWS, Table, TableLike, read_table

Messages = list[dict[str, Any]]
_FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+][0-9]{1,2})?")


@dataclass(frozen=True)
class Prompts:
    """The prompts of a table, before they are tokenised."""

    table: Table
    contents: list[str | Messages]
    """For each row, a plain text or a list of chat messages."""
    columns: dict[str, np.ndarray]
    """The columns that will be stored with the run."""
    template: str | None

    @property
    def texts(self) -> np.ndarray:
        return np.array([as_text(content) for content in self.contents], object)


def template_fields(template: str) -> list[str]:
    return list(dict.fromkeys(filter(None, _FIELD.findall(template))))


def fill_template(template: str, values: dict[str, Any]) -> str:
    """Replace each `{name}` by its value. `{{` and `}}` give one brace, and all other braces stay as they are."""
    return _FIELD.sub(lambda match: as_text(values[match[1]]) if match[1] else match[0][0], template)


def as_text(value: Any) -> str:
    """Write any cell of a table as text, with lists and dicts as JSON."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value)


def read_prompts(
    source: TableLike,
    template: str | None = None,
    limit: int | None = None,
    repeats: int = 1,
    fallback_template: str | None = None,
) -> Prompts:
    """Read a table of prompts. Without `template`, `fallback_template` is used if the table has its columns."""
    require_positive(repeats=repeats)
    fields = template_fields(template or fallback_template or "")
    if template is None:
        needs = [*filter(None, [fields]), ["prompt"], ["messages"]]
        table = read_table(source, needs, limit=limit, remedy="rename one, or name it in --template '{column}'")
        template = fallback_template if all(map(table.spelling, fields)) else None
    elif not template_fields(template):
        raise StepstoreError("The template names no column; put one in braces, as in 'Shorten: {text}'.")
    else:
        table = read_table(source, [fields], limit=limit, remedy="correct the template")
    if template is None:
        contents = _plain_contents(table)
    else:
        rows = zip(*(filled_column(table, field) for field in fields), strict=True)
        contents = [fill_template(template, dict(zip(fields, row, strict=True))) for row in rows]
    if len(contents) * repeats > MAX_ROWS:
        raise StepstoreError(f"With its repeats this run has over {MAX_ROWS:,} prompts; split it into several.")
    _refuse_broken_characters(table)
    consumed = () if template else (table.spelling("prompt"), table.spelling("messages"))
    columns = {_array_name(name): typed_column(table.column(name)) for name in table.columns if name not in consumed}
    if len(columns) < len(set(table.columns) - set(consumed)):
        raise StepstoreError(f"{table.source} has columns whose names differ only in punctuation; rename one.")
    return Prompts(table, contents, columns, template)


def filled_column(table: Table, name: str) -> list[Any]:
    """Return a column's values, and refuse an empty cell."""
    values = table.column(name)
    for index, value in enumerate(values):
        if not as_text(value).strip():
            raise StepstoreError(f"{table.where(index)}, has an empty {name!r}; fill it in or remove the row.")
    return values


def _plain_contents(table: Table) -> list[str | Messages]:
    if not table.spelling("messages"):
        values = filled_column(table, "prompt")
        return [
            _messages(table, i, v) if isinstance(v, list | tuple | dict | np.ndarray) else as_text(v)
            for i, v in enumerate(values)
        ]
    if table.spelling("prompt"):
        raise StepstoreError(f"{table.source} has both 'prompt' and 'messages'; keep one, or give a --template.")
    return [_messages(table, index, value) for index, value in enumerate(filled_column(table, "messages"))]


def _messages(table: Table, index: int, value: Any) -> Messages:
    try:
        messages = json.loads(value) if isinstance(value, str) else list(value)
        is_valid = all(isinstance(turn["role"], str) and isinstance(turn["content"], str) for turn in messages)
        if is_valid and any(turn["content"].strip() for turn in messages):
            return list(messages)
    except (ValueError, TypeError, KeyError):
        pass
    raise StepstoreError(
        f'{table.where(index)}, has no usable messages; write them as [{{"role": "user", "content": "..."}}].'
    )


def _refuse_broken_characters(table: Table) -> None:
    for index, record in enumerate(table.records):
        if re.search("[\ud800-\udfff]", as_text(record)):
            raise StepstoreError(f"{table.where(index)}, has half of a surrogate pair; mend or remove that character.")


def _array_name(column: str) -> str:
    """Replace the characters of a column's name that are unsafe in a file name."""
    return re.sub(r"[^\w .()+-]", "_", column).rstrip(".")[:200]


def typed_column(values: Sequence[Any]) -> np.ndarray:
    """Convert a column to booleans or numbers if all its values are such, and else to text.

    `007` and `NA` are text. An empty cell among numbers becomes NaN.
    """
    if all(isinstance(value, bool) for value in values):
        return np.array(values, bool)
    texts = [as_text(value) for value in values]
    bare = [text.strip() for text in texts]
    if all(_INTEGER.fullmatch(text) for text in bare):
        return np.array([int(text) for text in bare], np.int64)
    if any(bare) and all(_DECIMAL.fullmatch(text) for text in bare if text):
        return np.array([float(text or "nan") for text in bare], np.float64)
    return np.array(texts, object)
