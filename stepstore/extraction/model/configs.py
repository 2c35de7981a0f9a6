"""Reading a model's config: its sizes, its limits, and the entries that change its arithmetic."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from stepstore.extraction.model.anatomy import Trace, plain_logits, unsupported
from stepstore.extraction.prompts.inputs import Limits
from stepstore.store.format.attributes import Json, ModelOutline

# These entries say nothing about a forward pass in evaluation mode, or are covered by the weights' fingerprint.
_IRRELEVANT = re.compile(
    r"_.*|.*_token_ids?|.*(dropout|drop|loss_coef)|output_.*|return_dict|use_cache|(torch_)?dtype|architectures|auto_map"
    r"|transformers.*|quantization_config|initializer_range|id2label|label2id|tie_word_embeddings|model_type|summary_.*"
    r"|task_specific_params|problem_type|gradient_checkpointing|name_or_path|cache_implementation"
)


def layer_config(config: Any, layer: int) -> Any:
    """Return the text model's config as it holds for one layer. In Gemma 4 the layers differ."""
    text = config.get_text_config()
    return text.per_layer_config[layer] if getattr(text, "is_heterogeneous", False) else text


def outline(config: Any, tokenizer: Any, dtype: str) -> ModelOutline:
    """Predict a model's sizes from its config. They may differ a little from what the loaded model reports."""
    text = config.get_text_config()
    try:
        layers, width = [layer_config(config, layer) for layer in range(text.num_hidden_layers)], text.hidden_size
    except AttributeError:
        raise unsupported(f"{config.model_type} is no decoder with one list of layers") from None
    n_heads = [getattr(layer, "num_attention_heads", None) or 1 for layer in layers]
    head_units = [
        n * (getattr(layer, "head_dim", None) or 0) or width for n, layer in zip(n_heads, layers, strict=True)
    ]
    key_heads = [getattr(layer, "num_key_value_heads", None) or n for n, layer in zip(n_heads, layers, strict=True)]
    return ModelOutline(
        dtype=dtype,
        n_layers=len(layers),
        width=width,
        vocab=text.vocab_size,
        n_heads=n_heads,
        head_units=head_units,
        query_units=head_units,
        key_units=[units // n * shared for units, n, shared in zip(head_units, n_heads, key_heads, strict=True)],
        neurons=[
            _of_layer(getattr(layer, "intermediate_size", None), i) or 4 * width for i, layer in enumerate(layers)
        ],
        has_layer_embed=bool(getattr(text, "hidden_size_per_layer_input", 0)),
        end_tokens=[tokenizer.eos_token_id],
    )


def _of_layer(size: Any, layer: int) -> Any:
    return size[layer] if isinstance(size, list) else size


def limits_of(config: Any) -> Limits:
    text = config.get_text_config()
    context = getattr(text, "max_position_embeddings", None)
    rope = getattr(text, "rope_parameters", None) or {}
    # Some models have one scaling for each kind of layer.
    scalings = [each for each in (rope, *rope.values()) if isinstance(each, dict) and "rope_type" in each]
    limits = [_scaled_context(scaling, context) for scaling in scalings if scaling["rope_type"] != "default"]
    return Limits(min(limits) if context and limits else context, getattr(text, "vocab_size", 0))


def _scaled_context(scaling: Json, context: int | None) -> int:
    """Return the context under a scaling of positions. Users add one to a config, and leave its length as it was."""
    context = context or 0
    original = int(scaling.get("original_max_position_embeddings") or context)
    if scaling["rope_type"] == "longrope":
        # Past this length LongRoPE changes its frequencies for all positions, so cached decoding would not be exact.
        return original
    if scaling["rope_type"] in ("yarn", "linear"):
        return max(context, int(original * (scaling.get("factor") or 1)))
    return context


def arithmetic_entries(config: Any) -> Json:
    """Return the entries that make the same weights compute something else, as plain JSON."""
    # A config may hold an infinite limit, for which JSON has no number.
    entries = json.loads(json.dumps(config.get_text_config().to_dict(), default=str), parse_constant=str)
    if (entries.get("rope_parameters") or {}).get("rope_type") == "default":  # It is then only a limit.
        entries.pop("max_position_embeddings", None)
    return {key: value for key, value in entries.items() if not _IRRELEVANT.fullmatch(key)}


@contextmanager
def changed(config: Any, changes: Json) -> Iterator[None]:
    """Change entries of the text model's config for the length of a `with` statement."""
    with _attributes_set(config.get_text_config(), changes):
        yield


@contextmanager
def _attributes_set(owner: Any, values: Json) -> Iterator[None]:
    """A config's own setter would refuse some values, such as no window."""
    before = {key: getattr(owner, key) for key in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


def corrections(module: Any, trace: Trace) -> Json:
    """Return the changes with which a config describes what its model does.

    A config may name a sliding window that the model ignores. A cache that believed it would drop keys in use.
    """
    text = module.config.get_text_config()
    window = getattr(layer_config(module.config, 0), "sliding_window", None)
    if not isinstance(window, int):
        return {}
    # If the model uses the window, another one changes its logits. Its layers may have copies of the number.
    with ExitStack() as stack:
        for owner in (text, *(part for part in module.modules() if vars(part).get("sliding_window"))):
            stack.enter_context(_attributes_set(owner, {"sliding_window": 2 if window > 2 else len(trace.ids)}))
        logits = plain_logits(module, trace.ids)
    if not torch.equal(logits, trace.logits):
        return {}
    kinds = [kind.replace("sliding", "full") for kind in getattr(text, "layer_types", None) or ()]
    return {"sliding_window": None} | ({"layer_types": kinds} if kinds else {})
