"""PyTorch's variable-length flash attention, for 16-bit models on CUDA."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stepstore.errors import first_line
from stepstore.extraction.attention.kernel import Attend, Kernel, Scoring
from stepstore.extraction.attention.kv_cache import Indices, KVCache, Span
from stepstore.extraction.attention.masked import MaskedKernel
from stepstore.extraction.generations.generation import Feed, Generation, side_by_side
from stepstore.extraction.model.devices import bucket, upload
from stepstore.extraction.model.readout import agrees

log = logging.getLogger("stepstore")


class FlashKernel(Kernel):
    """Attends for the whole batch in one call for each layer, and reads no key that it does not need."""

    def __init__(self, *, takes_sinks: bool = True) -> None:
        self._takes_sinks = takes_sinks

    def prepare(self, cache: KVCache, feeds: Sequence[Feed]) -> Attend:
        counts = [feed.count for feed in feeds]
        bounds = np.zeros((3, len(feeds) + 1), np.int32)
        bounds[0, 1:] = np.cumsum(counts)
        bounds[1, :-1] = [cache.start[feed.generation] for feed in feeds]
        bounds[2, :-1] = np.add([feed.start for feed in feeds], counts)
        # These two only size the CUDA launch grid, so they may be rounded up. Exactly one query takes a faster path.
        most_queries = 1 if max(counts) == 1 else bucket(max(counts), 128)
        return _FlashPass(Indices(bounds), most_queries, bucket(int(bounds[2].max())), self._takes_sinks).attend


class _FlashPass:
    """The attention calls of one forward pass."""

    def __init__(self, bounds: Indices, most_queries: int, most_keys: int, takes_sinks: bool) -> None:
        """The rows of `bounds` have each text's first query, first key and number of keys.

        A last column follows, of which the operator reads only the end of the queries.
        """
        self._bounds, self._most_queries, self._most_keys = bounds, most_queries, most_keys
        self._takes_sinks = takes_sinks
        self._visible: dict[tuple[torch.device, int | None], tuple[Tensor, Tensor, Tensor]] = {}

    def _bounds_within(self, window: int | None, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Return the operator's three bounds, cut to each text's last `window` keys."""
        if (device, window) not in self._visible:
            query_starts, key_starts, n_keys = self._bounds.on(device)
            if window is not None:
                hidden = (n_keys - window).clamp(min=0)
                key_starts, n_keys = key_starts + hidden, n_keys - hidden
            self._visible[device, window] = query_starts, key_starts, n_keys[:-1]
        return self._visible[device, window]

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        if scoring.softcap is not None:
            raise ValueError("flash attention has no soft cap")
        if scoring.sinks is not None and not self._takes_sinks:
            raise ValueError("this flash attention gives no log-sum-exp for sinks")
        # Given a window, the operator would neither pack grouped heads nor split long texts among its threads. A
        # single query needs none, since its keys can simply begin later.
        cut = scoring.window if self._most_queries == 1 else None
        window = {}
        if scoring.window is not None and cut is None:
            window = {"window_size_left": scoring.window - 1, "window_size_right": 0}
        query_starts, key_starts, n_keys = self._bounds_within(cut, query.device)
        # This is the operator behind torch's `varlen_attn`, which in torch 2.11 cannot be told `seqused_k`.
        output, log_sum_exp, *_ = torch.ops.aten._flash_attention_forward(
            query.contiguous(),
            keys.transpose(0, 1),
            values.transpose(0, 1),
            query_starts,
            key_starts,
            self._most_queries,
            min(self._most_keys, cut or self._most_keys),
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            scale=scoring.scale,
            seqused_k=n_keys,
            **window,
        )
        if scoring.sinks is not None:
            # A sink only adds to the softmax's denominator. This factor is the share that is left for the keys.
            output.mul_(torch.sigmoid(log_sum_exp.T - scoring.sinks)[:, :, None])
        attended: Tensor = output
        return attended


def working_flash_kernel(device: torch.device, dtype: torch.dtype) -> FlashKernel | None:
    """Try the operator against masked attention. It is private, and some GPUs and builds of torch lack it."""
    if device.type != "cuda" or dtype.itemsize != 2:
        return None
    for scoring in (Scoring(), Scoring(window=5, scale=0.2)):
        if fault := _fault(scoring, device, dtype):
            log.warning("Flash attention is not used (%s); masked attention is slower.", fault)
            return None
    sinks = upload([6.0, 0.0, 3.0, 5.0], device, dtype)
    return FlashKernel(takes_sinks=_fault(Scoring(sinks=sinks), device, dtype) is None)


def _fault(scoring: Scoring, device: torch.device, dtype: torch.dtype) -> str | None:
    generations, cache = [Generation(index, []) for index in range(3)], KVCache()
    cache.arrange([Span([generation], 320) for generation in reversed(generations)], {})
    random = np.random.default_rng(0)
    keys, values, query = (upload(random.normal(size=(2, 1024, 64)), device, dtype) for _ in range(3))
    for counts in ((1, 1, 1), (7, 1, 40)):
        feeds = side_by_side(zip(generations, (300, 0, 90), counts, strict=True))
        arguments = query.view(-1, 4, 64)[: sum(counts)], keys, values, scoring
        expected = MaskedKernel(device).prepare(cache, feeds)(*arguments)
        try:
            if not agrees(FlashKernel().prepare(cache, feeds)(*arguments).float(), expected, 0.02):
                return "it differs from masked attention"
        except (RuntimeError, TypeError, AttributeError) as error:
            return first_line(error)
    return None
