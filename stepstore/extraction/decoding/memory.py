"""Dividing free memory between the batch, the KV cache and the writers."""

from collections import Counter

import torch

from stepstore.extraction.engines.base import heads_per_key
from stepstore.extraction.engines.runner import Model
from stepstore.extraction.model.devices import device_of, free_bytes
from stepstore.machine import capacity

_REPLAY_PASS_BYTES = 256 << 20
_BATCH_FRACTION, _REPLAY_FRACTION = 1 / 3, 1 / 8  # Each takes at most this fraction of the usable memory.
_COPIES_OF_LOGITS = 8  # Sampling needs this many float32 copies of a step's logits for a moment.
_COPIES_OF_A_STEP = 18  # One tile of 8 steps is being filled and one written, and the pass has its own buffers.
_KEPT_STREAMS, _KEPT_HIDDEN = 16, 4  # Autograd keeps about this many vectors of each width for a layer and position.
_COPIES_OF_EFFECTS = 4


class MemoryPlan:
    """Chooses the batch size and the size of the KV cache from the memory that is free now.

    `step_values` is the number of values that the job records at each step.
    """

    def __init__(self, model: Model, step_values: int) -> None:
        self._model = model
        self._step_bytes = step_values * model.anatomy.dtype.itemsize
        self._logit_bytes = 4 * model.identity.vocab
        self._row_bytes = _COPIES_OF_LOGITS * self._logit_bytes + _COPIES_OF_A_STEP * self._step_bytes
        self._token_bytes = _cache_bytes_per_token(model)
        # The host keeps more in reserve. The writers need its memory too, and it cannot recover from running out.
        self._usable = {
            device: free_bytes(device) * (0.8 if device.type == "cuda" else 0.6)
            for device in {model.device, *self._token_bytes}
        }

    def batch_size(self) -> int:
        """Return the largest useful batch. The texts' lengths play no part, since the scheduler adapts to those."""
        largest = 1024 if self._model.device.type == "cuda" else 64
        fitting = min(largest, _BATCH_FRACTION * self._usable[self._model.device] / self._row_bytes)
        return 1 << (max(1, int(fitting)).bit_length() - 1)

    def cache_tokens(self, batch_size: int) -> int:
        """Return how many tokens the KV cache may hold. If the model is split over GPUs, the fullest one decides."""
        usable, first = dict(self._usable), self._model.device
        # The cache gets at least half of the memory, even if the user has asked for a larger batch than fits.
        usable[first] -= min(usable[first] / 2, batch_size * self._row_bytes)
        return int(min(usable[device] / n_bytes for device, n_bytes in self._token_bytes.items()))

    def replay_rows(self) -> int:
        """Return how many steps one pass of a replay may take, over all its generations."""
        # The recorder and the sink each hold a step. Its logits exist raw, as float32, and as log-probabilities.
        step_bytes = 2 * self._step_bytes + 3 * self._logit_bytes
        return int(self._pass_bytes() // step_bytes)

    def gradient_rows(self, n_effects: int) -> tuple[int, int]:
        """Return how many positions a backward pass should take, and up to how many it can keep all activations."""
        anatomy = self._model.anatomy
        hidden = sum(layer.neurons or 4 * anatomy.width for layer in anatomy.layers)
        n_values = _KEPT_STREAMS * anatomy.width * len(anatomy.layers) + _KEPT_HIDDEN * hidden
        row_bytes = n_values * anatomy.dtype.itemsize + _COPIES_OF_EFFECTS * 4 * n_effects
        most = int(_BATCH_FRACTION * sum(self._usable.values()) // row_bytes)
        return min(most, 16_384 if self._model.device.type == "cuda" else 1024), most

    def gradient_logit_rows(self) -> int:
        """Return how many positions get their logits at once in a backward pass."""
        return int(self._pass_bytes() // (4 * self._logit_bytes))

    def _pass_bytes(self) -> float:
        """Return how much memory the results of one pass over known texts may take."""
        most = _REPLAY_PASS_BYTES * (16 if self._model.device.type == "cuda" else 1)
        return min(most, _REPLAY_FRACTION * self._usable[self._model.device])

    def is_mostly_cache(self, n_generations: int, n_cached: int) -> bool:
        """Tell whether a batch needs more memory for its KV cache than for its logits and recorded steps."""
        return n_cached * self._token_bytes.total() > n_generations * self._row_bytes


def _cache_bytes_per_token(model: Model) -> Counter[torch.device]:
    n_sharing, itemsize = heads_per_key(model.module.config), model.module.dtype.itemsize
    by_device: Counter[torch.device] = Counter()
    for layer in model.anatomy.layers:
        by_device[device_of(layer.module)] += 2 * layer.head_units // n_sharing * itemsize
    return by_device


def writer_pool_size(tile_bytes: int, tiles_at_once: int) -> tuple[int, int]:
    """Return how many writer threads to start, and how many tiles may wait for them in host memory.

    A whole batch completes its tiles in the same step. If all of them can wait, the GPU goes on at once.
    """
    threads = min(32, max(2, capacity.usable_cores()))  # Use at least two, since one may be waiting for the disk.
    # torch rounds pinned memory up to a power of two, which can double a tile's size.
    affordable = capacity.free_memory() // 4 // (2 * tile_bytes + 1)
    backlog = max(1, min(affordable, threads + tiles_at_once))
    return min(threads, backlog), backlog
