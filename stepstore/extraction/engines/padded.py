"""The fallback engine, for models that the packed engine cannot run."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from stepstore.extraction.attention.kv_cache import joined_ranges
from stepstore.extraction.engines.base import Engine
from stepstore.extraction.generations.generation import Feed, Generation
from stepstore.extraction.hooks.model_hooks import ModelHooks
from stepstore.extraction.hooks.recorder import Captured
from stepstore.extraction.model.devices import upload


def cache_argument(module: Any) -> str:
    """Return the name of the model's cache argument, which differs between releases of transformers."""
    return "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"


@dataclass(frozen=True)
class Abilities:
    """The ways of feeding a model, besides one token of texts of one length, in which it equals a plain pass."""

    padding: bool = True
    long_feeds: bool = True
    """Whether a pass on a cache may have several tokens. Some recurrent layers then start from an empty state."""


FASTEST_FIRST = (
    Abilities(),
    Abilities(long_feeds=False),
    Abilities(padding=False),
    Abilities(padding=False, long_feeds=False),
)


class PaddedEngine(Engine):
    """Runs a left-padded batch on transformers' own cache. A new batch starts only when the last has ended."""

    can_refill = False

    def __init__(self, module: Any, hooks: ModelHooks, abilities: Abilities) -> None:
        super().__init__(module, hooks)
        self._abilities = abilities
        self._first_pass_cells = 1 << 24 if hooks.device.type == "cpu" else 1 << 28
        self._cache_argument = cache_argument(module)
        self._can_skip_logits = "logits_to_keep" in inspect.signature(module.forward).parameters
        self._cache: Any = None
        self._mask = torch.empty(0)

    def cached_tokens(self, lengths: Sequence[int]) -> int:
        return len(lengths) * max(lengths, default=0)

    def longest_feed(self, lengths: Sequence[int]) -> int:
        return super().longest_feed([max(lengths)] * len(lengths)) if self._abilities.long_feeds else 1

    def can_prefill_together(self, generations: Sequence[Generation], max_steps: int) -> bool:
        lengths = [generation.length for generation in generations]
        # From some position on, Llama 4 scales its queries by a position that counts the padding too.
        config = self._module.config.get_text_config()
        scales = getattr(config, "attn_temperature_tuning", False) and max(lengths) + max_steps >= config.floor_scale
        if scales or not self._abilities.padding:
            return max(lengths) == min(lengths)
        # The first prefill pass must cover the spread of the lengths, and its mask grows with the square of that.
        return len(lengths) * (max(lengths) - min(lengths)) ** 2 <= self._first_pass_cells

    def admit(self, generations: Sequence[Generation]) -> None:
        # Identical prompts are prefilled once, unless the prompt is edited or has generated tokens already.
        keys = [tuple(g.shareable) if len(g.shareable) == g.position else g for g in generations]
        distinct = dict(zip(keys, generations, strict=True))
        self._cache = DynamicCache(config=self._module.config)
        self._mask = torch.zeros(len(distinct), 0, dtype=torch.long, device=self._hooks.device)
        self._prefill(list(distinct.values()))
        rows = {key: row for row, key in enumerate(distinct)}
        self.branch([rows[key] for key in keys], generations)

    def _prefill(self, generations: Sequence[Generation]) -> None:
        """Fill the cache in passes of bounded width. The texts are aligned at their ends."""
        lengths = [generation.position for generation in generations]
        # All padding goes in the first pass: layers with a recurrent state ignore the mask in later ones.
        columns_left, ahead = max(lengths), max(lengths) - min(lengths)
        if not self._abilities.long_feeds:  # Every later pass takes one token, so the first takes all that it can.
            ahead = max(ahead, math.isqrt(self._first_pass_cells // len(lengths)))
        while width := min(columns_left, ahead + self.longest_feed(lengths)):
            feeds = []
            for row, generation in enumerate(generations):
                start = max(0, generation.position - columns_left)
                count = generation.position - columns_left + width - start
                feeds.append(Feed(generation, start, count, (row + 1) * width - count))
            self._forward(feeds, width, record=False)
            columns_left, ahead = columns_left - width, 0

    def advance(self, counts: Sequence[int]) -> Captured:
        # Padding on the right is safe here: a generation that is fed less than the others ends with this pass.
        width = max(counts)
        feeds = [
            Feed(g, g.position, n, row * width) for row, (g, n) in enumerate(zip(self.active, counts, strict=True))
        ]
        logits = self._forward(feeds, width, record=True)
        captured = {**self._hooks.recorder.buffers, "logits": logits.flatten(0, 1)}
        if min(counts) == width:
            return captured
        real = upload(joined_ranges([feed.offset for feed in feeds], counts), self._hooks.device)
        return {name: values[real.to(values.device)] for name, values in captured.items()}

    def _forward(self, feeds: Sequence[Feed], width: int, *, record: bool) -> Tensor:
        padded = np.full(len(feeds) * width, -1)
        for feed in feeds:
            padded[feed.rows] = feed.generation.fed(feed.start, feed.count)
        ids = upload(padded.reshape(-1, width), self._hooks.device)
        self._mask = torch.cat([self._mask, (ids >= 0).long()], dim=1)
        self._hooks.begin(feeds, ids.numel(), record=record)
        options = {self._cache_argument: self._cache}
        if self._can_skip_logits and not record:
            # Given a number, Gemma 4 runs its last layers on only those tokens, and their edits would not fit.
            skips_tokens = getattr(self._module.config.get_text_config(), "num_kv_shared_layers", 0)
            is_edited = any(feed.generation.operations for feed in feeds)
            options["logits_to_keep"] = upload([width - 1], ids.device) if skips_tokens and is_edited else 1
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -width:]
        logits: Tensor = self._module(
            input_ids=ids.clamp(min=0), attention_mask=self._mask, position_ids=positions, use_cache=True, **options
        ).logits
        return logits

    def keep(self, generations: Sequence[Generation]) -> None:
        rows = {generation: row for row, generation in enumerate(self.active)}
        self.branch([rows[generation] for generation in generations], generations)

    def branch(self, parents: Sequence[int], children: Sequence[Generation]) -> None:
        self.active = list(children)
        if not parents:
            self._cache = None
        elif list(parents) != list(range(len(self._mask))):
            index = upload(parents, self._mask.device)
            self._mask = self._mask[index]
            if self._mask.shape[1]:
                self._cache.reorder_cache(index)
