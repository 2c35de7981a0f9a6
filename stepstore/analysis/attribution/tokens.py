"""The token whose logit is attributed, and the direction in the residual stream that raises that logit."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from stepstore.analysis.common.graphs import Part
from stepstore.columns import fold
from stepstore.errors import StepstoreError
from stepstore.messages import warn
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.rows import Rows
from stepstore.store.reading.sources import RowSource, read_in_batches

Token = int | str
"""A token's id, its exact text, `"chosen"` for each step's own token, or `"end"` for the run's usual end token."""


@dataclass(frozen=True)
class Tokens:
    """The token of interest of each prompt."""

    prompts: np.ndarray
    ids: np.ndarray
    label: str
    """How the user named it, for a result's attributes."""

    def at(self, rows: Rows) -> np.ndarray:
        return np.asarray(self.ids[np.searchsorted(self.prompts, rows.prompt)])


@dataclass(frozen=True)
class Contrast:
    """A token, and perhaps a second one whose logit is subtracted. None stands for the token chosen at each step."""

    sides: tuple[Tokens | None, ...]

    @classmethod
    def of(
        cls,
        run: RunReader,
        token: Token | Sequence[Token],
        minus: Token | Sequence[Token] | None,
        token_column: str | None,
        minus_column: str | None,
    ) -> "Contrast":
        first = _resolve_tokens(run, token, token_column, "token")
        if minus is None and minus_column is None:
            return cls((first,))
        return cls((first, _resolve_tokens(run, "chosen" if minus is None else minus, minus_column, "minus")))

    @property
    def labels(self) -> dict[str, str]:
        """The attributes that name the tokens in a result."""
        first, *second = (side.label if side else "chosen" for side in self.sides)
        return {"of_token": first, "minus": "".join(second)}

    def apply(self, measure: Callable[[Tokens | None], Any]) -> Any:
        """Return the measure of the token, less that of the second."""
        return reduce(operator.sub, map(measure, self.sides))


def _resolve_tokens(run: RunReader, token: Token | Sequence[Token], column: str | None, option: str) -> Tokens | None:
    """Return the tokens that the arguments `option` and `option_column` name, or None for those chosen at each step."""
    if column is not None:
        if not (isinstance(token, str) and token == "chosen"):
            raise StepstoreError(f"Both --{option} and --{option}-column are given; keep one.")
        return Tokens(run.prompts, _ids_in_column(run, column), f"column {column}")
    if not isinstance(token, str | int | np.integer):
        listed = list(token.tolist() if hasattr(token, "tolist") else token)
        if len(listed) not in (1, len(run)):
            raise StepstoreError(f"--{option} lists {len(listed)} tokens for {len(run)} prompts; give one for each.")
        if len(listed) > 1 and not np.array_equal(run.as_given, run.prompts):
            raise StepstoreError(f"A list of tokens needs prompts in order; select them so, or use --{option}-column.")
        return Tokens(run.prompts, np.resize(_ids(run, listed), len(run)), "a list")
    if token == "chosen":
        return None
    is_column = isinstance(token, str) and fold(token) in map(fold, run.user_columns)
    advice = f"for each prompt's own token from that column, pass --{option}-column"
    if is_column and token != "end" and token not in run.weights.read("token_text"):
        raise StepstoreError(f"{token!r} is not one token of the model; {advice}.")
    if is_column:
        warn(f"{token!r} is taken for a token, but it is a column too; {advice}.")
    found = _usual_end_token(run) if token == "end" else _token_id(run, token)
    return Tokens(run.prompts, np.full(len(run), found), str(token))


def _ids(run: RunReader, tokens: list[Any]) -> np.ndarray:
    """Look up tokens that are ids or texts. No text has a special meaning here."""
    texts = {text: token for token, text in enumerate(run.weights.read("token_text"))}
    known = {token: texts[token] if token in texts else _token_id(run, token) for token in set(tokens)}
    return np.array([known[token] for token in tokens])


def _ids_in_column(run: RunReader, column: str) -> np.ndarray:
    values = run.column(column)
    if values.dtype.kind == "f":
        raise StepstoreError(f"Column {column!r} has an empty cell or a fraction; give each prompt a token.")
    if values.dtype.kind == "i" and "id" not in column.lower():
        warn(f"The numbers in {column!r} are taken for token ids, and not for the texts of digits.")
    return _ids(run, (values.astype(str) if values.dtype == bool else values).tolist())


def _usual_end_token(run: RunReader) -> int:
    """Chat models often end with another token than the tokenizer's own, so we take the one that the run used most."""
    if not run.model.end_tokens:
        raise StepstoreError(f"The model of {run} has no end token; give a token's id or text.")
    tokens = run.read_steps("token").values
    return int(max(run.model.end_tokens, key=lambda end: np.count_nonzero(tokens == end)))


def _token_id(run: RunReader, token: Token) -> int:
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
