"""Reading the completions that a replay records, and which of them were cut off."""

import re
from dataclasses import dataclass

from stepstore.errors import StepstoreError
from stepstore.extraction.prompts.conversations import is_ids, only_answer
from stepstore.selection.cells import as_text, parsed
from stepstore.selection.columns import COLUMN_PREFIX, fold
from stepstore.tables.table import Table

_WRITTEN_IN_A_RUN = ("completion", "answer_text")
_WRITTEN_BY_A_SERVER = ("completion", "response", "output", "output_ids", "generation", "text")


@dataclass(frozen=True)
class Completion:
    """What one row gives to a replay."""

    content: str | list[int]
    cut_off_by: str | None = None
    """The finish reason of a text that did not end by itself. Such a text gets no end token."""
    is_raw: bool = False
    """Whether it is exactly what a model wrote after its prompt, so that no chat template may trim or pad it."""


def cut_off_by(finish_reason: str) -> str | None:
    """Return the finish reason that a run's text has in a replay, or None if the text ended by itself."""
    if finish_reason in ("eos", ""):
        return None
    return "stop" if finish_reason == "stop" else "length"


def read_completions(table: Table, column: str) -> list[Completion]:
    """Return each row's completion. A column `finish_reason` beside a model's own texts says how they ended."""
    prefix = COLUMN_PREFIX if fold(column).startswith(COLUMN_PREFIX) else ""
    name, reason_column = fold(column).removeprefix(prefix), f"{prefix}finish_reason"
    cells = table.column(reason_column) if table.has(reason_column) else [None] * len(table.records)
    reasons = [as_text(cell).strip().lower() for cell in cells]
    is_of_a_run = any(reasons) and (table.has("prompt_text") or "eos" in reasons)
    if is_of_a_run and name in _WRITTEN_IN_A_RUN:
        # The column `completion` has the text as it was written, while `answer_text` is cut out of that.
        pairs = zip(map(as_text, table.text_column(column)), reasons, strict=True)
        return [Completion(text, cut_off_by(reason), is_raw=name == "completion") for text, reason in pairs]
    # A server also says `stop` of a text that ended by itself.
    at_limit = ("length", "max_tokens") if not is_of_a_run and name in _WRITTEN_BY_A_SERVER else ()
    contents = zip(_contents(table, column), reasons, strict=True)
    return [Completion(content, "length" if reason in at_limit else None) for content, reason in contents]


def _contents(table: Table, column: str) -> list[str | list[int]]:
    """Return each row's text or ids. If every text reads as a JSON list of numbers, the column's name must decide."""
    values = list(map(only_answer, table.text_column(column)))
    words = set(re.findall("[a-z]+", column.lower()))
    if any(isinstance(value, str) for value in values) and all(is_ids(parsed(value)) for value in values):
        if words & {"id", "ids", "token", "tokens"}:
            return list(map(parsed, values))
        if "text" not in words:
            raise StepstoreError(
                f"The cells of {column!r} in {table.source} could be texts or lists of token ids; rename the column "
                f"to {column}_text or to {column}_ids."
            )
    for index, value in enumerate(values):
        if not is_ids(value) and (value is None or isinstance(value, list | dict)):
            raise StepstoreError(
                f"{table.where(index)}, has no text or list of token ids in {column!r}; give one completion."
            )
    return [value if is_ids(value) else as_text(value) for value in values]
