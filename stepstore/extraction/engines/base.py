"""What the decode loop asks of the code that runs the model and owns its KV cache."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from stepstore.extraction.generations.generation import Generation
from stepstore.extraction.hooks.model_hooks import ModelHooks
from stepstore.extraction.hooks.recorder import Captured
from stepstore.extraction.model.configs import layer_config
from stepstore.selection.steps import NEVER

LONGEST_FEED = 512
"""The most positions of one generation in a forward pass."""


def heads_per_key(config: Any) -> int:
    """Return how many attention heads use the same keys and values. It is above 1 in grouped-query attention."""
    text = layer_config(config, 0)
    key_heads = getattr(text, "num_key_value_heads", None)
    return int(text.num_attention_heads // key_heads) if key_heads else 1


class Engine(ABC):
    """Runs forward passes for a batch of generations, and owns their KV cache.

    Each active generation is cached up to, but not including, the position of its next step. So step 0, and any earlier
    step that is recorded, is a step like any other, and prefill records nothing.
    """

    can_refill: bool
    """Whether generations can join a batch that is under way."""
    shortest_useful_feed = 1
    """If a replay's feeds would be shorter than this, it is faster to feed one position at a time."""
    _builds_masks = True

    def __init__(self, module: Any, hooks: ModelHooks) -> None:
        self._module, self._hooks = module, hooks
        # A mask has a cell for each query and key. Bounding their number means that a long text needs no more memory
        # than its KV cache.
        self._mask_cells = (1 << 21 if hooks.device.type == "cpu" else 1 << 26) // heads_per_key(module.config)
        self._prefill_tokens = 512 if hooks.device.type == "cpu" else 8192
        self.active: list[Generation] = []
        self.most_steps = NEVER
        """No generation takes more steps than this, so the cache needs no room for more."""
        self.cache_budget = 0
        """The cache may take spare room up to this many positions. The scheduler keeps the batch within them."""

    @contextmanager
    def running(self) -> Iterator[None]:
        """Attach the hooks for the length of a `with` statement, and free the cache afterwards."""
        try:
            with self._hooks.attached():
                yield
        finally:
            self.keep([])

    def longest_feed(self, lengths: Sequence[int]) -> int:
        """Return how many further positions one pass may take of each text, given the texts' present lengths."""
        most = min(LONGEST_FEED, max(16 // len(lengths), 1, self._mask_cells // (sum(lengths) + LONGEST_FEED)))
        # This is a power of two, since oneDNN keeps code for every size that it meets.
        return 1 << (most.bit_length() - 1)

    def share_out(self, unread: Iterable[range], most_tokens: int = NEVER) -> list[int]:
        """Given known positions of some texts, return how many of each go into one pass. The first are served first.

        The list ends with the last text that gets any.
        """
        counts, n_tokens, n_cells, most_tokens = [], 0, 0, min(most_tokens, self._prefill_tokens)
        for positions in unread:
            counts.append(count := min(len(positions), self.longest_feed([positions.start]), most_tokens - n_tokens))
            n_tokens, n_cells = n_tokens + count, n_cells + count * (positions.start + count)
            if n_tokens >= most_tokens or (self._builds_masks and n_cells >= self._mask_cells):
                break
        return counts

    def can_prefill_together(self, generations: Sequence[Generation], max_steps: int) -> bool:
        """Tell whether these generations can share a batch, and `admit` can prefill them in passes of bounded size."""
        return True

    @abstractmethod
    def cached_tokens(self, lengths: Sequence[int]) -> int:
        """Return how many positions the cache needs for texts of these lengths."""

    @abstractmethod
    def admit(self, generations: Sequence[Generation]) -> None:
        """Add generations to the batch, and prefill their prompts and any tokens that they have already."""

    @abstractmethod
    def advance(self, counts: Sequence[int]) -> Captured:
        """Run the next `counts` positions of the active generations. Return the logits and what was recorded.

        An engine that `can_refill` lets a generation with a count of 0 wait.
        The rows are in the order of `active`, and by step within each generation. The next pass may overwrite them.
        """

    @abstractmethod
    def keep(self, generations: Sequence[Generation]) -> None:
        """Drop all active generations but these, which must be in the same order as before."""

    @abstractmethod
    def branch(self, parents: Sequence[int], children: Sequence[Generation]) -> None:
        """Replace the batch by `children`, each of which continues the active generation at its row in `parents`."""
