"""The figures, tables and notes of a report, in the form that its template takes."""

import base64
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from stepstore.text.formatting import format_cell

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS = 1000
_MOST_CHARACTERS = 4000


def shortened(text: str, most: int = _MOST_CHARACTERS) -> str:
    return text if len(text) <= most else f"{text[:most]} [… {len(text) - most:,} more characters]"


def plain_numbers(values: np.ndarray, digits: int | None = None) -> list[float | None]:
    """Round numbers for JSON, by default to five significant digits. JSON has null in place of NaN."""
    listed = np.asarray(values, float).tolist()
    rounded = (float(f"{each:.5g}") if digits is None else round(each, digits) for each in listed)
    return [each if np.isfinite(each) else None for each in rounded]


@dataclass(frozen=True)
class Item:
    """One entry of a section: a caption with an image or a table, or a caption alone as a note."""

    caption: str
    image: str = ""
    """A PNG file, encoded in base64."""
    header: list[str] = field(default_factory=list)
    is_numeric: list[bool] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    explanation: str = ""
    """What the columns of a table mean."""

    @classmethod
    def of_png(cls, caption: str, png: bytes) -> "Item":
        return cls(caption, base64.b64encode(png).decode())

    @classmethod
    def of_figure(cls, caption: str, figure: "Figure") -> "Item":
        from stepstore.report.notebook import as_png

        return cls.of_png(caption, as_png(figure))

    @classmethod
    def of_table(cls, caption: str, table: pd.DataFrame, explanation: str = "") -> "Item":
        if len(table) > _MOST_ROWS:
            caption += f" These are the first {_MOST_ROWS:,} of {len(table):,} rows."
        rows = [[shortened(format_cell(value)) for value in row] for row in table.head(_MOST_ROWS).to_numpy(object)]
        is_numeric = [dtype.kind in "iuf" for dtype in table.dtypes]
        return cls(
            caption, header=list(map(str, table.columns)), is_numeric=is_numeric, rows=rows, explanation=explanation
        )


@dataclass(frozen=True)
class Section:
    """A heading of the report, with the items below it."""

    title: str
    items: list[Item]
