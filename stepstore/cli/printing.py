"""Printing text and tables to the terminal."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import click

from stepstore.text.formatting import format_cell

if TYPE_CHECKING:
    import pandas as pd


def printable(text: str, *, one_line: bool = False) -> str:
    """Replace control characters by their escapes, so that no prompt or completion can command the terminal."""
    controls = r"[\x00-\x1f\x7f-\x9f]" if one_line else r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
    return re.sub(controls, lambda match: repr(match[0])[1:-1], text)


def say(text: str = "") -> None:
    click.echo(printable(text))


def say_table(table: pd.DataFrame, *, most: int | None = None) -> None:
    shown = table.iloc[:most].astype(object).map(lambda value: printable(format_cell(value), one_line=True))
    say(shown.to_string(index=False) if len(shown) else "(nothing)")
    if len(shown) < len(table):
        say(f"... and {len(table) - len(shown):,} more rows; --out writes them all.")
