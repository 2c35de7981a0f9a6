"""The inputs of baseline probes, which see no activations: columns, such as the position."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from stepstore.analysis.probes.scoring import class_numbers
from stepstore.errors import StepstoreError
from stepstore.selection.columns import PromptTable
from stepstore.selection.rows import Rows
from stepstore.selection.values import as_labels, as_numbers, holds_numbers
from stepstore.store.reading.sources import StoredRead

_MOST_LABELS = 1000


@dataclass(frozen=True)
class Columns:
    """A `RowSource` of some rows' targets. A number is one unit, and a text has a unit for each of its values."""

    names: Sequence[str]
    labels: Sequence[Sequence[str] | None]
    """The values of each column that holds texts."""
    shifts: Sequence[float]
    """What is subtracted from each column."""
    keys: np.ndarray
    values: np.ndarray
    """A (column, row) array in the order of the sorted `keys`. A text is its place among the labels."""

    @classmethod
    def of(cls, run: PromptTable, rows: Rows, names: Sequence[str], like: "Columns | None" = None) -> "Columns":
        """Read the columns. With `like`, they get the same units as those of another run."""
        rows = rows[np.argsort(rows.keys())]
        cells = [run.values_at(name, rows) for name in names]
        labels = like.labels if like else [_labels(*each) for each in zip(cells, names, strict=True)]
        values = [
            as_numbers(column, name) if known is None else class_numbers(as_labels(column), known)
            for column, name, known in zip(cells, names, labels, strict=True)
        ]
        # Numbers such as timestamps would lose their differences in float32.
        shifts = (
            like.shifts if like else [0 if known else each.mean() for each, known in zip(values, labels, strict=True)]
        )
        return cls(names, labels, shifts, rows.keys(), (np.array(values) - np.c_[shifts]).astype(np.float32))

    @property
    def width(self) -> int:
        return sum(1 if known is None else len(known) for known in self.labels)

    def stored_reads(self, rows: Rows) -> Iterable[StoredRead]:
        return ()

    def read(self, rows: Rows, units: np.ndarray | None = None) -> np.ndarray:
        columns = zip(self.values[:, np.searchsorted(self.keys, rows.keys()), None], self.labels, strict=True)
        out = np.hstack([each if known is None else each == np.arange(len(known)) for each, known in columns])
        return np.asarray(out if units is None else out[:, units], np.float32)


def _labels(column: np.ndarray, name: str) -> list[str] | None:
    if holds_numbers(column):
        return None
    if len(labels := sorted(set(as_labels(column)))) > _MOST_LABELS:
        raise StepstoreError(
            f"Column {name!r} has {len(labels):,} different texts, and a baseline takes up to {_MOST_LABELS:,}; "
            "leave it out."
        )
    return labels
