"""Keeping text in a CSV file from running as a formula in a spreadsheet."""

import os
import re
from typing import Any

import pandas as pd

from stepstore.errors import StepstoreError

# Text that looks guarded already gets a guard too, so that taking one off always gives the text back.
_NEEDS_GUARD = re.compile(r"'* *[=+\-@\t\r]")


def _guarded(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _NEEDS_GUARD.match(value) else value


def without_guard(value: Any) -> Any:
    is_guarded = isinstance(value, str) and value.startswith("'") and _NEEDS_GUARD.match(value)
    return value[1:] if is_guarded else value


def as_spreadsheet_text(table: pd.DataFrame) -> pd.DataFrame:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    texts = {name: column.map(_guarded) for name, column in table.items() if column.dtype.kind not in "biuf"}
    return pd.DataFrame({_guarded(name): texts.get(name, column) for name, column in table.items()})


def refuse_formulas(prompts: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Refuse to save prompts as CSV if a text would need a guard. Reading them again would show it to the model."""
    if not os.fspath(path).lower().endswith(".csv"):
        return
    for name, column in prompts.items():
        for row, cell in enumerate(column):
            if isinstance(cell, str) and _NEEDS_GUARD.match(cell):
                raise StepstoreError(
                    f"Prompt {row} has {cell[:40]!r} in {name!r}, which a spreadsheet would run as a formula; write "
                    "JSONL instead, with a name that ends in .jsonl."
                )
