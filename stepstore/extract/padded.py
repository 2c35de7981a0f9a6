"""The engine for any model: a left-padded batch on transformers' own cache."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from stepstore.extract.engine import Engine
from stepstore.extract.generation import Generation
from stepstore.extract.tap import Captured, Feed, Tap


def cache_argument(module: Any) -> str:
    """transformers renamed the argument within the releases that are supported."""
    return "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"


class PaddedEngine(Engine):
    can_refill = False

    def __init__(self, module: Any, tap: Tap) -> None:
        super().__init__(module, tap)
        self._cache_argument = cache_argument(module)
        self._can_skip_logits = "logits_to_keep" in inspect.signature(module.forward).parameters
        self._cache: Any = None
        self._mask = torch.empty(0)

    def admit(self, generations: Sequence[Generation]) -> None:
        keys = [tuple(g.shareable) if len(g.shareable) == g.position else g for g in generations]
        distinct = dict(zip(keys, generations, strict=True))
        self._cache = DynamicCache(config=self._module.config)
        self._mask = torch.zeros(len(distinct), 0, dtype=torch.long, device=self._tap.device)
        if width := max(generation.position for generation in generations):
            feeds = [Feed(g, 0, g.position, (row + 1) * width - g.position) for row, g in enumerate(distinct.values())]
            self._forward(feeds, width, record=False)
        rows = {key: row for row, key in enumerate(distinct)}
        self.branch([rows[key] for key in keys], generations)

    def advance(self, counts: Sequence[int]) -> Captured:
        # Padding on the right is safe here: a generation that is fed less than the others ends with this pass.
        width = max(counts)
        feeds = [
            Feed(g, g.position, n, row * width) for row, (g, n) in enumerate(zip(self.active, counts, strict=True))
        ]
        logits = self._forward(feeds, width, record=True)
        captured = {**self._tap.buffers, "logits": logits.flatten(0, 1).float()}
        if min(counts) == width:
            return captured
        real = self._mask[:, -width:].flatten().bool()
        return {name: values[real] for name, values in captured.items()}

    def _forward(self, feeds: Sequence[Feed], width: int, *, record: bool) -> Tensor:
        ids = torch.full((len(feeds) * width,), -1)
        for feed in feeds:
            fed = feed.generation.fed(feed.start, feed.count)
            ids[feed.offset : feed.offset + feed.count] = torch.tensor(fed, dtype=torch.long)
        ids = ids.view(-1, width).to(self._tap.device)
        self._mask = torch.cat([self._mask, (ids >= 0).long()], dim=1)
        self._tap.begin(feeds, ids.numel(), record=record)
        options = {self._cache_argument: self._cache}
        if self._can_skip_logits and not record:
            options["logits_to_keep"] = 1
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -width:]
        logits: Tensor = self._module(
            input_ids=ids.clamp(min=0), attention_mask=self._mask, position_ids=positions, use_cache=True, **options
        ).logits
        return logits

    def drop_finished(self) -> None:
        kept = [row for row, generation in enumerate(self.active) if not generation.finish_reason]
        self.branch(kept, [self.active[row] for row in kept])

    def branch(self, parents: Sequence[int], children: Sequence[Generation]) -> None:
        self.active = list(children)
        if not parents:
            self._cache = None
        elif list(parents) != list(range(len(self._mask))):
            index = torch.tensor(parents, device=self._mask.device)
            self._mask = self._mask[index]
            if self._mask.shape[1]:
                self._cache.reorder_cache(index)
