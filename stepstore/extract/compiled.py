"""The packed engine with decode steps of one fixed shape, compiled with their edits and capture."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepstore.extract.attention import Pass, Span
from stepstore.extract.packed import PackedEngine
from stepstore.extract.tap import Captured, Feed, Tap


class CompiledEngine(PackedEngine):
    """Every tensor that the graph touches keeps its address, as CUDA graphs require, and is updated in place."""

    def __init__(self, module: Any, tap: Tap, batch_size: int, capacity: int) -> None:
        super().__init__(module, tap, batch_size, capacity)
        self._inputs = torch.zeros(2, batch_size, dtype=torch.long, device=tap.device)  # ids, positions
        self._buffers = tap.new_buffers(batch_size)
        self._operands = tap.new_operands([], batch_size, keep_idle=True)
        self._step: Any = None

    def _compile(self) -> None:
        operands = [operand for at_site in self._operands.values() for _, operand in at_site]
        for tensor in (self._inputs, *self._buffers.values(), *operands, *self._cache.tensors()):
            torch._dynamo.mark_static_address(tensor)
        torch.compiler.reset()  # a graph from an earlier run would ignore this run's hooks
        mode = "reduce-overhead" if self._tap.device.type == "cuda" else None
        self._step = torch.compile(self._static_step, mode=mode, dynamic=False)

    def _static_step(self) -> Tensor:
        ids, position = self._inputs[0], self._inputs[1]
        everything = slice(0, len(ids))
        spans = [Span(everything, self._cache.capacity, everything)]
        slot = torch.arange(len(ids), device=ids.device)
        return self._run(ids, position, Pass(self._cache, slot, position, spans, is_prefill=False))

    def advance(self, counts: Sequence[int]) -> Captured:
        if max(counts) > 1 or not self._cache.layers:  # a replay; or nothing has shown the cache's shape yet
            return super().advance(counts)
        if self._step is None:
            self._compile()
        n_active, n_slots = len(self.active), self._inputs.shape[1]
        # Idle slots compute position 0 of token 0, which the next prompt overwrites.
        inputs = [(g.fed(g.position, 1)[0], g.position) for g in self.active] + [(0, 0)] * (n_slots - n_active)
        self._inputs.copy_(torch.tensor(inputs).T)
        feeds = [Feed(generation, generation.position, 1, slot) for slot, generation in enumerate(self.active)]
        for place, fresh in self._tap.new_operands(feeds, n_slots, keep_idle=True).items():
            for (_, operand), (_, values) in zip(self._operands[place], fresh, strict=True):
                operand.copy_(values)
        if "edit" in self._buffers:
            self._buffers["edit"].zero_()
        self._tap.buffers, self._tap.operands = self._buffers, self._operands
        torch.compiler.cudagraph_mark_step_begin()
        logits = self._step()
        return {name: values[:n_active].clone() for name, values in {**self._buffers, "logits": logits}.items()}
