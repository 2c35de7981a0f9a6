"""Turning a table into prompts: filling the template, or finding their column, and keeping the other columns."""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepstore.columns import BUILT_IN_COLUMNS, COLUMN_PREFIX, REASONING_COLUMNS, fold
from stepstore.errors import StepstoreError, require_positive
from stepstore.extraction.prompts.conversations import as_messages, is_ids, parsed, require_messages
from stepstore.messages import warn
from stepstore.tables.reading import TableLike, read_table
from stepstore.tables.table import MAX_ROWS, Table
from stepstore.values import DECIMAL

Content = str | list[Any]
"""A prompt as it is given: a text, a list of chat messages, or a list of token ids."""
# Without a template, the prompts are in the first of these columns that the table has.
_PROMPT_COLUMNS = ("prompt", "messages", "conversations", "input_ids", "prompt_text", "instruction")
_FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")


@dataclass(frozen=True)
class Prompts:
    """The prompts of a table, before they are tokenised."""

    table: Table
    contents: list[Content]
    columns: dict[str, np.ndarray]
    """The columns that will be stored with the run."""
    template: str | None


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
    *,
    is_for_a_run: bool = True,
) -> Prompts:
    """Read a table of prompts. Without `template`, `fallback_template` is used if the table has its columns."""
    require_positive(repeats=repeats)
    fields = template_fields(template or fallback_template or "")
    if template is None:
        needs = [*filter(None, [fields]), *([name] for name in _PROMPT_COLUMNS)]
        table = read_table(source, needs, limit=limit, remedy="rename one, or name it in braces as the --template")
        template = fallback_template if all(map(table.spelling, fields)) else None
    elif not template_fields(template):
        raise StepstoreError("The template names no column; put one in braces, as in 'Shorten: {text}'.")
    else:
        table = read_table(source, [fields], limit=limit, remedy="correct the template")
    contents, consumed = _plain_contents(table) if template is None else (_filled_in(table, template), [])
    if len(contents) * repeats > MAX_ROWS:
        raise StepstoreError(f"With its repeats this run has over {MAX_ROWS:,} prompts; split it into several.")
    _refuse_broken_characters(table)
    columns = {_array_name(name): typed_column(table.column(name)) for name in table.columns if name not in consumed}
    if len(columns) < len(set(table.columns) - set(consumed)):
        raise StepstoreError(f"{table.source} has columns whose names differ only in punctuation; rename one.")
    _note_misleading_columns(
        table, [name for name in columns if fold(name) not in map(fold, fields)], list(columns) if is_for_a_run else []
    )
    return Prompts(table, contents, columns, template)


def text_column(table: Table, name: str) -> list[Any]:
    """Return the values of a column that the model is to read."""
    values = table.column(name)
    for index, value in enumerate(values):
        if isinstance(value, bytes):
            raise StepstoreError(f"{table.where(index)}, has bytes that are not UTF-8 text in {name!r}; mend them.")
    return values


def filled_column(table: Table, name: str) -> list[Any]:
    """Return a column's values, and refuse an empty cell."""
    values = text_column(table, name)
    for index, value in enumerate(values):
        if not as_text(value).strip():
            raise StepstoreError(f"{table.where(index)}, has an empty {name!r}; fill it in or remove the row.")
    return values


def _filled_in(table: Table, template: str) -> list[Content]:
    """Fill the template for each row. A field may be empty, as Alpaca's `input` often is, but not all of them."""
    fields = template_fields(template)
    rows = [
        dict(zip(fields, row, strict=True)) for row in zip(*(text_column(table, name) for name in fields), strict=True)
    ]
    empty = np.array([[not as_text(value).strip() for value in row.values()] for row in rows])
    for index in np.flatnonzero(empty.all(axis=1))[:1]:
        raise StepstoreError(f"{table.where(int(index))}, has an empty {fields[0]!r}; fill it in or remove the row.")
    for field, cells in zip(fields, empty.T, strict=True):
        if cells.any():
            warn(f"{field!r} is empty in {cells.sum():,} prompts, first in {table.where(int(cells.argmax()))}.")
    return [fill_template(template, row) for row in rows]


def _plain_contents(table: Table) -> tuple[list[Content], list[str]]:
    """Return the prompts of a table that has no template, and the columns that are used up by that."""
    if table.spelling("prompt") and table.spelling("messages"):
        raise StepstoreError(f"{table.source} has both 'prompt' and 'messages'; keep one, or give a --template.")
    is_of_a_run = all(map(table.spelling, ("prompt_text", "n_input")))  # Its `prompt` only filled a template.
    name = "prompt_text" if is_of_a_run else next(name for name in _PROMPT_COLUMNS if table.spelling(name))
    values, consumed = filled_column(table, name), [table.spelling(name) or name]
    if name == "instruction":
        for other in filter(table.spelling, ("context", "history")):
            warn(f"The column {other!r} is stored, but the model is not shown it; name it in a --template.")
    if name == "input_ids":
        return _token_ids(table), [*consumed, *filter(None, [table.spelling("attention_mask")])]
    if name == "instruction" and table.spelling("input"):
        pairs = zip(values, table.column("input"), strict=True)
        return ["\n\n".join(filter(str.strip, map(as_text, pair))) for pair in pairs], []
    contents: list[Content] = []
    for index, value in enumerate(values):
        if name == "prompt_text":  # A run's table has its conversations as JSON.
            value = as_messages(value) or value
        if name == "prompt" and value and is_ids(value):
            contents.append(value)
        elif name in ("messages", "conversations") or isinstance(value, list | dict):
            contents.append(require_messages(value, table.where(index)))
        else:
            contents.append(as_text(value))
    return contents, consumed


def _token_ids(table: Table) -> list[Content]:
    """Read the column `input_ids`, without any padding that an `attention_mask` marks."""
    masks = table.column("attention_mask") if table.spelling("attention_mask") else [None] * len(table.records)
    contents: list[Content] = []
    for index, (ids, mask) in enumerate(zip(map(parsed, table.column("input_ids")), map(parsed, masks), strict=True)):
        if not is_ids(ids) or (mask and not (isinstance(mask, list) and len(mask) == len(ids))):
            raise StepstoreError(f"{table.where(index)}, has no usable input_ids; give one list of whole numbers.")
        contents.append(list(itertools.compress(ids, mask)) if mask else ids)
    return contents


def _note_misleading_columns(table: Table, unshown: list[str], stored: list[str]) -> None:
    if taken := [name for name in stored if name in (*BUILT_IN_COLUMNS, *REASONING_COLUMNS)]:
        warn(
            f"A run has its own {', '.join(taken)}, so tables show the columns of {table.source} as "
            f"{', '.join(COLUMN_PREFIX + name for name in taken)}."
        )
    for name in (name for name in unshown if fold(name) in ("system", "system_prompt")):
        warn(f"The column {name!r} is stored, but the model is not shown it; make it the first of the messages.")
    for name in (name for name in unshown if fold(name) in ("enable_thinking", "reasoning_effort")):
        warn(f"The column {name!r} is stored, but has no effect; put it into a column chat_template_kwargs.")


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
    if any(bare) and all(DECIMAL.fullmatch(text) for text in bare if text):
        return np.array([float(text or "nan") for text in bare], np.float64)
    return np.array(texts, object)
