"""The direction in the residual stream that raises a token's logit."""

from dataclasses import dataclass

import numpy as np

from stepstore.analysis.attribution.tokens import Tokens
from stepstore.analysis.common.graphs import Part


@dataclass(frozen=True)
class Readout(Part):
    """How the residual stream gives a token's logit, for each row of a part.

    Before any soft cap, the logit is the dot product of the stream and the row's `vector`, plus its `offset`.
    """

    vector: np.ndarray
    offset: np.ndarray


def make_readout(part: Part, token: Tokens | None, norm: str) -> Readout:
    """Return the readout of a token, or of each step's chosen token if that is None.

    With `norm="none"` it is the bare unembedding. With `"final"` it goes through the final norm, using the stored
    divisor. With `"own"` it does so without any divisor, for a caller that normalises the stream itself.
    """
    run, rows = part.run, part.rows
    tokens = run.table.read_at("token", rows) if token is None else token.at(rows)
    distinct, inverse = np.unique(tokens, return_inverse=True)
    if norm == "none":
        unembed, offset = run.weights.read("unembed", distinct), np.zeros(len(distinct), np.float32)
    else:
        unembed, offset = run.weights.directions(distinct)
    vector = unembed[inverse]
    if norm == "final":
        vector /= run.table.read_at("norm_scale", rows)[:, None]
    return Readout(run, rows, vector, offset[inverse])
