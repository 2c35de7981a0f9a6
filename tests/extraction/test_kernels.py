"""The attention kernels alone, with wide heads and long keys, against NumPy."""

import numpy as np
import pytest
import torch

from stepstore.extraction.attention.flash import FlashKernel
from stepstore.extraction.attention.kernel import Scoring
from stepstore.extraction.attention.kv_cache import KVCache, Span
from stepstore.extraction.attention.sparse import SparseKernel
from stepstore.extraction.generations.generation import Generation, side_by_side


def largest_error(kernel, device, dtype, counts, window=None, has_sinks=False, softcap=None):
    """Attend for three texts, and return the largest relative error of any token."""
    random, cache, generations = np.random.default_rng(0), KVCache(), [Generation(i, []) for i in range(3)]
    cache.arrange([Span([generation], 3200) for generation in reversed(generations)], {})
    feeds = side_by_side(zip(generations, (3000, 0, 600), counts, strict=True))
    shapes = (sum(counts), 8, 128), (2, 9601, 128), (2, 9601, 128), (8,)
    given = [torch.from_numpy(random.standard_normal(shape, np.float32)).to(dtype) for shape in shapes]
    given[3] = 2 * given[3] + 6  # Sinks of this size take much of the attention.
    query, keys, values, sinks = (tensor.to(device) for tensor in given)
    scoring = Scoring(window, 0.15, softcap, sinks if has_sinks else None)
    found = kernel.prepare(cache, feeds)(query, keys.to(kernel.key_dtype or dtype), values, scoring)
    found, errors = found.float().cpu().numpy(), []
    query, keys, values, sinks = (tensor.double().numpy() for tensor in given)
    for feed in feeds:
        start = cache.start[feed.generation]
        for row, stop in enumerate(range(feed.start + 1, feed.stop + 1), feed.offset):
            visible = slice(start + max(0, stop - (window or stop)), start + stop)
            scores = 0.15 * query[row].reshape(2, 4, 128) @ keys[:, visible].mT
            weights = np.exp(scores if softcap is None else softcap * np.tanh(scores / softcap))
            total = weights.sum(-1, keepdims=True) + has_sinks * np.exp(sinks).reshape(2, 4, 1)
            expected = (weights / total @ values[:, visible]).reshape(8, 128)
            errors.append(np.linalg.norm(found[row] - expected) / np.linalg.norm(expected))
    return np.max(errors)


@pytest.mark.parametrize("counts", [(1, 1, 1), (130, 1, 37)], ids=["decoding", "prefill"])
@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (300, False), (None, True), (300, True)])
def test_flash_attention(gpu, counts, window, has_sinks):
    with gpu():
        assert largest_error(FlashKernel(), "cuda", torch.bfloat16, counts, window, has_sinks) < 0.01


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01), (torch.half, 0.002)])
@pytest.mark.parametrize("options", [{}, {"window": 300, "has_sinks": True}, {"softcap": 1.5}], ids=str)
def test_sparse_attention(dtype, tolerance, options):
    assert largest_error(SparseKernel(dtype), "cpu", dtype, (1, 1, 1), **options) < tolerance
