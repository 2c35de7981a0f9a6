"""The tokens that a user names for an attribution, the lens or a scan."""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

from stepstore.analysis.attribution.answers import Ending, prompt_endings, takes_a_space
from stepstore.errors import StepstoreError
from stepstore.messages.notes import warn
from stepstore.selection.columns import BUILT_IN_PREFIX
from stepstore.selection.rows import Rows
from stepstore.selection.values import is_empty
from stepstore.store.reading.reader import RunReader

Token = int | str
"""A token's id, its text, `"chosen"` for each step's own token, or `"end"` for the run's end tokens."""
_NAMES_IDS = re.compile(r"(?<![A-Za-z])(?i:ids?)(?![A-Za-z])|(?<=[a-z])I[dD]s?(?![a-z])")
_CLEAR_SHARE = 0.9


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
class EndTokens:
    """All tokens that end a text of a run. A probability is of all of them, and a logit needs one."""

    run: RunReader
    label: str = "end"

    @property
    def ids(self) -> list[int]:
        return list(self.run.model.end_tokens)

    @cached_property
    def clear(self) -> int | None:
        """The one token with which this model ends its texts, or None if the run does not show one."""
        if len(self.ids) == 1:
            return self.ids[0]
        whole = self.run.table.widened()
        is_ended = whole.read("finish_reason") == "eos"
        last = whole.n_steps - is_ended, whole.n_steps
        used = np.unique(whole.read_steps("token", last).values)
        if len(used) != 1:
            return None
        if whole.settings.replay:  # The model did not choose that token, and may expect another.
            own, of_all = (whole.read_steps(name, last).values.astype(float) for name in ("token_logprob", "end_prob"))
            if np.mean(np.exp(own) / of_all.clip(np.finfo(np.float32).tiny)) < _CLEAR_SHARE:
                return None
        return int(used[0])

    def only(self) -> Tokens:
        """Return the token for a logit, and refuse if it is not clear which that is."""
        if self.clear is None:
            texts = self.run.weights.read("token_text")
            listed = [f"`{token}` for {texts[token]!r}" for token in self.ids]
            raise StepstoreError(
                f"A logit needs one token, and the model of {self.run} has several end tokens; give one of them: "
                f"{', '.join(listed)}."
            )
        return Tokens(self.run.table.prompts, np.full(len(self.run.table), self.clear), self.label)


Side = Tokens | EndTokens | None
"""What a user named. None stands for the token chosen at each step."""


def one_token(side: Side) -> Tokens | None:
    return side.only() if isinstance(side, EndTokens) else side


@dataclass(frozen=True)
class Contrast:
    """A token, and perhaps a second one whose logit is subtracted."""

    sides: tuple[Side, ...]

    @classmethod
    def of(
        cls,
        run: RunReader,
        token: Token | Sequence[Token],
        minus: Token | Sequence[Token] | None,
        token_column: str | None,
        minus_column: str | None,
    ) -> "Contrast":
        # Whoever compares a word with and without its space means each as it is written.
        is_exact = isinstance(token, str) and isinstance(minus, str) and token.strip() == minus.strip()
        names = _Names(run, is_exact)
        first = names.side(token, token_column, "token")
        if minus is None and minus_column is None:
            return cls((first,))
        return cls((first, names.side("chosen" if minus is None else minus, minus_column, "minus")))

    @property
    def labels(self) -> dict[str, str]:
        """The attributes that name the tokens in a result."""
        first, *second = (side.label if side else "chosen" for side in self.sides)
        return {"of_token": first, "minus": "".join(second)}

    def of_logits(self) -> "Contrast":
        """Return the same contrast with one token on each side."""
        return Contrast(tuple(map(one_token, self.sides)))

    def apply(self, measure: Callable[[Any], Any]) -> Any:
        """Return the measure of the first side, less that of the second."""
        return reduce(operator.sub, map(measure, self.sides))


class _Names:
    """Looks up what a user names in a run's vocabulary."""

    def __init__(self, run: RunReader, is_exact: bool) -> None:
        self._run, self._is_exact = run, is_exact

    @cached_property
    def _id_of(self) -> dict[str, int]:
        # Byte tokens come first in the vocabulary, and may have the same text as an ordinary token.
        texts = enumerate(self._run.weights.read("token_text"))
        return {text: token for token, text in texts if text and "\ufffd" not in text}

    @cached_property
    def _endings(self) -> list[Ending]:
        return [Ending.OPEN] * len(self._run.table) if self._is_exact else prompt_endings(self._run)

    def side(self, token: Token | Sequence[Token], column: str | None, option: str) -> Side:
        """Return what the arguments `option` and `option_column` name."""
        run = self._run
        if column is not None:
            if not (isinstance(token, str) and token == "chosen"):
                raise StepstoreError(f"Both `{option}=` and `{option}_column=` are given; keep one.")
            return Tokens(run.table.prompts, self._ids(self._cells(column, option)), f"column {column}")
        if not isinstance(token, str) and np.ndim(token):
            listed = list(token.tolist() if hasattr(token, "tolist") else token)  # type: ignore[arg-type]
            if len(listed) not in (1, len(run.table)):
                raise StepstoreError(
                    f"`{option}=` lists {len(listed)} tokens for {len(run.table)} prompts; give one for each."
                )
            if len(listed) > 1 and not np.array_equal(run.table.as_given, run.table.prompts):
                raise StepstoreError(
                    f"A list of tokens needs prompts in order; select them so, or use `{option}_column=`."
                )
            return Tokens(run.table.prompts, self._ids(listed if listed[1:] else listed * len(run.table)), "a list")
        if token == "chosen":
            return None
        if isinstance(token, str):
            self._refuse_name_of_column(token, option)
        if token in ("end", f"{BUILT_IN_PREFIX}end"):
            if not run.model.end_tokens:
                raise StepstoreError(f"The model of {run} has no end token; give a token's id or text.")
            return EndTokens(run)
        return Tokens(run.table.prompts, self._ids([token] * len(run.table), is_answer=False), str(token))

    def _refuse_name_of_column(self, token: str, option: str) -> None:
        if token != token.strip() or not self._run.table.own_column(token):
            return
        advice = f"for each prompt's own token from that column, pass `{option}_column=`"
        choices = [f"`{self._id_of[text]}` for {text!r}" for text in (token, f" {token}") if text in self._id_of]
        if token == "end":
            choices = [f"{BUILT_IN_PREFIX}end for the end token"]
        if choices:
            raise StepstoreError(f"{token!r} is both a token and a column; give {' or '.join(choices)}, or {advice}.")
        raise StepstoreError(f"{token!r} is not one token of the model; {advice}.")

    def _cells(self, column: str, option: str) -> list[Any]:
        """Return a column's cells, with ids as numbers and texts as strings."""
        kind, _, name = column.partition(":")
        if kind not in ("id", "text") or column in self._run.table.user_columns:
            kind, name = "", column
        values = self._run.table.column(name)
        if values.dtype.kind == "f" and (values % 1 == 0).all():
            values = values.astype(np.int64)
        if values.dtype.kind == "f" or (values.dtype.kind not in "biu" and not all(values)):
            fault = "an empty cell" if is_empty(values).any() else "a fraction"
            raise StepstoreError(f"Column {name!r} has {fault}; give each prompt a token, or leave those prompts out.")
        texts = [str(value) for value in values.tolist()]
        are_digits = all(text.isascii() and text.isdecimal() for text in texts)
        if kind == "id" and not are_digits:
            raise StepstoreError(f"Column {name!r} holds more than token ids; leave out the id: before its name.")
        if not kind and are_digits and _NAMES_IDS.search(name):
            kind = "id"
        if not kind and are_digits and values.dtype.kind in "iu":
            self._require_no_answers(name, texts, option)
            kind = "id"
        return list(map(int, texts)) if kind == "id" else texts

    def _require_no_answers(self, column: str, numbers: list[str], option: str) -> None:
        """Refuse to take numbers for ids if they are tokens themselves, or if the model answers with numbers."""
        spell_tokens = any(number in self._id_of or f" {number}" in self._id_of for number in set(numbers))
        if spell_tokens or np.mean([text.lstrip()[:1].isdigit() for text in self._run.table.read("completion")]) >= 0.5:
            raise StepstoreError(
                f"The numbers in {column!r} could be token ids or the texts of tokens; give 'id:{column}' or "
                f"'text:{column}' as `{option}_column=`."
            )
        warn(f"The numbers in {column!r} are taken for token ids, since none of them is the text of a token.")

    def _ids(self, tokens: list[Any], *, is_answer: bool = True) -> np.ndarray:
        """Look up one id or text for each prompt. No text has a special meaning here."""
        needs_prompts = any(isinstance(token, str) and takes_a_space(token, Ending.MARK) for token in tokens)
        pairs = list(zip(tokens, self._endings if needs_prompts else [Ending.OPEN] * len(tokens), strict=True))
        known = {pair: self._id(*pair, is_answer) for pair in dict.fromkeys(pairs)}
        return np.array([known[pair] for pair in pairs])

    def _id(self, token: Any, ending: Ending, is_answer: bool) -> int:
        if isinstance(token, str | bool):
            return self._id_after(str(token), ending, is_answer)
        if not isinstance(token, int | np.integer) or not 0 <= token < self._run.model.vocab:
            raise StepstoreError(f"The model has no token {token}; use 0 to {self._run.model.vocab - 1}, or a text.")
        return int(token)

    def _id_after(self, text: str, ending: Ending, is_answer: bool) -> int:
        """Return the token of a text that is written after a prompt.

        Unless it `is_answer`, the text may also name a token that no word begins with, such as a suffix.
        """
        bare, spaced = self._id_of.get(text), self._id_of.get(f" {text}")
        if not takes_a_space(text, ending):
            written, found = text, bare
        elif ending is Ending.NUMBER and text[0].isdigit():
            if bare is not None and spaced is not None:
                raise StepstoreError(
                    f"{text!r} follows a prompt that ends in a number, which it may go on with; give `{bare}` "
                    f"for that, or write {' ' + text!r} for a number of its own."
                )
            written, found = text, spaced if bare is None else bare
        else:
            # A vocabulary of single characters has no other token for one. A digit's space is a token of its own.
            is_only_form = spaced is None and (not is_answer or (len(text) == 1 and not text.isdigit()))
            written, found = (text, bare) if is_only_form else (f" {text}", spaced)
        if found is not None:
            return found
        remedy = "give its first token, as a text or an id"
        if bare is not None:
            remedy = f"end the prompts with that space, or give `{bare}` for {text!r} without it"
        elif spaced is not None:
            remedy = f"write {' ' + text!r} if the leading space is meant"
        raise StepstoreError(f"{written!r} is not one token of the model; {remedy}.")
