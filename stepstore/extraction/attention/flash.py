"""PyTorch's variable-length flash attention, for 16-bit models on CUDA."""

import logging
from collections.abc import Sequence
from functools import partial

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

    def prepare(self, cache: KVCache, feeds: Sequence[Feed]) -> Attend:
        key_starts = [cache.start[feed.generation] for feed in feeds]
        bounds = (
            [*(feed.offset for feed in feeds), feeds[-1].rows.stop],
            [*key_starts, key_starts[-1] + feeds[-1].stop],
            [feed.stop for feed in feeds],
        )
        # These two only size the CUDA launch grid, so they may be rounded up. Exactly one query takes a faster path.
        most_queries, most_keys = max(feed.count for feed in feeds), bucket(max(feed.stop for feed in feeds))
        most_queries = 1 if most_queries == 1 else bucket(most_queries, 128)
        return partial(_attend, [Indices(np.array(each, np.int32)) for each in bounds], most_queries, most_keys)


def _attend(
    bounds: list[Indices],
    most_queries: int,
    most_keys: int,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scoring: Scoring,
) -> Tensor:
    if scoring.softcap is not None or scoring.sinks is not None:
        raise ValueError("flash attention has no soft cap and no sinks")
    query_starts, key_starts, n_keys = (each.on(query.device) for each in bounds)
    window = {} if scoring.window is None else {"window_size_left": scoring.window - 1, "window_size_right": 0}
    # This is the operator behind torch's `varlen_attn`, which in torch 2.11 cannot be told `seqused_k`.
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query.contiguous(),
        keys.transpose(0, 1),
        values.transpose(0, 1),
        query_starts,
        key_starts,
        most_queries,
        most_keys,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scoring.scale,
        seqused_k=n_keys,
        **window,
    )[0]
    return output


def flash_attention_works(device: torch.device, dtype: torch.dtype) -> bool:
    """Try the operator against masked attention. It is private, and some GPUs and builds of torch lack it."""
    if device.type != "cuda" or dtype.itemsize != 2:
        return False
    generations, cache = [Generation(index, []) for index in range(3)], KVCache()
    cache.arrange([Span([generation], 320) for generation in reversed(generations)], {})
    random = np.random.default_rng(0)
    keys, values, query = (upload(random.normal(size=(2, 1024, 64)), device, dtype) for _ in range(3))
    for counts in ((1, 1, 1), (7, 1, 40)):
        feeds = side_by_side(zip(generations, (300, 0, 90), counts, strict=True))
        for scoring in (Scoring(), Scoring(window=5, scale=0.2)):
            arguments = query.view(-1, 4, 64)[: sum(counts)], keys, values, scoring
            expected = MaskedKernel(device).prepare(cache, feeds)(*arguments)
            try:
                if not agrees(FlashKernel().prepare(cache, feeds)(*arguments).float(), expected, 0.02):
                    raise RuntimeError("it differs from masked attention")
            except (RuntimeError, TypeError, AttributeError) as error:
                log.warning("Flash attention is not used (%s); masked attention is slower.", first_line(error))
                return False
    return True
