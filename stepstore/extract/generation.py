"""One prompt's generation while it is under way: its tokens, its text and why it ended."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from stepstore.extract.operations import Operation
from stepstore.store.blocks import BlockWriter

_UNFINISHED_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class Ending:
    """When generations end, and the tokenizer that tells."""

    tokenizer: Any
    end_tokens: Collection[int]
    max_steps: int
    stop: Sequence[str] = ()

    def decode(self, tokens: Sequence[int]) -> str:
        kept = [token for token in tokens if token not in self.end_tokens]
        return str(self.tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    @cached_property
    def _stop_tokens(self) -> set[int]:
        """Stop strings that are added tokens, which may be special and then never appear in the text."""
        return {token for text, token in self.tokenizer.get_added_vocab().items() if text in self.stop}

    def is_stopped(self, token: int, text: str) -> bool:
        return bool(self.stop) and (token in self._stop_tokens or any(stop in text for stop in self.stop))


@dataclass(eq=False)
class Generation:
    prompt: int
    input_ids: list[int]
    repeat: int = 0
    operations: Sequence[Operation] = ()
    writer: BlockWriter | None = None
    forced: list[int] | None = None
    """The tokens to replay, in place of choosing them."""
    tokens: list[int] = field(default_factory=list)
    logprob: float = 0.0
    """Of all the tokens together."""
    text: str = ""
    char_end: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    _context: int = 0  # the first token that the next one is decoded together with
    _settled_tokens: int = 0  # how many are in the text with all their characters whole
    _settled_characters: int = 0

    @property
    def position(self) -> int:
        """The position whose forward pass chooses the next token."""
        return len(self.input_ids) - 1 + len(self.tokens)

    @property
    def shareable(self) -> list[int]:
        """The ids whose keys and values are the same for every generation that starts with them."""
        return [] if any(operation.start < 0 for operation in self.operations) else self.input_ids[:-1]

    def fed(self, start: int, count: int) -> list[int]:
        """The model's input at some positions."""
        n_input, stop = len(self.input_ids), start + count
        generated = self.tokens if self.forced is None else self.forced
        return self.input_ids[start:stop] + generated[max(0, start - n_input) : max(0, stop - n_input)]

    @cached_property
    def _identity(self) -> int:
        return int.from_bytes(hashlib.sha256(np.array(self.input_ids, "<i4").tobytes()).digest()[:16], "little")

    def random(self, seed: int) -> np.random.Generator:
        """The next step's random numbers, which depend on nothing that scheduling can change."""
        return np.random.default_rng([seed, self._identity, self.repeat, len(self.tokens)])

    def text_before(self, step: int) -> str:
        return self.text[: self.char_end[min(step, len(self.char_end)) - 1]] if step > 0 and self.char_end else ""

    def accept(self, token: int, ending: Ending) -> None:
        self.tokens.append(token)
        known = len(self.text)
        self._extend_text(ending)
        is_last = len(self.tokens) == (ending.max_steps if self.forced is None else len(self.forced))
        if token in ending.end_tokens and (self.forced is None or is_last):
            self.finish("eos", ending)
        elif ending.is_stopped(token, self.text[max(0, known - max(map(len, ending.stop), default=0)) :]):
            self.finish("stop", ending)
        elif is_last:
            self.finish("length", ending)

    def _extend_text(self, ending: Ending) -> None:
        # A token's text depends on its neighbours, but decoding all tokens at every step would be quadratic.
        before = ending.decode(self.tokens[self._context : self._settled_tokens])
        added = ending.decode(self.tokens[self._context :])[len(before) :]
        whole = added.rstrip(_UNFINISHED_CHARACTER)
        self.text = self.text[: self._settled_characters] + whole
        if added and whole == added:
            self._context, self._settled_tokens = self._settled_tokens, len(self.tokens)
            self._settled_characters = len(self.text)
        self.char_end.append(len(self.text))

    def finish(self, reason: str, ending: Ending) -> None:
        self.finish_reason, self.text = reason, ending.decode(self.tokens)
        if self.char_end:
            self.char_end[-1] = len(self.text)
            self.char_end = np.minimum.accumulate(self.char_end[::-1])[::-1].tolist()
