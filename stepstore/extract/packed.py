"""The fast engine: no padding, shared prefixes, and a batch that generations join and leave at any step."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from stepstore.extract.attention import IMPLEMENTATION, Pass, PrefillDone, SlotCache, Span
from stepstore.extract.engine import Engine
from stepstore.extract.generation import Generation
from stepstore.extract.tap import Captured, Feed, Tap

_LONGEST_FEED = 512  # bounds the attention mask of a long prompt


def attention_windows(config: Any) -> list[int | None] | None:
    """Each layer's sliding window; None for a model whose layers keep anything but plain keys and values."""
    layers, text = DynamicCache(config=config).layers, config.get_text_config()
    is_plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
    if not is_plain or len(layers) != text.num_hidden_layers or getattr(text, "attention_chunk_size", None):
        return None
    return [getattr(layer, "sliding_window", None) for layer in layers]


def _shared_length(*sequences: list[int]) -> int:
    return len(os.path.commonprefix(sequences))  # type: ignore[type-var]


class PackedEngine(Engine):
    """Active generations fill the first slots. The last slot keeps the latest prompt, for later ones to copy."""

    can_refill = True

    def __init__(self, module: Any, tap: Tap, batch_size: int, capacity: int) -> None:
        super().__init__(module, tap)
        self._cache = SlotCache(batch_size + 1, capacity, attention_windows(module.config) or [])
        self._spare_slot = batch_size
        self._spare_ids: list[int] = []
        # A CPU pays for every padded position and a GPU for every call.
        is_cpu = tap.device.type == "cpu"
        self._span_slots, self._prefill_tokens = (16, 512) if is_cpu else (batch_size, 8192)

    @contextmanager
    def running(self) -> Iterator[None]:
        config = self._module.config.get_text_config()
        original, config._attn_implementation = config._attn_implementation, IMPLEMENTATION
        try:
            with super().running():
                yield
        finally:
            config._attn_implementation = original

    def admit(self, generations: Sequence[Generation]) -> None:
        leaders: dict[object, Generation] = {}
        leader_of = {g: leaders.setdefault(tuple(g.shareable) or g, g) for g in generations}
        # Longest first: neighbours then have like lengths, and short generations fill the slots that fall free.
        first = sorted(leaders.values(), key=lambda generation: -generation.position)
        followers = sorted((g for g in generations if leader_of[g] is not g), key=lambda g: -g.position)
        slot = {generation: len(self.active) + i for i, generation in enumerate([*first, *followers])}
        self.active += slot
        cached = [generation.position for generation in self.active]
        for generation in first:
            cached[slot[generation]] = _shared_length(generation.shareable, self._spare_ids)
        for length in {cached[slot[generation]] for generation in first}:
            self._spread(self._spare_slot, [slot[g] for g in first if cached[slot[g]] == length], length)

        common = _shared_length(*(generation.shareable for generation in first))
        if len(first) > 1 and common > cached[slot[first[0]]]:
            self._prefill(cached, {slot[first[0]]: common})
            self._spread(slot[first[0]], [slot[generation] for generation in first[1:]], common)
            for generation in first:
                cached[slot[generation]] = common
        self._prefill(cached, {slot[generation]: len(generation.shareable) for generation in first})

        for leader in first:
            self._spread(slot[leader], [slot[g] for g in followers if leader_of[g] is leader], len(leader.shareable))
        for generation in followers:
            cached[slot[generation]] = len(generation.shareable)
        self._prefill(cached, {slot[generation]: generation.position for generation in slot})
        self._spare_ids = generations[-1].shareable
        self._spread(slot[generations[-1]], [self._spare_slot], len(self._spare_ids))

    def _spread(self, source: int, targets: list[int], length: int) -> None:
        self._cache.copy([source] * len(targets), targets, length)

    def _prefill(self, cached: list[int], wanted: dict[int, int]) -> None:
        """Fill slots up to the wanted lengths, in passes of bounded size."""
        while behind := [slot for slot, length in wanted.items() if cached[slot] < length]:
            counts: list[int] = []
            for slot in range(behind[0], behind[-1] + 1):
                count = min(wanted.get(slot, cached[slot]) - cached[slot], _LONGEST_FEED)
                if counts and sum(counts) + count > self._prefill_tokens:
                    break
                counts.append(count)
            with suppress(PrefillDone):
                self._forward(behind[0], cached[behind[0] : behind[0] + len(counts)], counts, record=False)
            for slot, count in enumerate(counts, behind[0]):
                cached[slot] += count

    def advance(self, counts: Sequence[int]) -> Captured:
        logits = self._forward(0, [generation.position for generation in self.active], counts, record=True)
        return {**self._tap.buffers, "logits": logits}

    def _forward(self, first_slot: int, starts: Sequence[int], counts: Sequence[int], *, record: bool) -> Tensor:
        offsets = [0, *itertools.accumulate(counts)]
        feeds = list(map(Feed, self.active[first_slot:], starts, counts, offsets))
        tokens = [
            (token, position, slot)
            for slot, feed in enumerate(feeds, first_slot)
            for position, token in enumerate(feed.generation.fed(feed.start, feed.count), feed.start)
        ]
        ids, position, slot = torch.tensor(tokens).T.contiguous().to(self._tap.device)
        chunks = [(i, feeds[i : i + self._span_slots]) for i in range(0, len(feeds), self._span_slots)]
        spans = [self._span(first_slot + i, chunk) for i, chunk in chunks if any(feed.count for feed in chunk)]
        self._tap.begin(feeds, len(tokens), record=record)
        return self._run(ids, position, Pass(self._cache, slot, position, spans, is_prefill=not record))

    def _run(self, ids: Tensor, position: Tensor, packed_pass: Pass) -> Tensor:
        output = self._module(input_ids=ids[None], position_ids=position[None], use_cache=False, packed_pass=packed_pass)
        logits: Tensor = output.logits[0].float()
        return logits

    def _span(self, first_slot: int, feeds: Sequence[Feed]) -> Span:
        slots = slice(first_slot, first_slot + len(feeds))
        length = max(feed.start + feed.count for feed in feeds if feed.count)
        tokens = slice(feeds[0].offset, feeds[-1].offset + feeds[-1].count)
        if all(feed.count == 1 for feed in feeds):
            return Span(slots, length, tokens)
        offsets, counts = np.array([(feed.offset, feed.count) for feed in feeds]).T[:, :, None]
        within = np.arange(counts.max())
        queries = np.maximum(offsets + np.minimum(within, counts - 1), tokens.start)
        real = np.flatnonzero(within < counts)
        return Span(slots, length, tokens, *(torch.from_numpy(x).to(self._tap.device) for x in (queries, real)))

    def drop_finished(self) -> None:
        for slot, generation in enumerate(self.active):
            if generation.finish_reason == "nonfinite":  # a mask hides stale numbers, but not a stale NaN
                self._cache.wipe(slot)
                self._spare_ids = []
        running = [slot for slot, generation in enumerate(self.active) if not generation.finish_reason]
        movers = [slot for slot in running if slot >= len(running)]
        parents = [movers.pop(0) if g.finish_reason else slot for slot, g in enumerate(self.active[: len(running)])]
        self.branch(parents, [self.active[slot] for slot in parents])

    def branch(self, parents: Sequence[int], children: Sequence[Generation]) -> None:
        moved = [slot for slot, parent in enumerate(parents) if parent != slot]
        length = max((children[slot].position for slot in moved), default=0)
        self._cache.copy([parents[slot] for slot in moved], moved, length)
        self.active = list(children)
