"""A loaded model, checked and ready to generate."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import cached_property
from typing import Any

import torch

from stepstore.allocator import keep_freed_memory
from stepstore.errors import StepstoreError, first_line
from stepstore.extraction.attention.flash import working_flash_kernel
from stepstore.extraction.attention.kernel import Kernel
from stepstore.extraction.attention.masked import MaskedKernel
from stepstore.extraction.attention.measuring import MeasuringKernel
from stepstore.extraction.attention.sparse import SparseKernel
from stepstore.extraction.engines.base import Engine
from stepstore.extraction.engines.compiled import CompiledEngine, can_compile_exactly
from stepstore.extraction.engines.packed import PackedEngine, attention_windows
from stepstore.extraction.engines.padded import PaddedEngine
from stepstore.extraction.generations.generation import Generation
from stepstore.extraction.hooks.model_hooks import ModelHooks
from stepstore.extraction.model import configs, loading, onednn
from stepstore.extraction.model.adapters import changed_by_adapters, check_wrapper, unwrapped
from stepstore.extraction.model.anatomy import TRACE_TOKENS, find_anatomy, is_adapted, trace_forward, unsupported
from stepstore.extraction.model.devices import chosen_attention_backends, device_of
from stepstore.extraction.model.fingerprint import buffers_digest, fingerprint
from stepstore.extraction.model.readout import Readout, agrees
from stepstore.extraction.model.summation import find_summation
from stepstore.extraction.model.threads import on_free_cores
from stepstore.extraction.options import ModelSpec, id_or_absolute_path
from stepstore.extraction.prompts.vocabulary import Vocabulary
from stepstore.messages import warn
from stepstore.store.format.attributes import Json, ModelIdentity
from stepstore.store.writing.weights import Weights

log = logging.getLogger("stepstore")


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Turn off dropout and gradients for the length of a `with` statement, and use our choice of attention backends."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        gpu = module.device if module.device.type == "cuda" else -1
        with torch.inference_mode(), torch.cuda.device(gpu), chosen_attention_backends():
            yield
    finally:
        for part, was_training in modes.items():
            part.training = was_training


class Model:
    """A transformers model together with all that we have found out about it.

    Creating one runs a few short forward passes. They find the modules to hook (`anatomy`), measure the weights that
    attribution needs (`readout`), and choose the fastest engine that reproduces a plain pass (`kernel`). A model that
    fails any of these checks is refused.
    """

    def __init__(self, module: Any, tokenizer: Any, spec: ModelSpec | None = None) -> None:
        """Give `spec` only if we loaded the module ourselves. On a CPU, oneDNN's copies then replace its weights."""
        wrapper, self.module, self.tokenizer = module, unwrapped(module), tokenizer
        module, config = self.module, self.module.config.get_text_config()
        self.device = device_of(module)
        if not hasattr(module, "get_output_embeddings") or module.get_output_embeddings() is None:
            raise StepstoreError(f"{type(module).__name__} gives no logits; load it with AutoModelForCausalLM.")
        self.end_tokens = find_end_tokens(module, tokenizer)
        weights_hash = fingerprint(module)  # This must come before packing, which frees the plain weights.
        self._is_rounded = bool(_quantization(module)) or module.dtype != torch.float32
        if _quantization(module) == "8bit":
            warn("In 8 bits a prompt's values depend on the others in its batch; pass --batch-size 1 to avoid that.")
        with evaluating(module):
            self._trace = trace_forward(module, config.vocab_size)
            check_wrapper(wrapper, self._trace)
            self._corrections = configs.corrections(module, self._trace)
            self.anatomy = find_anatomy(module, self._trace)
            self.summation = find_summation(self.anatomy, self._trace)
            self.readout = Readout(self.anatomy, config, module.dtype)
            self.readout.check(self._trace, 0.05 if self._is_rounded else 1e-4)
            unpackable = changed_by_adapters(module)
            self._called = [part for part in self._trace.calls if part not in unpackable]
            if spec is not None:
                still_read = {self.anatomy.unembedding, *(layer.projection for layer in self.anatomy.layers)}
                still_read |= {part for part in module.modules() if is_adapted(part)}  # DoRA reads its base weight.
                still_read = {inner for part in still_read for inner in part.modules()}
                onednn.pack_in_place([part for part in self._called if part not in still_read])
            with configs.changed(module.config, self._corrections):
                self.kernel, scorings = self._choose_kernel()
        self.identity = ModelIdentity(
            **asdict(self.anatomy.sizes()),
            id=str(spec.id) if spec else id_or_absolute_path(module.config.name_or_path),
            revision=loading.cached_commit(spec) if spec else None,
            adapter=None if spec is None or spec.adapter is None else str(spec.adapter),
            dtype=str(module.dtype).removeprefix("torch."),
            quantize=_quantization(module),
            architecture=module.config.model_type,
            fingerprint=weights_hash,
            buffers=buffers_digest(module),
            config=configs.arithmetic_entries(module.config),
            attention=scorings,
            vocab=self._trace.logits.shape[1],
            end_tokens=self.end_tokens,
        )

    def _choose_kernel(self) -> tuple[Kernel | None, list[Json]]:
        """Return the fastest kernel with which the packed engine reproduces a plain pass, or None if none does.

        With a kernel, also return how each layer scores its queries and keys, and add their widths to the anatomy.
        """
        hooks = ModelHooks(self.anatomy, self.device)
        for kernel in self._kernels() if attention_windows(self.module.config) else ():
            measuring = MeasuringKernel(kernel)
            if not (fault := self._fault(PackedEngine(self.module, hooks, measuring))):
                self.anatomy = measuring.with_widths(self.anatomy)
                return kernel, measuring.scorings
            log.info("%s is not used, since with it decoding %s.", type(kernel).__name__, fault)
        if fault := self._fault(PaddedEngine(self.module, hooks)):
            raise unsupported(f"batched, cached decoding {fault}")
        return None, []

    def _kernels(self) -> Iterator[Kernel]:
        """Yield the kernels that may suit the device, the fastest first."""
        if flash := working_flash_kernel(self.device, self.module.dtype):
            yield flash
        if self.device.type == "cpu":
            yield SparseKernel(self.module.dtype)
        yield MaskedKernel(self.device)

    def _fault(self, engine: Engine) -> str | None:
        """Decode two steps of two short texts, and say how that went wrong. Return None if it matched the trace."""
        ids = self._trace.ids
        generations = [Generation(0, ids[:n], forced=ids[n:]) for n in (3, TRACE_TOKENS - 2)]
        try:
            with engine.running():
                engine.admit(generations)
                for _ in range(2):
                    logits = engine.advance([1, 1])["logits"].float().cpu()
                    expected = self._trace.logits[[generation.position for generation in engine.active]]
                    if not agrees(logits, expected, 0.15 if self._is_rounded else 1e-3):
                        return "differs from a plain forward pass"
                    for generation in generations:
                        generation.tokens.append(ids[generation.position + 1])
        except Exception as error:  # A model that the engine does not suit may fail anywhere, with any error.
            if loading.is_out_of_memory(error):
                raise StepstoreError(
                    "The model leaves no memory to run in; pass --device auto or --quantize."
                ) from error
            return f"fails ({first_line(error)})"
        return None

    def engine(self, hooks: ModelHooks, *, compiled_rows: int | None = None) -> Engine:
        """Return a new engine for one decode loop. With `compiled_rows`, compile it for that batch if possible."""
        if self.kernel is None:
            if compiled_rows:
                warn("--compile has no effect on this model, which runs in padded batches.")
            return PaddedEngine(self.module, hooks)
        if compiled_rows and not hooks.can_compile:
            warn("--compile has no effect with the sites query and key, or with an Apply edit.")
            compiled_rows = None
        if compiled_rows and can_compile_exactly(self.device, self.module.dtype):
            return CompiledEngine(self.module, hooks, self.kernel, compiled_rows)
        if compiled_rows:
            log.warning("Going on without --compile, which in 16 bits on a CPU is exact only from torch 2.13 on.")
        return PackedEngine(self.module, hooks, self.kernel)

    @contextmanager
    def generating(self, *, is_compiled: bool = False) -> Iterator[None]:
        """Put the model into the state for generating, for the length of a `with` statement."""
        keep_freed_memory()
        adapts_threads = self.device.type == "cpu" and not is_compiled  # A graph is compiled for one number of threads.
        with (
            evaluating(self.module),
            on_free_cores(self.module) if adapts_threads else nullcontext(),
            onednn.packed(self._called),
            configs.changed(self.module.config, self._corrections),
        ):
            yield

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.tokenizer, self.identity.vocab)

    def weights(self) -> Weights:
        return self.readout.weights(self.identity, self.tokenizer)


def find_end_tokens(module: Any, tokenizer: Any) -> list[int]:
    """Return the tokens that end a generation according to the checkpoint, with the tokenizer's own end token first."""
    found = getattr(getattr(module, "generation_config", None), "eos_token_id", None)
    found = tokenizer.eos_token_id if found is None else found
    ids = [] if found is None else [found] if isinstance(found, int) else list(found)
    known = {token for token in ids if token < module.config.get_text_config().vocab_size}
    return sorted(known, key=lambda token: (token != tokenizer.eos_token_id, token))


def _quantization(module: Any) -> str | None:
    return next((bits for bits in ("4bit", "8bit") if getattr(module, f"is_loaded_in_{bits}", False)), None)
