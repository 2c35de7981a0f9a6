"""The packed engine with its decode steps compiled, together with their edits and recording."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException

from stepstore.errors import StepstoreError, first_line
from stepstore.extraction.attention.kernel import Kernel, Pass, compiled_pass
from stepstore.extraction.engines.packed import PackedEngine
from stepstore.extraction.generations.generation import Feed
from stepstore.extraction.hooks.model_hooks import ModelHooks
from stepstore.extraction.hooks.recorder import Captured
from stepstore.extraction.model.devices import upload
from stepstore.extraction.model.loading import is_out_of_memory


def can_compile_exactly(device: torch.device, dtype: torch.dtype) -> bool:
    """Tell whether compiling keeps the model's rounding. Before torch 2.13, the CPU compiler skips it in 16 bits."""
    return device.type != "cpu" or dtype.itemsize > 2 or torch.__version__ >= "2.13"


class CompiledEngine(PackedEngine):
    """A packed engine whose decode steps run as one compiled graph. Attention runs outside the graph.

    Every step is padded to `batch_size` rows, so one graph serves the whole job. Each tensor that the graph touches
    keeps its address and is updated in place, as CUDA graphs require.
    """

    def __init__(self, module: Any, hooks: ModelHooks, kernel: Kernel, batch_size: int) -> None:
        super().__init__(module, hooks, kernel)
        self._inputs = torch.zeros(2, batch_size, dtype=torch.long, device=hooks.device)
        self._buffers = hooks.recorder.new_buffers(batch_size)
        self._operands = hooks.editor.operands_for([], batch_size, keep_idle=True)
        self._compiled_run: Any = None

    def _compile(self) -> Any:
        operands = [operand for at_site in self._operands.values() for _, operand in at_site]
        for tensor in (self._inputs, *self._buffers.values(), *operands):
            torch._dynamo.mark_static_address(tensor)
        torch.compiler.reset()  # A graph from an earlier run would ignore this run's hooks.
        # Fused kernels would skip the rounding between 16-bit operations, and compute on other values than we record.
        options: Any = {"emulate_precision_casts": True, "triton.cudagraphs": self._hooks.device.type == "cuda"}
        return torch.compile(self._run, dynamic=False, options=options)

    def _step(self, feeds: Sequence[Feed]) -> Captured:
        # A replay takes many steps in one pass, and would gain little. A search may have more rows than the graph.
        if any(feed.count > 1 for feed in feeds) or len(feeds) > self._inputs.shape[1]:
            return super()._step(feeds)
        self._compiled_run = self._compiled_run or self._compile()
        n_rows, hooks = self._inputs.shape[1], self._hooks
        idle = [0] * (n_rows - len(feeds))
        ids = [feed.generation.token_at(feed.start) for feed in feeds]
        self._inputs.copy_(upload([ids + idle, [feed.start for feed in feeds] + idle], hooks.device))
        for place, fresh in hooks.editor.operands_for(feeds, n_rows, keep_idle=True).items():
            for (_, operand), (_, values) in zip(self._operands[place], fresh, strict=True):
                operand.copy_(values)
        hooks.editor.operands = self._operands
        hooks.recorder.begin(self._buffers)
        torch.compiler.cudagraph_mark_step_begin()
        previous = compiled_pass.set(Pass(self._cache, self._kernel, feeds, self._layers, is_prefill=False))
        try:
            logits = self._compiled_run(self._inputs)
        except TorchDynamoException as error:
            if is_out_of_memory(error):
                raise
            raise StepstoreError(
                f"Compiling failed ({first_line(error)}); leave out `Compute(compile=True)`."
            ) from error
        finally:
            compiled_pass.reset(previous)
        return {name: values[: len(feeds)] for name, values in {**self._buffers, "logits": logits}.items()}
