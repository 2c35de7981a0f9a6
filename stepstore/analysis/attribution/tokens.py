"""The token whose logit is attributed, and the direction in the residual stream that raises that logit."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stepstore.analysis.common.graphs import Part
from stepstore.errors import StepstoreError
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.sources import RowSource, read_in_batches

Token = int | str
"""A token's id, its exact text, `"chosen"` for each step's own token, or `"end"` for the run's usual end token."""


def resolve_token(run: RunReader, token: Token) -> int | None:
    """Return a token's id, or None if it is the one chosen at each step."""
    if token == "chosen":
        return None
    if token == "end":
        if not run.model.end_tokens:
            raise StepstoreError(f"The model of {run} has no end token; give a token's id or text.")
        # Chat models often end with another token than the tokenizer's own, so we take the one that the run used most.
        tokens = run.read_steps("token").values
        return int(max(run.model.end_tokens, key=lambda end: np.count_nonzero(tokens == end)))
    if isinstance(token, str):
        found = np.flatnonzero(run.weights.read("token_text") == token)
        if not len(found):
            raise StepstoreError(f"{token!r} is not one token of the model; mind its leading space, or give an id.")
        # Byte tokens come first in the vocabulary, and may have the same text as an ordinary token.
        return int(found[-1])
    if not 0 <= token < run.model.vocab:
        raise StepstoreError(f"The model has no token {token}; use 0 to {run.model.vocab - 1}.")
    return int(token)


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


def make_readout(part: Part, token: int | None, norm: str) -> Readout:
    """Return the readout of a token, or of each step's chosen token if that is None.

    With `norm="none"` it is the bare unembedding. With `"final"` it goes through the final norm, using the stored
    divisor. With `"own"` it does so without any divisor, for a caller that normalises the stream itself.
    """
    run, rows = part.run, part.rows
    tokens = run.at(run.read_steps("token"), rows) if token is None else np.full(len(rows), token)
    distinct, inverse = np.unique(tokens, return_inverse=True)
    unembed, offset = run.weights.read("unembed", distinct), np.zeros(len(distinct), np.float32)
    if norm != "none":
        unembed, offset = through_final_norm(run, unembed, run.weights.read("unembed_bias", distinct))
    vector = unembed[inverse]
    if norm == "final":
        vector /= run.at(run.read_steps("norm_scale"), rows)[:, None]
    return Readout(run, rows, vector, offset[inverse])
