"""A loaded model, checked and ready to generate."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import cached_property
from typing import Any

import torch

from stepstore.errors import StepstoreError
from stepstore.extraction.attention.flash import working_flash_kernel
from stepstore.extraction.attention.kernel import Kernel
from stepstore.extraction.attention.masked import MaskedKernel
from stepstore.extraction.attention.measuring import MeasuringKernel
from stepstore.extraction.attention.sparse import SparseKernel
from stepstore.extraction.engines.base import Engine
from stepstore.extraction.engines.compiled import CompiledEngine, can_compile_exactly
from stepstore.extraction.engines.packed import PackedEngine, attention_windows
from stepstore.extraction.engines.padded import FASTEST_FIRST, Abilities, PaddedEngine
from stepstore.extraction.engines.rerunning import skipping
from stepstore.extraction.engines.trial import try_engine
from stepstore.extraction.hooks.model_hooks import ModelHooks
from stepstore.extraction.model import configs, loading, onednn
from stepstore.extraction.model.adapters import changed_by_adapters, check_wrapper, unwrapped
from stepstore.extraction.model.anatomy import find_anatomy, is_adapted, plain_logits, trace_forward, unsupported
from stepstore.extraction.model.devices import chosen_attention_backends, device_of
from stepstore.extraction.model.fingerprint import (
    buffers_digest,
    fingerprint,
    hooks_digest,
    signs_of_change,
    vocabulary_digest,
)
from stepstore.extraction.model.quantised import unrounded_activations
from stepstore.extraction.model.readout import Readout, agrees
from stepstore.extraction.model.summation import find_summation
from stepstore.extraction.model.threads import on_free_cores
from stepstore.extraction.options import ModelSpec, id_or_absolute_path
from stepstore.extraction.prompts.vocabulary import Vocabulary
from stepstore.machine.allocator import keep_freed_memory
from stepstore.messages.notes import warn
from stepstore.store.format.attributes import Json, ModelIdentity
from stepstore.store.writing.weights import Weights

log = logging.getLogger("stepstore")


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Turn off dropout and gradients for the length of a `with` statement, and choose how the model computes."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        gpu = module.device if module.device.type == "cuda" else -1
        with torch.inference_mode(), torch.cuda.device(gpu), chosen_attention_backends(), unrounded_activations(module):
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
        self._tolerance = 0.15 if self._is_rounded else 1e-3
        # An 8-bit model whose activations are rounded computes other values, so it must have another identity.
        arithmetic = "-unrounded" if _quantization(module) == "8bit" else ""
        with evaluating(module):
            self._trace = trace_forward(module, config.vocab_size)
            check_wrapper(wrapper, self._trace)
            hooks_hash = hooks_digest(module, self._trace.ids)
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
                self.abilities = Abilities() if self.kernel else self._find_abilities()
        self._entries = {0: 0}
        self.identity = ModelIdentity(
            **asdict(self.anatomy.sizes()),
            id=str(spec.id) if spec else id_or_absolute_path(module.config.name_or_path),
            revision=loading.cached_commit(spec) if spec else None,
            adapter=None if spec is None or spec.adapter is None else str(spec.adapter),
            dtype=str(module.dtype).removeprefix("torch."),
            quantize=_quantization(module),
            architecture=module.config.model_type,
            fingerprint=weights_hash,
            buffers=buffers_digest(module) + hooks_hash + arithmetic,
            vocabulary=vocabulary_digest(tokenizer, self._trace.logits.shape[1]),
            config=configs.arithmetic_entries(module.config),
            attention=scorings,
            vocab=self._trace.logits.shape[1],
            end_tokens=self.end_tokens,
        )
        self._wrapper, self._state = wrapper, None if spec else self._users_state()

    def refreshed(self) -> "Model":
        """Return this model, or check it anew if it is a user's own that they may have changed since."""
        is_unchanged = self._state is None or self._state == self._users_state()
        return self if is_unchanged else Model(self._wrapper, self.tokenizer)

    def _users_state(self) -> list[object]:
        module = self.module
        settings = configs.arithmetic_entries(module.config), find_end_tokens(module, self.tokenizer)
        with evaluating(module):
            return [*signs_of_change(module), *settings, len(self.tokenizer), hooks_digest(module, self._trace.ids)]

    def _choose_kernel(self) -> tuple[Kernel | None, list[Json]]:
        """Return the fastest kernel with which the packed engine reproduces a plain pass, or None if none does.

        With a kernel, also return how each layer scores its queries and keys, and add their widths to the anatomy.
        """
        hooks = ModelHooks(self.anatomy, self.device)
        for kernel in self._kernels() if attention_windows(self.module.config) else ():
            measuring = MeasuringKernel(kernel)
            trial = try_engine(PackedEngine(self.module, hooks, measuring), self._trace)
            if trial.error <= self._tolerance:
                self.anatomy = measuring.with_widths(self.anatomy)
                return kernel, measuring.scorings
            log.info("%s is not used, since with it decoding %s.", type(kernel).__name__, trial.fault)
        return None, []

    def _find_abilities(self) -> Abilities:
        """Return the fastest way of feeding the padded engine that is right."""
        hooks = ModelHooks(self.anatomy, self.device)
        plain = try_engine(PaddedEngine(self.module, hooks, FASTEST_FIRST[-1]), self._trace, alone=True)
        # A lost state can hide within the tolerance of 16 bits, so the measure is how much plain decoding rounds.
        tolerance = min(self._tolerance, 4 * plain.error + self._tolerance / 30)
        trial = plain
        for abilities in FASTEST_FIRST if plain.error <= self._tolerance else ():
            trial = try_engine(PaddedEngine(self.module, hooks, abilities), self._trace)
            if trial.error <= (self._tolerance if abilities == FASTEST_FIRST[-1] else tolerance):
                return abilities
            log.info("With %s decoding %s, so a slower way is tried.", abilities, trial.fault)
        raise unsupported(f"batched, cached decoding {trial.fault}")

    def _kernels(self) -> Iterator[Kernel]:
        """Yield the kernels that may suit the device, the fastest first."""
        if flash := working_flash_kernel(self.device, self.module.dtype):
            yield flash
        if self.device.type == "cpu":
            yield SparseKernel(self.module.dtype)
        yield MaskedKernel(self.device)

    def nearest_entry(self, layer: int) -> int:
        """Return the last layer, up to this one, at which a pass can begin if it is given the residual stream.

        Some layers take more than the stream from earlier ones, such as their keys.
        """
        if layer not in self._entries:
            self._entries[layer] = layer if self._can_enter_at(layer) else self.nearest_entry(layer - 1)
        return self._entries[layer]

    def _can_enter_at(self, layer: int) -> bool:
        skipped = self.anatomy.layers[:layer]
        leaving: Any = self._trace.calls[skipped[-1].module].output
        try:
            with skipping(skipped, lambda: leaving.to(self.device, copy=True)[None]):
                return agrees(plain_logits(self.module, self._trace.ids), self._trace.logits, self._tolerance)
        except Exception as error:  # A layer that misses something may fail with any error.
            if loading.is_out_of_memory(error):
                raise
            return False

    def engine(self, hooks: ModelHooks, *, compiled_rows: int | None = None) -> Engine:
        """Return a new engine for one decode loop. With `compiled_rows`, compile it for that batch if possible."""
        if self.kernel is None:
            if compiled_rows:
                warn("`Compute(compile=True)` has no effect on this model, which runs in padded batches.")
            return PaddedEngine(self.module, hooks, self.abilities)
        if compiled_rows and not hooks.can_compile:
            warn(
                "`Compute(compile=True)` has no effect with the sites query and key, with an Apply edit, or with "
                "`Recording(logprobs=False)`."
            )
            compiled_rows = None
        if compiled_rows and can_compile_exactly(self.device, self.module.dtype):
            return CompiledEngine(self.module, hooks, self.kernel, compiled_rows)
        if compiled_rows:
            log.warning("Going on without compiling, which in 16 bits on a CPU is exact only from torch 2.13 on.")
        return PackedEngine(self.module, hooks, self.kernel)

    @contextmanager
    def generating(self, *, is_compiled: bool = False, packs_weights: bool = True) -> Iterator[None]:
        """Put the model into the state for generating, for the length of a `with` statement.

        Packing the weights that are still plain pays off for small batches, and not for a backward pass.
        """
        keep_freed_memory()
        adapts_threads = self.device.type == "cpu" and not is_compiled  # A graph is compiled for one number of threads.
        with (
            evaluating(self.module),
            on_free_cores(self.module) if adapts_threads else nullcontext(),
            onednn.packed(self._called if packs_weights else ()),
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
