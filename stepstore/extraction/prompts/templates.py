"""Templates such as `Shorten: {text}`, which are filled in from each row of a table."""

import re
from collections import Counter
from typing import Any

from stepstore.errors import StepstoreError
from stepstore.messages.notes import warn
from stepstore.selection.cells import MAX_CELL_SIZE, as_text
from stepstore.tables.table import Table
from stepstore.tables.text_files import MAX_FILE_BYTES

_FIELD = re.compile(r"\{\{|\}\}|\{(\w[\w .-]*)\}")
# These are the other fields of Python's `str.format`, such as {n:03d}, {text!r} and {fact[subject]}.
_FORMATTED_FIELD = re.compile(
    r"\{\{|\}\}|\{(\w[\w .-]*)(?:\[\w+\][^{}]*|![rsa]|:(?!\})(?:.?[<>=^])?[-+]?\d*[,_]?(?:\.\d+)?[defgsx%]?)\}"
)


def template_fields(template: str) -> list[str]:
    return list(dict.fromkeys(filter(None, _FIELD.findall(template))))


def fill_template(template: str, values: dict[str, Any]) -> str:
    """Replace each `{name}` by its value. `{{` and `}}` give one brace, and all other braces stay as they are."""
    return _FIELD.sub(lambda match: as_text(values[match[1]]) if match[1] else match[0][0], template)


def filled_in(table: Table, template: str) -> list[str]:
    """Fill the template for each row. A field may be empty, as Alpaca's `input` often is, but not all of them."""
    _refuse_formats(table, template)
    uses = Counter(filter(None, _FIELD.findall(template)))
    columns = {name: list(map(as_text, table.text_column(name))) for name in uses}
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    total = 0
    for index, row in enumerate(rows):
        if not any(map(str.strip, row.values())):
            raise StepstoreError(
                f"{table.where(index)}, has an empty {next(iter(row))!r}; fill it in or remove the row."
            )
        size = len(template) + sum(uses[name] * len(text) for name, text in row.items())
        if size > MAX_CELL_SIZE:
            raise StepstoreError(
                f"{table.where(index)}, gives over {MAX_CELL_SIZE:,} characters; shorten the template."
            )
        if (total := total + size) > MAX_FILE_BYTES:
            raise StepstoreError(f"With the template, {table.source} gives over 1 GiB; split it into several runs.")
    for name, texts in columns.items():
        if empty := [index for index, text in enumerate(texts) if not text.strip()]:
            warn(f"{name!r} is empty in {len(empty):,} prompts, first in {table.where(empty[0])}.")
    return [fill_template(template, row) for row in rows]


def _refuse_formats(table: Table, template: str) -> None:
    """A column with a format would stay in the prompt as it is written, braces and all."""
    for match in _FORMATTED_FIELD.finditer(template):
        if (name := match[1]) and table.has(name):
            raise StepstoreError(
                f"The template has {match[0]!r:.100}, and takes no formats or brackets; write {{{name}}} or "
                f"{{{name}.FIELD}}, or double the braces to keep them."
            )
