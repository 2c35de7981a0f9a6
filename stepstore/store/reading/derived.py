"""The sources of what a compact run does not store: the residual stream and the logits."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from stepstore.selection.rows import Rows
from stepstore.store.format.attributes import Summation
from stepstore.store.format.group import Group
from stepstore.store.reading.sources import RowSource, StoredRead
from stepstore.store.reading.weights import open_weights


@dataclass(frozen=True)
class SummedSource:
    """The residual stream in or after a layer, added up in the model's precision and order. It is bit-exact."""

    entering: RowSource
    terms: tuple[RowSource, ...]
    summation: Summation

    @property
    def width(self) -> int:
        return self.entering.width

    def stored_reads(self, rows: Rows) -> Iterable[StoredRead]:
        return [read for source in (self.entering, *self.terms) for read in source.stored_reads(rows)]

    def read(self, rows: Rows, units: np.ndarray | None = None) -> np.ndarray:
        stream, *terms = (source.read(rows, units) for source in (self.entering, *self.terms))
        return self.summation.total(stream, terms, partial(_add, dtype=self.summation.dtype))


def _add(total: np.ndarray, term: np.ndarray, dtype: str) -> np.ndarray:
    """Add in place, and round as torch does for this type: in float32 first, and then to the nearest even value."""
    total += term
    if dtype == "bfloat16":  # NumPy lacks this type, which is the upper half of a float32.
        bits = total.view(np.uint32)
        bits += (bits >> 16 & 1) + 0x7FFF
        bits &= 0xFFFF0000
    elif dtype == "float16":
        total[...] = total.astype(np.float16)
    return total


@dataclass(frozen=True)
class LogitSource:
    """The logits, computed in float32 from the last residual stream and the model's weights."""

    run: Group
    last_stream: RowSource
    width: int

    def stored_reads(self, rows: Rows) -> Iterable[StoredRead]:
        return self.last_stream.stored_reads(rows)

    def read(self, rows: Rows, units: np.ndarray | None = None) -> np.ndarray:
        weights, tokens = open_weights(self.run), np.arange(self.width) if units is None else units
        stream, out = weights.normalised(self.last_stream.read(rows)), np.empty((len(rows), len(tokens)), np.float32)
        for columns in weights.vocabulary_parts(len(tokens)):
            out[:, columns] = weights.unembedding(tokens[columns])(stream)
        return out
