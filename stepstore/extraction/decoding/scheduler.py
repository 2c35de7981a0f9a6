"""Choosing which generations are in the batch: as many as the batch size and the KV cache allow."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from stepstore.extraction.engines.base import Engine
from stepstore.extraction.generations.generation import Generation

Cohort = list[Generation]
"""Generations that join and leave the batch together if they can, such as those of one block of prompts."""

_LOOKAHEAD = 256  # A generation joins only if the cache has room for this many more of its steps.


class Scheduler:
    """Keeps a queue of cohorts. The batch is always the front of the queue, so the oldest cohort always advances.

    When texts outgrow the cache, the newest cohorts are set aside. They keep their tokens, and their keys and values
    are computed again when there is room. Only the first cohort is ever split, if it does not fit even alone.
    """

    def __init__(
        self, cohorts: Iterable[Cohort], batch_size: int, cache_tokens: int, max_steps: int, most_lead: int | None
    ) -> None:
        self._source, self._queue = iter(cohorts), list[Cohort]()
        self.batch_size, self.cache_tokens = batch_size, cache_tokens
        self._max_steps, self._most_lead = max_steps, most_lead
        self._largest_cohort = 1
        self.is_reading = False
        """True while the next cohort is being created. It stays true if that fails."""

    def update(self, engine: Engine, *, can_refill: bool) -> list[Generation]:
        """Drop the generations that have ended or must be set aside, and return those that should join now."""
        self._queue = [left for cohort in self._queue if (left := [g for g in cohort if not g.finish_reason])]
        active = [generation for generation in engine.active if not generation.finish_reason]
        if self._is_too_far_ahead(active):
            self._queue[0].sort(key=lambda generation: len(generation.tokens))
            active = []
        elif active and not self.fits(engine, active):
            active = self._front(engine, [], lambda generation: generation.length, most=len(active))
        engine.keep(active)
        # A prefill pass has a fixed cost, so generations join only when there is room for a good many.
        worth_joining = max(self._largest_cohort, self.batch_size // 4)
        if active and not (can_refill and self.batch_size - len(active) >= worth_joining):
            return []
        return self._front(engine, active, self._length_soon, most=self.batch_size)[len(active) :]

    def fits(self, engine: Engine, generations: Sequence[Generation]) -> bool:
        return engine.cached_tokens([generation.length for generation in generations]) <= self.cache_tokens

    def has_room(self, engine: Engine, generations: Sequence[Generation]) -> bool:
        """Tell whether these generations could make up a batch."""
        is_small = len(generations) <= self.batch_size and self.fits(engine, generations)
        return is_small and engine.can_prefill_together(generations, self._max_steps)

    def _is_too_far_ahead(self, active: Sequence[Generation]) -> bool:
        """Tell whether the running part of a split cohort should give the waiting part a turn."""
        waiting = self._queue[0][len(active) :] if active else []
        if not waiting or self._most_lead is None:
            return False
        return max(len(g.tokens) for g in active) - min(len(g.tokens) for g in waiting) >= self._most_lead

    def _length_soon(self, generation: Generation) -> int:
        """Return the length that a generation may soon reach. Planning for it avoids setting new ones aside at once."""
        steps_left = (self._max_steps if generation.forced is None else len(generation.forced)) - len(generation.tokens)
        return generation.length - 1 + min(steps_left, max(_LOOKAHEAD, len(generation.tokens) // 4))

    def _front(
        self, engine: Engine, active: Sequence[Generation], length: Callable[[Generation], int], most: int
    ) -> list[Generation]:
        """Return the longest front of the queue that fits. It always includes `active`, and at least one generation."""
        chosen, lengths = list(active), [length(generation) for generation in active]
        seen = 0
        for piece in self._pieces():
            seen += len(piece)
            if seen <= len(active):
                continue
            lengths += map(length, piece)
            has_room = seen <= most and engine.cached_tokens(lengths) <= self.cache_tokens
            if chosen and not (has_room and engine.can_prefill_together([*chosen, *piece], self._max_steps)):
                break
            chosen += piece
            if seen == most:
                break
        return chosen

    def _pieces(self) -> Iterator[Cohort]:
        """Yield the pieces that may join or leave: each generation of the first cohort, and then whole cohorts.

        More cohorts are taken from the source as they are needed.
        """
        for index in itertools.count():
            if index == len(self._queue):
                self.is_reading = True
                self._queue += itertools.islice(self._source, 1)
                self.is_reading = False
            if index == len(self._queue):
                return
            self._largest_cohort = max(self._largest_cohort, len(self._queue[index]))
            yield from [self._queue[index]] if index else [[generation] for generation in self._queue[0]]
