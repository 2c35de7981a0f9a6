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

from stepstore.arguments.checks import require_device
from stepstore.errors import StepstoreError, first_line
from stepstore.extraction.model.adapters import apply_adapter, has_vocabulary, saved_template, saved_vocabulary_size
from stepstore.extraction.options import ModelSpec
from stepstore.messages.notes import warn

_ADAPTER_REMEDY = "check that it is a whole peft adapter of this model."


@contextmanager
def _explained(
    name: object, remedy: str = "check that it is a whole model.", *, is_model: bool = True
) -> Iterator[None]:
    """Turn any error in loading `name` into a one-line message with a remedy."""
    try:
        yield
    except StepstoreError:
        raise
    except Exception as error:  # A broken checkpoint can fail in any of several libraries, each with its own errors.
        raise StepstoreError(_explanation(name, error, remedy, is_model)) from error


def is_out_of_memory(error: BaseException) -> bool:
    # These are the messages for pinned memory, for the CPU and for cuBLAS.
    phrases = ("out of memory", "allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(phrase in str(error) for phrase in phrases)


def _explanation(name: object, error: BaseException, remedy: str, is_model: bool) -> str:
    causes: list[BaseException] = [error]
    while cause := causes[-1].__cause__:
        causes.append(cause)
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return f"{name} is gated; accept its terms at https://huggingface.co/{name}, then log in: hf auth login"
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        return f"{name} has no such revision; give a branch, tag or commit of it as `ModelSpec.revision`."
    if "trust_remote_code" in str(error):
        return f"{name} comes with code of its own; read it, then pass `ModelSpec(trust_remote_code=True)` to run it."
    if is_out_of_memory(error):
        return (
            f"{name} does not fit in memory; pass `ModelSpec(device='auto')`, or `ModelSpec(quantize='4bit')` unless "
            "it has experts."
        )
    folder = Path(str(name))
    if "gguf" in f"{name} {error}".lower() or any(folder.glob("*.gguf")):
        return f"{name} is in the GGUF format, which is not read; give the model's safetensors checkpoint."
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file() and is_model:
        return f"{name} is an adapter; give it as `ModelSpec.adapter`, and its base model as `model=`."
    is_unreachable = isinstance(error, OSError) and not folder.exists()
    remedy = "check the id or folder, or log in: hf auth login" if is_unreachable else remedy
    return f"Cannot load the {'model' if is_model else 'adapter'} {name} ({first_line(error)}); {remedy}"


def _source(spec: ModelSpec) -> dict[str, Any]:
    return {"revision": spec.revision, "trust_remote_code": spec.trust_remote_code}


def load_config(spec: ModelSpec) -> Any:
    with _explained(spec.id):
        return transformers.AutoConfig.from_pretrained(spec.id, **_source(spec))


def load_adapted_config(spec: ModelSpec) -> Any:
    """Load the config as it will be once the adapter has added its tokens."""
    config = load_config(spec)
    if spec.adapter is not None:
        with _explained(spec.adapter, _ADAPTER_REMEDY, is_model=False):
            if n_tokens := saved_vocabulary_size(spec.adapter):
                config.get_text_config().vocab_size = n_tokens
    return config


def load_tokenizer(spec: ModelSpec) -> Any:
    """Load the tokenizer and the chat template. Each is the one saved with the adapter, or else the model's."""
    tokenizer = template = None
    if spec.adapter is not None:
        with _explained(spec.adapter, _ADAPTER_REMEDY, is_model=False):
            template = saved_template(spec.adapter)
            if has_vocabulary(spec.adapter):
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    spec.adapter, trust_remote_code=spec.trust_remote_code
                )
    with _explained(spec.id):
        if tokenizer is None:
            tokenizer = transformers.AutoTokenizer.from_pretrained(spec.id, **_source(spec))
            tokenizer.chat_template = template or tokenizer.chat_template
        elif tokenizer.chat_template is None:
            tokenizer.chat_template = saved_template(spec.id, spec.revision)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise StepstoreError(f"{spec.id} has no tokenizer; save one there with tokenizer.save_pretrained.")
    return tokenizer


def cached_commit(spec: ModelSpec) -> str | None:
    """Return the commit that a Hub model was just loaded from. It is the name of the model's folder in the cache."""
    if Path(spec.id).is_dir():
        return None
    config = try_to_load_from_cache(str(spec.id), "config.json", revision=spec.revision)
    return Path(config).parent.name if isinstance(config, str) else spec.revision


def resolve_device(device: str | None) -> str:
    if device is None or (device == "auto" and not torch.cuda.is_available()):
        return "cuda" if torch.cuda.is_available() else "cpu"
    others = ["auto", "mps"] if torch.backends.mps.is_available() else ["auto"]
    require_device(device, torch.cuda.device_count(), *others)
    return device


def resolve_dtype(spec: ModelSpec, config: Any) -> str:
    # A CPU defaults to float32, because bfloat16 products are ten times slower on processors that lack them.
    is_cpu = spec.device == "cpu" or (spec.device in (None, "auto") and not torch.cuda.is_available())
    own = None if is_cpu else getattr(config, "dtype", None)
    return spec.dtype or str(own or "float32").removeprefix("torch.")


def load_module(spec: ModelSpec) -> Any:
    device = resolve_device(spec.device)
    if device == "mps":
        logging.getLogger("stepstore").warning("The device mps is untested; compare a few texts with those of the CPU.")
    config = load_config(spec)
    dtype = getattr(torch, resolve_dtype(spec, config))
    options = {"dtype": dtype, "device_map": device, "output_loading_info": True, **_source(spec)}
    if spec.quantize:
        options["quantization_config"] = _quantization(spec.quantize, dtype)
    remedy = "check that it is a whole causal language model."
    if method := dict(getattr(config, "quantization_config", None) or {}).get("quant_method"):
        remedy = f"it is quantised with {method}, so install what that needs, or give the unquantised checkpoint."
    with _explained(spec.id, remedy), _no_loading_bar():
        module, report = _auto_class(config).from_pretrained(spec.id, **options)
    if missing := sorted(report["missing_keys"]):
        raise StepstoreError(f"{spec.id} lacks weights such as {missing[0]}; use a whole causal language model.")
    if spec.quantize and (share := _share_of_experts(module)):
        warn(
            f"`ModelSpec.quantize` leaves a mixture's experts as they are, and they take {share:.0%} of this model's "
            "memory."
        )
    if spec.adapter is None:
        return module
    with _explained(spec.adapter, _ADAPTER_REMEDY, is_model=False):
        return apply_adapter(module, spec.adapter)


def _auto_class(config: Any) -> Any:
    """Some text models come only inside a wrapper that can see images too, such as Mistral 3 and Qwen3-VL."""
    is_wrapped = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_wrapped and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _share_of_experts(module: Any) -> float:
    """bitsandbytes replaces linear layers, and transformers keeps the experts of a layer stacked in one parameter."""
    sizes = {name: (weight.nbytes, weight.ndim) for name, weight in module.named_parameters()}
    stacked = sum(size for name, (size, ndim) in sizes.items() if ndim == 3 and "expert" in name)
    return float(stacked / sum(size for size, _ in sizes.values()))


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
        raise StepstoreError("`ModelSpec.quantize` needs bitsandbytes; install it: pip install bitsandbytes")
    if bits == "8bit":
        # Otherwise bitsandbytes warns at every matrix product that it casts its input to float16.
        logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
