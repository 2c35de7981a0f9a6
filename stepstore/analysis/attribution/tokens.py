"""The token that an analysis is about, and its rows of the unembedding."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepstore.analysis.common.graphs import Part
from stepstore.errors import StepstoreError
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.rows import Rows
from stepstore.store.reading.sources import RowSource, read_in_batches

Token = int | str
"""An id, one token's exact text, `"chosen"` for each step's own, or `"end"` for the run's commonest end token."""


def resolve_token(run: RunReader, token: Token) -> int | None:
    """The id, or None for the chosen token."""
    if token == "chosen":
        return None
    if token == "end":
        if not run.model.end_tokens:
            raise StepstoreError(f"The model of {run} has no end token; give a token's id or text.")
        # Chat models often end with another token than the tokenizer's own.
        tokens = run.read("token")
        return int(max(run.model.end_tokens, key=lambda end: np.count_nonzero(tokens == end)))
    if isinstance(token, str):
        found = np.flatnonzero(run.weights.read("token_text") == token)
        if not len(found):
            raise StepstoreError(f"{token!r} is not one token of the model; mind its leading space, or give an id.")
        return int(found[-1])  # byte tokens, which come first, repeat the text of ordinary ones
    if not 0 <= token < run.model.vocab:
        raise StepstoreError(f"The model has no token {token}; use 0 to {run.model.vocab - 1}.")
    return int(token)


@dataclass(frozen=True)
class Readout:
    """For each row of a part: `logit = vector . stream + offset`, before any soft cap."""

    part: Part
    rows: Rows
    vector: np.ndarray
    offset: np.ndarray

    def read(self, source: RowSource) -> Iterator[tuple[slice, np.ndarray]]:
        return read_in_batches(source, self.rows)

    def on_grid(self, values: np.ndarray) -> np.ndarray:
        return self.part.on_grid(self.rows, values)


def through_final_norm(run: RunReader, unembed: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fold the norm's gain, centring and bias, and the logit scale, into rows of the unembedding. Not its divisor."""
    weights, scale = run.weights, np.float32(run.readout.logit_scale)
    offset = scale * (unembed @ weights.read("norm_bias") + bias)
    unembed *= scale * weights.read("norm_gain")
    if run.readout.norm == "layer":
        unembed -= unembed.mean(axis=1, keepdims=True)
    return unembed, offset


def readout(part: Part, token: int | None, norm: str) -> Readout:
    """`norm` is `none`, `final` with the stored divisor, or `own` for a caller that divides by itself."""
    run, rows = part.run, part.rows
    tokens = run.at(run.read("token"), rows) if token is None else np.full(len(rows), token)
    distinct, inverse = np.unique(tokens, return_inverse=True)
    unembed, offset = run.weights.read("unembed", distinct), np.zeros(len(distinct), np.float32)
    if norm != "none":
        unembed, offset = through_final_norm(run, unembed, run.weights.read("unembed_bias", distinct))
    vector = unembed[inverse]
    if norm == "final":
        vector /= run.at(run.read("norm_scale"), rows)[:, None]
    return Readout(part, rows, vector, offset[inverse])


def soft_capped(run: RunReader, logits: Any) -> Any:
    cap = run.readout.softcap
    return cap * np.tanh(logits / cap) if cap else logits
