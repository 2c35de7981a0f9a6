"""The packed engine with each whole decode step as one CUDA graph, so that the GPU does not wait for Python."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from stepstore.errors import first_line
from stepstore.extraction.attention.flash import FlashKernel, FlashPass
from stepstore.extraction.attention.kernel import Pass
from stepstore.extraction.attention.kv_cache import SCRATCH, Indices
from stepstore.extraction.engines.packed import PackedEngine
from stepstore.extraction.generations.generation import Feed
from stepstore.extraction.hooks.model_hooks import ModelHooks
from stepstore.extraction.hooks.recorder import Captured
from stepstore.extraction.model.devices import allocate, bucket, upload
from stepstore.extraction.model.loading import is_out_of_memory

_FEWEST_KEYS = 512  # Rounding up the longest text costs flash attention little, and it saves many captures.


class GraphedEngine(PackedEngine):
    """Captures the kernels of a decode step, with its attention, edits and recording, and then replays them.

    A graph has fixed shapes and addresses. So a step is padded to one of a few sizes, each with a graph of its own,
    and every tensor that the graphs touch is updated in place.
    """

    def __init__(self, module: Any, hooks: ModelHooks, most_rows: int) -> None:
        super().__init__(module, hooks, FlashKernel())
        self._most_rows = most_rows
        # For each row this has the token's id, its position in its text, and the start of the text's segment.
        self._inputs = allocate((3, most_rows), torch.long, hooks.device)
        self._buffers = hooks.recorder.new_buffers(most_rows)
        self._operands = hooks.editor.operands_for([], most_rows, keep_idle=True)
        self._graphs: dict[tuple[int, int], torch.cuda.CUDAGraph] = {}
        self._captured_cache_size = 0

    def _step(self, feeds: Sequence[Feed]) -> Captured:
        # A replay takes many steps in one pass, and would gain little. A search may have more rows than the buffers.
        if feeds[-1].rows.stop > len(feeds) or len(feeds) > self._most_rows:
            return super()._step(feeds)
        n_rows = min(bucket(len(feeds)), self._most_rows)
        most_keys = bucket(max(feed.start for feed in feeds) + 1, _FEWEST_KEYS, per_doubling=1)
        self._load(feeds, n_rows)
        if self._cache.size != self._captured_cache_size:  # The cache has grown, and so it has moved.
            self._graphs, self._captured_cache_size = {}, self._cache.size
        if graph := self._graphs.get((n_rows, most_keys)):
            graph.replay()
        else:
            self._graphs[n_rows, most_keys] = self._run_and_capture(lambda: self._padded_step(n_rows, most_keys))
        return {name: values[: len(feeds)] for name, values in self._buffers.items()}

    def _load(self, feeds: Sequence[Feed], n_rows: int) -> None:
        """Copy a step's inputs to where the graphs read them. A padding row is a text of one token."""
        inputs = np.zeros((3, n_rows), np.int64)
        inputs[2] = SCRATCH
        inputs[0, : len(feeds)] = [feed.generation.token_at(feed.start) for feed in feeds]
        inputs[1, : len(feeds)] = [feed.start for feed in feeds]
        inputs[2, : len(feeds)] = [self._cache.start[feed.generation] for feed in feeds]
        self._inputs[:, :n_rows].copy_(upload(inputs, self._hooks.device))
        for place, fresh in self._hooks.editor.operands_for(feeds, n_rows, keep_idle=True).items():
            for (_, operand), (_, values) in zip(self._operands[place], fresh, strict=True):
                operand[:n_rows].copy_(values)

    def _padded_step(self, n_rows: int, most_keys: int) -> None:
        """Run one step from the loaded inputs into the buffers. It uses no value of the host, so it can be captured."""
        hooks, inputs = self._hooks, self._inputs[:, :n_rows]
        hooks.recorder.begin({name: values[:n_rows] for name, values in self._buffers.items()})
        hooks.editor.operands = {
            place: [(kind, operand[:n_rows]) for kind, operand in at_place]
            for place, at_place in self._operands.items()
        }
        _, positions, starts = inputs
        flash = FlashPass.of_single_queries(starts, positions + 1, most_keys)
        attention = Pass(self._cache, flash.attend, Indices(starts + positions), self._layers, is_prefill=False)
        logits = self._run(inputs[:2], attention)
        if "logits" not in self._buffers:
            self._buffers["logits"] = allocate((self._most_rows, logits.shape[1]), logits.dtype, logits.device)
        self._buffers["logits"][:n_rows].copy_(logits)

    def _run_and_capture(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Capturing runs no kernel. So the step is first run as usual, which also loads all that it needs."""
        graph = torch.cuda.CUDAGraph()
        # Only one graph runs at a time, so all can use the same memory for their temporaries.
        pool = next((other.pool() for other in self._graphs.values()), None)
        with _on_capture_stream(self._hooks.device):
            step()
            # In the default mode, a writer thread that waits for its tile would break the capture.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        return graph


_capture_streams: dict[torch.device, torch.cuda.Stream] = {}


@contextmanager
def _on_capture_stream(device: torch.device) -> Iterator[None]:
    """CUDA cannot capture the default stream. One stream serves all graphs, as cuBLAS keeps memory for each stream."""
    if device not in _capture_streams:
        _capture_streams[device] = torch.cuda.Stream(device)
    stream, usual = _capture_streams[device], torch.cuda.current_stream(device)
    stream.wait_stream(usual)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        usual.wait_stream(stream)


def first_wait(run: Callable[[], object]) -> str | None:
    """Run some passes, and return torch's complaint if one waits for the GPU. Such a pass cannot be captured."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return first_line(error)
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return None


def has_foreign_hooks(module: Any) -> bool:
    """Tell whether the user has hooked the model. A graph would not call those hooks again."""
    hooks = [
        hook for part in module.modules() for hook in (*part._forward_hooks.values(), *part._forward_pre_hooks.values())
    ]
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
