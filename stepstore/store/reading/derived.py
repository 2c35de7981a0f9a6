"""The sources of what a compact run does not store: the residual stream and the logits."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from stepstore.selection.rows import Rows
from stepstore.store.format.attributes import Summation, WeightsAttributes
from stepstore.store.format.group import Group
from stepstore.store.reading.sources import BATCH_BYTES, RowSource, StoredSource
from stepstore.store.reading.weights import normalised, open_weights, soft_capped


@dataclass(frozen=True)
class SummedSource:
    """The residual stream in or after a layer, added up in the model's precision and order. It is bit-exact."""

    entering: RowSource
    terms: tuple[RowSource, ...]
    summation: Summation

    @property
    def width(self) -> int:
        return self.entering.width

    @property
    def stored(self) -> list[StoredSource]:
        return [source for each in (self.entering, *self.terms) for source in getattr(each, "stored", ())]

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

    def read(self, rows: Rows, units: np.ndarray | None = None) -> np.ndarray:
        weights = open_weights(self.run)
        constants, tokens = weights.attributes_as(WeightsAttributes), np.arange(self.width) if units is None else units
        stream = normalised(self.last_stream.read(rows), constants) * weights.read("norm_gain")
        stream += weights.read("norm_bias")
        out = np.empty((len(rows), len(tokens)), np.float32)
        chunk_rows, n_units = weights.specs["unembed"].chunks
        size = chunk_rows * max(1, BATCH_BYTES // (4 * chunk_rows * n_units))
        for start in range(0, len(tokens), size):
            out[:, start : start + size] = stream @ weights.read("unembed", tokens[start : start + size]).T
        out += weights.read("unembed_bias", tokens)
        out *= constants.logit_scale
        return np.asarray(soft_capped(out, constants))
