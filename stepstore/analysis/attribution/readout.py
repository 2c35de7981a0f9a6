"""The direction in the residual stream that raises a token's logit."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stepstore.analysis.attribution.tokens import Tokens
from stepstore.analysis.common.graphs import Part
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.sources import RowSource, read_in_batches


@dataclass(frozen=True)
class Readout(Part):
    """How the residual stream gives a token's logit, for each row of a part.

    Before any soft cap, the logit is the dot product of the stream and the row's `vector`, plus its `offset`.
    """

    vector: np.ndarray
    offset: np.ndarray

    def read(self, source: RowSource) -> Iterator[tuple[slice, np.ndarray]]:
        return read_in_batches(source, self.rows)


def through_final_norm(run: RunReader, unembed: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fold the final norm and the logit scale into rows of the unembedding, and return them with their offsets.

    This covers the norm's gain, bias and centring. Its divisor differs from step to step, and is left to the caller.
    """
    weights, scale = run.weights, np.float32(run.constants.logit_scale)
    offset = scale * (unembed @ weights.read("norm_bias") + bias)
    unembed *= scale * weights.read("norm_gain")
    if run.constants.norm == "layer":
        unembed -= unembed.mean(axis=1, keepdims=True)
    return unembed, offset


def make_readout(part: Part, token: Tokens | None, norm: str) -> Readout:
    """Return the readout of a token, or of each step's chosen token if that is None.

    With `norm="none"` it is the bare unembedding. With `"final"` it goes through the final norm, using the stored
    divisor. With `"own"` it does so without any divisor, for a caller that normalises the stream itself.
    """
    run, rows = part.run, part.rows
    tokens = run.read_at("token", rows) if token is None else token.at(rows)
    distinct, inverse = np.unique(tokens, return_inverse=True)
    unembed, offset = run.weights.read("unembed", distinct), np.zeros(len(distinct), np.float32)
    if norm != "none":
        unembed, offset = through_final_norm(run, unembed, run.weights.read("unembed_bias", distinct))
    vector = unembed[inverse]
    if norm == "final":
        vector /= run.read_at("norm_scale", rows)[:, None]
    return Readout(run, rows, vector, offset[inverse])
