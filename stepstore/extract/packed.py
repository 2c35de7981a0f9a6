"""The fast engine: no padding, shared prefixes, and a batch that generations join and leave at any step."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from stepstore.extract.attention import Pass, PrefillDone, SlotCache, Span, replacement_for
from stepstore.extract.engine import Engine
from stepstore.extract.generation import Generation
from stepstore.extract.tap import Captured, Feed, Tap

_TOKENS_WORTH_A_PASS = 48
_LONGEST_FEED = 512  # bounds the attention mask of a long prompt


def attention_windows(config: Any) -> list[int | None] | None:
    """Each layer's sliding window; None for a model whose layers keep anything but plain keys and values."""
    layers, text = DynamicCache(config=config).layers, config.get_text_config()
    is_plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
    if not is_plain or len(layers) != text.num_hidden_layers or getattr(text, "attention_chunk_size", None):
        return None
    return [getattr(layer, "sliding_window", None) for layer in layers]


def _shared_length(*sequences: list[int]) -> int:
    # The first and the last in sorted order differ soonest.
    first, last = min(sequences), max(sequences)
    return next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def _grouped(slots: Iterable[int], key: Callable[[int], Any]) -> dict[Any, list[int]]:
    groups = defaultdict(list)
    for slot in slots:
        groups[key(slot)].append(slot)
    return groups


def _branches(ids: dict[int, list[int]], cached: dict[int, int]) -> list[tuple[list[int], int]]:
    """Groups of slots that agree beyond what they have cached, and how far; none if a pass would cost more."""
    unread = [slot for slot in ids if cached[slot] < len(ids[slot])]
    groups = _grouped(unread, lambda slot: tuple(ids[slot][: cached[slot] + 1])).values()
    branches = [(slots, _shared_length(*(ids[slot] for slot in slots))) for slots in groups if len(slots) > 1]
    # A short step down the tree can lead to a long shared stretch, so count all that neighbours have in common.
    ordered = sorted(unread, key=ids.__getitem__)
    saving = sum(max(0, _shared_length(ids[a], ids[b]) - cached[b]) for a, b in itertools.pairwise(ordered))
    has_twins = any(ids[a] == ids[b] for a, b in itertools.pairwise(ordered))
    return branches if has_twins or saving >= _TOKENS_WORTH_A_PASS else []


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
        self._span_slots, self._prefill_tokens = (8, 512) if is_cpu else (batch_size, 8192)

    @contextmanager
    def running(self) -> Iterator[None]:
        config = self._module.config.get_text_config()
        original = config._attn_implementation
        config._attn_implementation = replacement_for(original)
        try:
            with super().running():
                yield
        finally:
            config._attn_implementation = original

    def admit(self, generations: Sequence[Generation]) -> None:
        first = len(self.active)
        # Longest first: neighbours then have like lengths, and short generations fill the slots that fall free.
        self.active += sorted(generations, key=lambda generation: -generation.position)
        ids = {slot: self.active[slot].shareable for slot in range(first, len(self.active))}
        cached = {slot: _shared_length(ids[slot], self._spare_ids) for slot in ids}
        for length, slots in _grouped(ids, cached.get).items():
            self._spread(self._spare_slot, slots, length)
        # Down the tree of common prefixes: one member of each branch reads it, and the others copy.
        while branches := _branches(ids, cached):
            self._prefill(cached, {slots[0]: length for slots, length in branches})
            for slots, length in branches:
                self._spread(slots[0], slots[1:], length)
                cached |= dict.fromkeys(slots, length)
        self._prefill(cached, {slot: self.active[slot].position for slot in ids})
        self._spare_ids = generations[-1].shareable
        self._spread(self.active.index(generations[-1]), [self._spare_slot], len(self._spare_ids))

    def _spread(self, source: int, targets: list[int], length: int) -> None:
        self._cache.copy([source] * len(targets), targets, length)

    def _prefill(self, cached: dict[int, int], wanted: dict[int, int]) -> None:
        """Fill slots up to the wanted lengths, in passes of bounded size."""
        while behind := sorted(slot for slot, length in wanted.items() if cached[slot] < length):
            pieces: dict[int, range] = {}
            for slot in behind:
                pieces[slot] = range(cached[slot], min(wanted[slot], cached[slot] + _LONGEST_FEED))
                if sum(map(len, pieces.values())) >= self._prefill_tokens:
                    break
            with suppress(PrefillDone):
                self._forward(pieces, record=False)
            cached |= {slot: positions.stop for slot, positions in pieces.items()}

    def advance(self, counts: Sequence[int]) -> Captured:
        pieces = {slot: range(g.position, g.position + counts[slot]) for slot, g in enumerate(self.active)}
        logits = self._forward(pieces, record=True)
        return {**self._tap.buffers, "logits": logits}

    def _forward(self, pieces: dict[int, range], *, record: bool) -> Tensor:
        """Run some positions of some slots."""
        tokens: list[tuple[int, int, int]] = []
        feeds: dict[int, Feed] = {}
        neighbours: list[list[int]] = []
        for slot, positions in pieces.items():
            feeds[slot] = feed = Feed(self.active[slot], positions.start, len(positions), len(tokens))
            tokens += zip(feed.generation.fed(feed.start, feed.count), positions, itertools.repeat(slot))
            if slot - 1 not in pieces or len(neighbours[-1]) == self._span_slots:
                neighbours.append([])
            neighbours[-1].append(slot)
        spans = [self._span(slots[0], [feeds[slot] for slot in slots]) for slots in neighbours]
        ids, position, slot_of = torch.tensor(tokens).T.contiguous().to(self._tap.device)
        self._tap.begin(list(feeds.values()), len(tokens), record=record)
        return self._run(ids, position, Pass(self._cache, slot_of, position, spans, is_prefill=not record))

    def _run(self, ids: Tensor, position: Tensor, packed_pass: Pass) -> Tensor:
        output = self._module(
            input_ids=ids[None], position_ids=position[None], use_cache=False, packed_pass=packed_pass
        )
        logits: Tensor = output.logits[0].float()
        return logits

    def _span(self, first_slot: int, feeds: Sequence[Feed]) -> Span:
        slots = slice(first_slot, first_slot + len(feeds))
        length = max(feed.start + feed.count for feed in feeds)
        tokens = slice(feeds[0].offset, feeds[-1].offset + feeds[-1].count)
        if all(feed.count == 1 for feed in feeds):
            return Span(slots, length, tokens)
        offsets, counts = np.array([(feed.offset, feed.count) for feed in feeds]).T[:, :, None]
        within = np.arange(counts.max())
        queries = offsets + np.minimum(within, counts - 1)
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
