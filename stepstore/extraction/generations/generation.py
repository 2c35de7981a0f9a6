"""One prompt's generation while it is under way: its tokens, its text and why it ended."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from stepstore.extraction.generations.running_text import RunningText
from stepstore.extraction.operations import Operation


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
    def decode_window(self) -> Callable[[tuple[int, ...]], str]:
        """`decode` for a few tokens. The same pairs come up again and again, so results are kept."""
        return lru_cache(maxsize=1 << 16)(self.decode)

    @cached_property
    def longest_stop(self) -> int:
        return max(map(len, self.stop), default=0)

    @cached_property
    def _stop_tokens(self) -> set[int]:
        """Stop strings that are added tokens, which may be special and then never appear in the text."""
        return {token for text, token in self.tokenizer.get_added_vocab().items() if text in self.stop}

    def is_stopped(self, token: int, text: str) -> bool:
        return bool(self.stop) and (token in self._stop_tokens or any(stop in text for stop in self.stop))


@dataclass(eq=False)
class Generation:
    """One text that the model writes or replays, from its prompt to its end."""

    prompt: int
    input_ids: list[int]
    repeat: int = 0
    operations: Sequence[Operation] = ()
    forced: list[int] | None = None
    """The tokens to replay, in place of choosing them."""
    tokens: list[int] = field(default_factory=list)
    logprob: float = 0.0
    """Of all the tokens together."""
    running_text: RunningText = field(default_factory=RunningText)
    text: str = ""
    """The completion. It is set when the generation ends."""
    finish_reason: str | None = None
    _tail: str = ""  # the latest characters, in which stop strings are looked for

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

    def fork(self) -> "Generation":
        return replace(self, tokens=self.tokens.copy(), running_text=self.running_text.fork())

    def read_ahead(self, count: int, ending: Ending) -> None:
        """Decode the next tokens of a replay before their pass, whose edits may depend on the words so far."""
        for token in (self.forced or [])[len(self.running_text.pieces) : len(self.tokens) + count]:
            self.running_text.add(token, ending.decode_window)

    def accept(self, token: int, ending: Ending) -> None:
        step = len(self.tokens)
        self.tokens.append(token)
        if len(self.running_text.pieces) == step:
            self.running_text.add(token, ending.decode_window)
        if ending.stop:
            self._tail = self._tail[-ending.longest_stop :] + self.running_text.pieces[step]
        is_last = len(self.tokens) == (ending.max_steps if self.forced is None else len(self.forced))
        if token in ending.end_tokens and (self.forced is None or is_last):
            self.finish("eos", ending)
        elif ending.is_stopped(token, self._tail):
            self.finish("stop", ending)
        elif is_last:
            self.finish("length", ending)

    def finish(self, reason: str, ending: Ending) -> None:
        self.finish_reason, self.text = reason, ending.decode(self.tokens)

    def char_ends(self) -> np.ndarray:
        """For each step of a finished generation, how many characters of its text were complete after it."""
        ends = np.cumsum([len(piece) for piece in self.running_text.pieces[: len(self.tokens)]], dtype=np.int32)
        ends[-1:] = len(self.text)
        return np.minimum(ends, len(self.text))


@dataclass(frozen=True, slots=True)
class Feed:
    """Consecutive positions of one generation in a forward pass."""

    generation: Generation
    start: int
    count: int
    offset: int
    """Where the first of them lies among the pass's flattened tokens."""

    @property
    def stop(self) -> int:
        return self.start + self.count

    @property
    def first_step(self) -> int:
        return self.start - len(self.generation.input_ids) + 1

    @property
    def rows(self) -> slice:
        return slice(self.offset, self.offset + self.count)


def side_by_side(pieces: Iterable[tuple[Generation, int, int]]) -> list[Feed]:
    """Feeds that follow each other without padding, each from a generation, a first position and a count."""
    feeds, offset = [], 0
    for generation, start, count in pieces:
        feeds.append(Feed(generation, start, count, offset))
        offset += count
    return feeds
