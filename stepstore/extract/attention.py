"""Attention for tokens of many generations packed into one sequence, on a preallocated key-value cache."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface


class PrefillDone(Exception):  # noqa: N818 - not an error
    """Ends a pass that only fills the cache, once the last layer has its keys and values."""


def _zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    if like.device.type != "cpu":
        return like.new_zeros(shape)
    # Untouched pages cost no memory, so a generous token limit is free until it is used.
    pages = mmap.mmap(-1, math.prod(shape) * like.element_size(), access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)


class SlotCache:
    """Keys and values as (slot, head, position, unit), one slot for each generation in the batch."""

    def __init__(self, slots: int, capacity: int, windows: Sequence[int | None]) -> None:
        self.slots, self.capacity, self.windows = slots, capacity, windows
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}

    def of_layer(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self.layers:
            keys, values = (_zeros((self.slots, x.shape[1], self.capacity, x.shape[3]), x) for x in (key, value))
            self.layers[layer] = keys, values
        return self.layers[layer]

    def tensors(self) -> list[Tensor]:
        return [tensor for pair in self.layers.values() for tensor in pair]

    def copy(self, sources: Sequence[int], targets: Sequence[int], length: int) -> None:
        """Copy the first positions of some slots over others, all at once."""
        if not targets or not length:
            return
        if len(targets) == 1:
            for tensor in self.tensors():
                tensor[targets[0], :, :length] = tensor[sources[0], :, :length]
            return
        indices: dict[torch.device, Tensor] = {}
        for tensor in self.tensors():
            if tensor.device not in indices:
                indices[tensor.device] = torch.tensor([sources, targets], device=tensor.device)
            source, target = indices[tensor.device]
            used = tensor[:, :, :length]
            used.index_copy_(0, target, used.index_select(0, source))

    def wipe(self, slot: int) -> None:
        for tensor in self.tensors():
            tensor[slot].zero_()


@dataclass(frozen=True)
class Span:
    """Neighbouring slots that attend in one call, so that short generations do not pay for a long one."""

    slots: slice
    length: int
    tokens: slice
    queries: Tensor | None = None
    """(slot, query): each slot's tokens, padded by repeating one. None if every slot has exactly one."""
    real: Tensor | None = None
    """The flat places in `queries` that are not padding."""


class Pass:
    """One forward pass: the slot and position of each token."""

    def __init__(self, cache: SlotCache, slot: Tensor, position: Tensor, spans: list[Span], is_prefill: bool) -> None:
        self._cache, self._slot, self._position, self._spans = cache, slot, position, spans
        self._is_prefill = is_prefill
        self._masks: dict[tuple[Any, ...], Tensor] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """(1, head, token, unit) queries, keys and values -> (1, token, head, unit)."""
        keys, values = self._cache.of_layer(layer, key, value)
        slot, position = self._slot.to(key.device), self._position.to(key.device)
        keys[slot, :, position] = key[0].transpose(0, 1)
        values[slot, :, position] = value[0].transpose(0, 1)
        if self._is_prefill and layer == len(self._cache.windows) - 1:
            raise PrefillDone
        # The heads that share keys become extra queries, so that keys and values are never copied.
        grouped = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))  # (token, key head, group, unit)
        outputs = []
        for index, span in enumerate(self._spans):
            mask = self._mask(index, self._cache.windows[layer], grouped)
            visible = keys[span.slots, :, : span.length], values[span.slots, :, : span.length]
            if span.queries is None or span.real is None:
                outputs.append(_attend(grouped[span.tokens], *visible, mask, grouped.shape[2], **options))
            else:
                padded = grouped[span.queries.to(key.device)].permute(0, 2, 3, 1, 4)
                output = _attend(padded.flatten(2, 3), *visible, mask, grouped.shape[2], **options)
                by_token = output.unflatten(2, padded.shape[2:4]).permute(0, 3, 1, 2, 4).flatten(0, 1)
                outputs.append(by_token[span.real.to(key.device)])
        return torch.cat(outputs).flatten(1, 2)[None]

    def _mask(self, index: int, window: int | None, grouped: Tensor) -> Tensor:
        key = (index, window, grouped.shape[2], grouped.device, grouped.dtype)
        if key not in self._masks:
            span = self._spans[index]
            if span.queries is None:
                position = self._position[span.tokens, None]
            else:
                position = self._position[span.queries].repeat(1, grouped.shape[2])
            distance = position.to(grouped.device)[:, None, :, None] - torch.arange(span.length, device=grouped.device)
            hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
            self._masks[key] = grouped.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)
        return self._masks[key]


def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    group: int,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> Tensor:
    if softcap is None and s_aux is None:
        return torch.nn.functional.scaled_dot_product_attention(query, keys, values, attn_mask=mask, scale=scaling)
    scores = query @ keys.transpose(2, 3) * (scaling or query.shape[-1] ** -0.5)
    scores = (scores if softcap is None else softcap * torch.tanh(scores / softcap)) + mask
    if s_aux is not None:  # a sink for each head, which takes attention and gives nothing
        sinks = s_aux.view(1, -1, group, 1).repeat_interleave(query.shape[2] // group, dim=2)
        scores = torch.cat([scores, sinks.expand(len(scores), -1, -1, -1).to(scores.dtype)], dim=-1)
    return scores.softmax(-1, dtype=torch.float32)[..., : keys.shape[2]].to(values.dtype) @ values


def _packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None or options.get("position_bias") is not None:
        raise ValueError("the model builds an attention mask or bias of its own")
    return options["packed_pass"].attend(module.layer_idx, query, key, value, **options), None


def _without_softcap(*args: Any, **options: Any) -> tuple[Tensor, None]:
    options["softcap"] = None
    return _packed_attention(*args, **options)


def replacement_for(implementation: str) -> str:
    # Older transformers lets SDPA drop a soft cap silently, and a run must equal the model as it was loaded.
    return "stepstore_uncapped" if implementation == "sdpa" else "stepstore_packed"


AttentionInterface.register(replacement_for("eager"), _packed_attention)
AttentionInterface.register(replacement_for("sdpa"), _without_softcap)
