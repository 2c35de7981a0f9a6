"""What the decode loop asks of the code that runs the model and owns its KV cache."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from stepstore.extraction.generations.generation import Generation
from stepstore.extraction.hooks.model_hooks import ModelHooks
from stepstore.extraction.hooks.recorder import Captured

LONGEST_FEED = 512
"""The most positions of one generation in a forward pass."""


def heads_per_key(config: Any) -> int:
    """How many attention heads share one head of keys and values."""
    text = config.get_text_config()
    key_heads = getattr(text, "num_key_value_heads", None)
    return int(text.num_attention_heads // key_heads) if key_heads else 1


class Engine(ABC):
    """Holds a batch of generations, each cached up to the position that chooses its next token.

    Step 0 is therefore a decode step like any other, and reading a prompt records nothing.
    """

    can_refill: bool
    """Whether generations can join a batch that is under way."""
    shortest_useful_feed = 1
    """A replay that could feed fewer positions of each generation is faster with one at a time."""

    def __init__(self, module: Any, hooks: ModelHooks) -> None:
        self._module, self._hooks = module, hooks
        # A mask has a cell for each query and key. With a bound on them, a long text costs no memory but its cache.
        self._mask_cells = (1 << 21 if hooks.device.type == "cpu" else 1 << 26) // heads_per_key(module.config)
        self.active: list[Generation] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        """Attach the hooks for a while, and afterwards free the cache."""
        try:
            with self._hooks.attached():
                yield
        finally:
            self.keep([])

    def longest_feed(self, lengths: Sequence[int]) -> int:
        """How many further positions a pass may take of each of some texts with these lengths."""
        most = min(LONGEST_FEED, max(16 // len(lengths), 1, self._mask_cells // (sum(lengths) + LONGEST_FEED)))
        return 1 << (most.bit_length() - 1)  # A power of two, since oneDNN keeps code for every size that it meets.

    def can_read_together(self, generations: Sequence[Generation]) -> bool:
        """Whether `admit` can take all of these in passes of bounded size."""
        return True

    @abstractmethod
    def cached_tokens(self, lengths: Sequence[int]) -> int:
        """The size of a cache that holds texts of these lengths."""

    @abstractmethod
    def admit(self, generations: Sequence[Generation]) -> None:
        """Read these generations' prompts, and any tokens that they have already."""

    @abstractmethod
    def advance(self, counts: Sequence[int]) -> Captured:
        """Run the next positions of each active generation, and return the logits and what was recorded.

        Rows follow `active`, then the step. The next pass may overwrite them.
        """

    @abstractmethod
    def keep(self, generations: Sequence[Generation]) -> None:
        """Drop all active generations but these, which are in the same order."""

    @abstractmethod
    def branch(self, parents: Sequence[int], children: Sequence[Generation]) -> None:
        """Replace the batch by continuations of some of its members."""
