"""Keeping text in a CSV file from running as a formula in a spreadsheet, and reading such a file back."""

import csv
import io
import re
from typing import Any

import pandas as pd

# Text that looks guarded already gets a guard too, so that taking one off always gives the text back.
_NEEDS_GUARD = re.compile(r"'* *[=+\-@\t\r]")


def _guarded(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _NEEDS_GUARD.match(value) else value


def is_guarded(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("'") and bool(_NEEDS_GUARD.match(value))


def without_guard(value: Any) -> Any:
    return value[1:] if is_guarded(value) else value


def as_spreadsheet_text(table: pd.DataFrame) -> pd.DataFrame:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    texts = {name: column.map(_guarded) for name, column in table.items() if column.dtype.kind not in "biuf"}
    return pd.DataFrame({_guarded(name): texts.get(name, column) for name, column in table.items()})


def has_guards(table: pd.DataFrame) -> bool:
    return any(column.map(is_guarded).any() for _, column in table.items() if column.dtype.kind not in "biuf")


def is_ours_with_guards(text: str) -> bool:
    """Tell whether a CSV file quotes every name of its header, and no other cell that does not need it.

    We write a file with guards that way. In other files a leading apostrophe may be part of the text.
    """
    header, _, body = text.partition("\n")
    if not re.fullmatch(r'"[^"]*"(,"[^"]*")*', header):
        return False
    again = io.StringIO()
    csv.writer(again, lineterminator="\n").writerows(csv.reader(io.StringIO(body)))
    return again.getvalue() == body
