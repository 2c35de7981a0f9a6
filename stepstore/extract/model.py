"""A loaded model whose sites are known and checked."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from stepstore.errors import StepstoreError, first_line
from stepstore.extract import loading, prepack
from stepstore.extract.anatomy import PROBE_TOKENS, find_anatomy, is_adapted, trace_forward, unsupported
from stepstore.extract.compiled import CompiledEngine
from stepstore.extract.engine import Engine
from stepstore.extract.fingerprint import fingerprint
from stepstore.extract.generation import Generation
from stepstore.extract.options import ModelSpec, id_or_absolute_path
from stepstore.extract.packed import PackedEngine, attention_windows
from stepstore.extract.padded import PaddedEngine
from stepstore.extract.readout import Readout, agrees
from stepstore.extract.tap import Tap, Watch
from stepstore.store.arrays import Json
from stepstore.store.weights import Weights


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Turn dropout and gradients off for a while."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        with torch.inference_mode(), torch.cuda.device(module.device if module.device.type == "cuda" else -1):
            yield
    finally:
        for part, was_training in modes.items():
            part.training = was_training


def unwrapped(module: Any) -> Any:
    """The transformers model inside a peft or torch.compile wrapper. LoRA layers live in that model itself."""
    module = getattr(module, "_orig_mod", module)
    if not hasattr(module, "get_base_model"):
        return module
    if module.active_peft_config.is_prompt_learning:
        raise unsupported("its adapter adds virtual tokens")
    return module.get_base_model()


class Model:
    def __init__(self, module: Any, tokenizer: Any, spec: ModelSpec | None = None) -> None:
        """`spec` says that the module was loaded for this object alone, which may then rearrange its weights."""
        self.module, self.tokenizer = unwrapped(module), tokenizer
        module, config = self.module, self.module.config.get_text_config()
        self.device = torch.device("cpu") if module.device.type == "meta" else module.device
        self.end_tokens = find_end_tokens(module, tokenizer)
        self.identity = _identity(module, spec)
        self._is_rounded = bool(self.identity["quantize"]) or module.dtype != torch.float32
        with evaluating(module):
            self._trace = trace_forward(module, config.vocab_size)
            self.anatomy = find_anatomy(module, self._trace)
            self.readout = Readout(self.anatomy, config, module.dtype)
            self.readout.check(self._trace, 0.05 if self._is_rounded else 1e-4)
            self._called = list(self._trace.calls)
            if spec is not None:
                still_read = {self.anatomy.unembedding, *(layer.projection for layer in self.anatomy.layers)}
                still_read |= {part for part in module.modules() if is_adapted(part)}  # DoRA reads its base weight
                still_read = {inner for part in still_read for inner in part.modules()}
                prepack.pack_in_place([part for part in self._called if part not in still_read])
            self.is_packed = self._choose_engine()
        self.identity |= {**self.anatomy.sizes(), "vocab": self._trace.logits.shape[1], "end_tokens": self.end_tokens}

    def _choose_engine(self) -> bool:
        """Whether the packed engine reproduces the plain forward pass. If not, the padded one must."""
        tap = Tap(self.anatomy, self.device, Watch(), ())
        if attention_windows(self.module.config) and not self._fault(PackedEngine(self.module, tap, 2, PROBE_TOKENS)):
            return True
        if fault := self._fault(PaddedEngine(self.module, tap)):
            raise unsupported(f"batched, cached decoding {fault}")
        return False

    def _fault(self, engine: Engine) -> str | None:
        ids = self._trace.ids
        generations = [Generation(0, ids[:n], forced=ids[n:]) for n in (3, PROBE_TOKENS - 2)]
        try:
            with engine.running():
                engine.admit(generations)
                for _ in range(2):
                    logits = engine.advance([1, 1])["logits"].cpu()
                    expected = self._trace.logits[[generation.position for generation in engine.active]]
                    if not agrees(logits, expected, 0.15 if self._is_rounded else 1e-3):
                        return "differs from a plain forward pass"
                    for generation in generations:
                        generation.tokens.append(ids[generation.position + 1])
        except Exception as error:  # a model that the engine does not suit may fail anywhere
            if loading.is_out_of_memory(error):
                raise StepstoreError(
                    "The model leaves no memory to run in; pass --device auto or --quantize."
                ) from error
            return f"fails ({first_line(error)})"
        return None

    def engine(self, tap: Tap, batch_size: int, capacity: int, *, compiled: bool = False) -> Engine:
        if self.is_packed:
            return (CompiledEngine if compiled else PackedEngine)(self.module, tap, batch_size, capacity)
        return PaddedEngine(self.module, tap)

    @contextmanager
    def generating(self) -> Iterator[None]:
        with evaluating(self.module), prepack.packed(self._called):
            yield

    def weights(self) -> Weights:
        return self.readout.weights(self.identity, self.tokenizer)

    def fitting_batch(self, capacity: int, recorded_bytes: int) -> int:
        """The largest useful batch whose cache and recordings fit in about half of the free memory."""
        config = self.module.config.get_text_config()
        key_heads = getattr(config, "num_key_value_heads", None)
        share = key_heads / config.num_attention_heads if key_heads else 1
        cache = 2 * share * sum(self.identity["head_units"]) * self.module.dtype.itemsize * capacity
        each = cache + 8 * 4 * self.identity["vocab"] + 3 * recorded_bytes
        host = psutil.virtual_memory().available / 2
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # or an earlier job's cache would count as used
            fitting = min(256, 0.6 * torch.cuda.mem_get_info(self.device)[0] / each, host / (32 * recorded_bytes + 1))
        else:
            fitting = min(64, host / (each + 16 * recorded_bytes))
        return 1 << (max(1, int(fitting)).bit_length() - 1)


def find_end_tokens(module: Any, tokenizer: Any) -> list[int]:
    """The checkpoint's end tokens, with the tokenizer's own first."""
    found = getattr(getattr(module, "generation_config", None), "eos_token_id", None)
    found = tokenizer.eos_token_id if found is None else found
    ids = [] if found is None else [found] if isinstance(found, int) else list(found)
    known = {token for token in ids if token < module.config.get_text_config().vocab_size}
    return sorted(known, key=lambda token: (token != tokenizer.eos_token_id, token))


def _identity(module: Any, spec: ModelSpec | None) -> Json:
    if not hasattr(module, "get_output_embeddings") or module.get_output_embeddings() is None:
        raise StepstoreError(f"{type(module).__name__} gives no logits; load it with AutoModelForCausalLM.")
    quantize = next((bits for bits in ("4bit", "8bit") if getattr(module, f"is_loaded_in_{bits}", False)), None)
    return {
        "id": spec.id if spec else id_or_absolute_path(module.config.name_or_path),
        "revision": loading.cached_commit(spec) if spec else None,
        "adapter": spec.adapter if spec else None,
        "dtype": str(module.dtype).removeprefix("torch."),
        "quantize": quantize,
        "architecture": module.config.model_type,
        "fingerprint": fingerprint(module),
    }
