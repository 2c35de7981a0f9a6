"""A decode step's attention on a CPU, as two sparse products over the whole batch.

torch's CPU attention multiplies tiny matrices here, which takes two to three times as long as reading the keys. It also
needs a call for each group of texts of similar length.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stepstore.extraction.attention.kernel import Attend, Kernel, Scoring
from stepstore.extraction.attention.kv_cache import KVCache, joined_ranges
from stepstore.extraction.attention.masked import MaskedKernel
from stepstore.extraction.generations.generation import Feed
from stepstore.extraction.model.devices import CPU


class SparseKernel(Kernel):
    """Scores each query against its own keys and no others. Feeds of several positions use masked attention."""

    builds_masks = True
    key_dtype = torch.float32  # The sampled product has no 16-bit version.

    def __init__(self, dtype: torch.dtype) -> None:
        self.cache_overhead = (self.key_dtype.itemsize + dtype.itemsize) / (2 * dtype.itemsize)
        # At the first sparse matrix, torch warns that these are in beta, and that their indices are not checked.
        with warnings.catch_warnings(action="ignore"):
            torch.sparse_csr_tensor([0, 1], [0], [0.0], (1, 1), check_invariants=False)

    def prepare(self, cache: KVCache, feeds: Sequence[Feed]) -> Attend:
        if any(feed.count > 1 for feed in feeds):
            return MaskedKernel(CPU).prepare(cache, feeds)
        starts = np.array([cache.start[feed.generation] for feed in feeds])
        return _SparsePass(starts, np.array([feed.stop for feed in feeds])).attend


@dataclass(frozen=True)
class _Pattern:
    """Which keys each query sees, as a sparse matrix with a row for each query and a column for each cached key.

    The rows are ordered by key head, then by text, and then by the heads that share those keys.
    """

    matrix: Tensor
    row_starts: Tensor
    rows: Tensor
    columns: Tensor


class _SparsePass:
    """The attention of one decode step. Each pattern is built once, and used by all layers that it suits."""

    def __init__(self, starts: np.ndarray, n_keys: np.ndarray) -> None:
        self._starts, self._n_keys = starts, n_keys
        self._patterns: dict[tuple[int, int, int, int | None], _Pattern] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        n_texts, n_heads, width = query.shape
        n_key_heads, cache_size, _ = keys.shape
        layout = n_key_heads, n_heads // n_key_heads, cache_size, scoring.window
        if layout not in self._patterns:
            self._patterns[layout] = self._pattern(*layout)
        pattern = self._patterns[layout]
        queries = query.unflatten(1, (n_key_heads, -1)).transpose(0, 1).reshape(-1, width).float()
        scale = scoring.scale or width**-0.5
        scores = torch.sparse.sampled_addmm(pattern.matrix, queries, keys.flatten(0, 1).T, beta=0, alpha=scale).values()
        if scoring.softcap is not None:
            scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
        highest = torch.segment_reduce(scores, "max", offsets=pattern.row_starts, unsafe=True)
        weights = scores.sub_(highest.index_select(0, pattern.rows)).exp_()
        totals = torch.segment_reduce(weights, "sum", offsets=pattern.row_starts, unsafe=True)
        if scoring.sinks is not None:
            sinks = scoring.sinks.view(n_key_heads, 1, -1).expand(-1, n_texts, -1)
            totals += (sinks.flatten() - highest).exp()
        output = F.embedding_bag(
            pattern.columns,
            values.flatten(0, 1),
            pattern.row_starts,
            mode="sum",
            per_sample_weights=weights.div_(totals.index_select(0, pattern.rows)).to(values.dtype),
            include_last_offset=True,
        )
        return output.view(n_key_heads, n_texts, -1).transpose(0, 1).reshape(n_texts, n_heads, -1)

    def _pattern(self, n_key_heads: int, heads_per_key: int, cache_size: int, window: int | None) -> _Pattern:
        n_visible = self._n_keys if window is None else np.minimum(self._n_keys, window)
        first_visible = self._starts + self._n_keys - n_visible
        counts = np.repeat(n_visible, heads_per_key)
        within_head = joined_ranges(np.repeat(first_visible, heads_per_key), counts)
        columns = torch.from_numpy(np.add.outer(np.arange(n_key_heads) * cache_size, within_head).reshape(-1))
        counts = np.tile(counts, n_key_heads)
        row_starts = torch.from_numpy(np.concatenate([[0], counts.cumsum()]))
        shape = len(counts), n_key_heads * cache_size
        zeros = torch.zeros(len(columns), dtype=torch.float32)
        matrix = torch.sparse_csr_tensor(row_starts, columns, zeros, shape, check_invariants=False)
        return _Pattern(matrix, row_starts, torch.from_numpy(np.repeat(np.arange(len(counts)), counts)), columns)
