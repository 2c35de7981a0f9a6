"""Loading a model, its config and its tokenizer through transformers, with errors that say what to do."""

import importlib.util
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

from stepstore.errors import StepstoreError, first_line, require_device
from stepstore.extraction.options import ModelSpec
from stepstore.extraction.prompts.tokenizing import Limits
from stepstore.store.format.attributes import ModelOutline


@contextmanager
def _explained(name: object) -> Iterator[None]:
    """Turn any error in loading `name` into a one-line message with a remedy."""
    try:
        yield
    except StepstoreError:
        raise
    except Exception as error:  # A broken checkpoint can fail in any of several libraries, each with its own errors.
        raise StepstoreError(_explanation(name, error)) from error


def is_out_of_memory(error: BaseException) -> bool:
    # These are the messages for pinned memory, for the CPU and for cuBLAS.
    phrases = ("out of memory", "allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(phrase in str(error) for phrase in phrases)


def _explanation(name: object, error: BaseException) -> str:
    causes: list[BaseException] = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return f"{name} is gated; accept its terms at https://huggingface.co/{name}, then log in: hf auth login"
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        return f"{name} has no such revision; give a branch, tag or commit of it as --revision."
    if "trust_remote_code" in str(error):
        return f"{name} comes with code of its own; read that code, then pass --trust-remote-code to run it."
    if is_out_of_memory(error):
        return f"{name} does not fit in memory; pass --device auto or --quantize 4bit."
    return f"Cannot load the model {name} ({first_line(error)}); check the id or folder, or log in: hf auth login"


def _source(spec: ModelSpec) -> dict[str, Any]:
    return {"revision": spec.revision, "trust_remote_code": spec.trust_remote_code}


def load_config(spec: ModelSpec) -> Any:
    with _explained(spec.id):
        return transformers.AutoConfig.from_pretrained(spec.id, **_source(spec))


def load_tokenizer(spec: ModelSpec) -> Any:
    with _explained(spec.id):
        tokenizer = transformers.AutoTokenizer.from_pretrained(spec.id, **_source(spec))
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise StepstoreError(f"{spec.id} has no tokenizer; save one there with tokenizer.save_pretrained.")
    return tokenizer


def cached_commit(spec: ModelSpec) -> str | None:
    """Return the commit that a Hub model was just loaded from. It is the name of the model's folder in the cache."""
    if Path(spec.id).is_dir():
        return None
    config = try_to_load_from_cache(str(spec.id), "config.json", revision=spec.revision)
    return Path(config).parent.name if isinstance(config, str) else spec.revision


def outline(config: Any, tokenizer: Any, dtype: str) -> ModelOutline:
    """Predict a model's sizes from its config. They may differ a little from what the loaded model reports."""
    text = config.get_text_config()
    n_layers, width = text.num_hidden_layers, text.hidden_size
    head_width = getattr(text, "head_dim", None)
    return ModelOutline(
        dtype=dtype,
        n_layers=n_layers,
        width=width,
        vocab=text.vocab_size,
        n_heads=[getattr(text, "num_attention_heads", 1)] * n_layers,
        head_units=[head_width * text.num_attention_heads if head_width else width] * n_layers,
        neurons=[getattr(text, "intermediate_size", None) or 4 * width] * n_layers,
        end_tokens=[tokenizer.eos_token_id],
    )


def limits_of(config: Any) -> Limits:
    text = config.get_text_config()
    context = getattr(text, "max_position_embeddings", None)
    rope = getattr(text, "rope_parameters", None) or {}
    # Past this length LongRoPE changes its frequencies for all positions, so cached decoding would not be exact.
    if rope.get("rope_type") == "longrope":
        context = rope.get("original_max_position_embeddings", context)
    return Limits(context, text.vocab_size)


def resolve_device(device: str | None) -> str:
    if device is None or (device == "auto" and not torch.cuda.is_available()):
        return "cuda" if torch.cuda.is_available() else "cpu"
    require_device(device, torch.cuda.device_count(), "auto", *["mps"] * torch.backends.mps.is_available())
    return device


def resolve_dtype(spec: ModelSpec, config: Any) -> str:
    # A CPU defaults to float32, because bfloat16 products are ten times slower on processors that lack them.
    is_cpu = spec.device == "cpu" or (spec.device in (None, "auto") and not torch.cuda.is_available())
    own = None if is_cpu else getattr(config, "dtype", None)
    return spec.dtype or str(own or "float32").removeprefix("torch.")


def load_module(spec: ModelSpec) -> Any:
    device = resolve_device(spec.device)
    if device == "mps":
        logging.getLogger("stepstore").warning("--device mps is untested; compare a few texts with --device cpu.")
    config = load_config(spec)
    dtype = getattr(torch, resolve_dtype(spec, config))
    options = {"dtype": dtype, "device_map": device, "output_loading_info": True, **_source(spec)}
    if spec.quantize:
        options["quantization_config"] = _quantization(spec.quantize, dtype)
    with _explained(spec.id), _no_loading_bar():
        module, report = transformers.AutoModelForCausalLM.from_pretrained(spec.id, **options)
    if missing := sorted(report["missing_keys"]):
        raise StepstoreError(f"{spec.id} lacks weights such as {missing[0]}; use a whole causal language model.")
    if spec.adapter is None:
        return module
    import peft

    with _explained(spec.adapter):
        return peft.PeftModel.from_pretrained(module, spec.adapter)


@contextmanager
def _no_loading_bar() -> Iterator[None]:
    """Hide the progress bar that transformers shows while it loads weights. A download still shows its own."""
    previous = transformers.utils.logging.set_tqdm_hook(
        lambda make, args, kwargs: make(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        transformers.utils.logging.set_tqdm_hook(previous)


def _quantization(bits: str, dtype: torch.dtype) -> Any:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise StepstoreError("--quantize needs bitsandbytes; install it: pip install bitsandbytes")
    if bits == "8bit":
        # Otherwise bitsandbytes warns at every matrix product that it casts its input to float16.
        logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
