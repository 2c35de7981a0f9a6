"""Applying a peft adapter, and making sure that it acts as it does in peft."""

import json
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file

from stepstore.errors import StepstoreError, first_line
from stepstore.extraction.model.anatomy import Trace, is_adapted, plain_logits, unsupported

_PLAIN_LORA = "peft.tuners.lora.layer.Linear"
_TOKEN_MATRIX = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|lm_head|embed_out)(\.token_adapter)?(\.base_layer)?\.weight$"
)


def _find_file(place: Any, name: str, revision: str | None = None) -> Any:
    """Return the local path of one of an adapter's or a model's files, or None if it has no such file."""
    return cached_file(str(place), name, revision=revision, _raise_exceptions_for_missing_entries=False)


def has_vocabulary(adapter: Any) -> bool:
    """Tell whether a whole tokenizer was saved with an adapter. Its config alone would give an empty one."""
    has_tokens = any(_find_file(adapter, name) for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
    return has_tokens and _find_file(adapter, "tokenizer_config.json") is not None


def saved_template(place: Any, revision: str | None = None) -> str | None:
    if file := _find_file(place, "chat_template.jinja", revision):
        return Path(file).read_text("utf-8")
    file = _find_file(place, "tokenizer_config.json", revision)
    template = json.loads(Path(file).read_text("utf-8")).get("chat_template") if file else None
    return template if isinstance(template, str) else None


def saved_vocabulary_size(adapter: Any) -> int | None:
    """Return the number of tokens in the embeddings that were saved with an adapter, or None if there are none."""
    import peft

    weights = peft.load_peft_weights(str(adapter), device="cpu")
    return next((len(weight) for name, weight in weights.items() if _TOKEN_MATRIX.search(name)), None)


def _token_matrices(module: Any) -> list[torch.Tensor]:
    return [part.weight.data for part in (module.get_input_embeddings(), module.get_output_embeddings())]


def apply_adapter(module: Any, adapter: Any) -> Any:
    """Return the peft model. peft itself only warns of weights that it finds no place for, or does not find."""
    import peft

    n_own = len(module.get_input_embeddings().weight)
    if (n_tokens := saved_vocabulary_size(adapter) or n_own) != n_own:
        with torch.random.fork_rng():
            module.resize_token_embeddings(n_tokens, mean_resizing=False)
        for matrix in _token_matrices(module):  # Random rows would give the model another fingerprint at each load.
            matrix[n_own:] = 0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*(missing|unexpected) adapter keys")
        try:
            adapted = peft.PeftModel.from_pretrained(module, adapter)
        except (RuntimeError, ValueError) as error:
            if (mismatch := next((line for line in str(error).splitlines() if "size mismatch" in line), None)) is None:
                raise
            raise StepstoreError(
                f"{adapter} has weights of another shape than the model's ({first_line(Exception(mismatch))[:200]}); "
                "give its base model."
            ) from error
        unwrapped(adapted)  # This refuses the kinds of adapter that we cannot run.
        # Only `load_adapter` reports the weights that did not fit, so they are loaded once more.
        report = adapted.load_adapter(adapter, adapted.active_adapter, torch_device="cpu")
    # peft saves the embeddings of a resized model once more, under names that it never loads.
    unexpected = [key for key in report.unexpected_keys if not re.search(r"\.(modules_to_save|original_module)\.", key)]
    for keys, fault in (
        (unexpected, "has the weight {}, which fits no module"),
        (report.missing_keys, "lacks {}"),
    ):
        if keys:
            raise StepstoreError(
                f"The adapter {adapter} {fault.format(keys[0])}; give its own base model, or save it again from the "
                "plain peft model, without a wrapper such as torch.compile."
            )
    if n_tokens > n_own and not all(matrix[n_own:].any() for matrix in _token_matrices(module)):
        raise StepstoreError(
            f"The adapter {adapter} adds tokens, but lacks their embedding or their unembedding; save it again with "
            "save_embedding_layers=True."
        )
    return adapted


def unwrapped(module: Any) -> Any:
    """Return the transformers model inside a peft or torch.compile wrapper. Its adapted layers are still in effect."""
    module = getattr(module, "_orig_mod", module)
    if not hasattr(module, "peft_config"):
        return module
    for config in module.peft_config.values():
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise unsupported("its adapter adds virtual tokens")
        if getattr(config, "alora_invocation_tokens", None):
            raise unsupported("its adapter is an activated LoRA, which peft switches on partway through a text")
    inner = module.get_base_model() if hasattr(module, "get_base_model") else module
    return inner if hasattr(type(inner), "get_output_embeddings") else inner.base_model.model


def changed_by_adapters(module: Any) -> set[Any]:
    """Return the modules whose weights an adapter may swap during a pass, which a packed copy would not follow.

    Only LoRA's plain linear layer is known to leave its base weight alone.
    """
    adapted = (part for part in module.modules() if is_adapted(part))
    others = (part for part in adapted if f"{type(part).__module__}.{type(part).__name__}" != _PLAIN_LORA)
    return {inner for part in others for inner in part.modules()}


def check_wrapper(wrapper: Any, trace: Trace) -> None:
    """Refuse an adapter that does part of its work in peft's own forward pass, which we go around."""
    wrapper = getattr(wrapper, "_orig_mod", wrapper)
    if wrapper is not unwrapped(wrapper):
        logits = plain_logits(wrapper, trace.ids)
        if not torch.allclose(logits, trace.logits, atol=1e-3 * float(trace.logits.abs().max())):
            raise unsupported("its kind of adapter acts only inside peft's own forward pass")
