"""Random two-layer models of many families, with a tokenizer that needs no download."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import bytes_to_unicode

PROMPTS = [
    "Hi",
    "The quick brown fox jumps over the lazy dog, twice.",
    "The quick brown cat",
    "Hi",
    "Grüße 🙂",
    "One two three",
    "The quick brown fox sleeps.",
]
WORDS = ["The", " dog", " runs", " fast", " cat", " a", " b", " ."]
START, END = 256, 257
# With many end tokens, a random model's generations have many lengths.
END_TOKENS = [END, *range(1, 9), *range(14, 22)]
CHAT_TEMPLATE = "<s>{% for turn in messages %}{{ turn.role[0] }}:{{ turn.content }}\n{% endfor %}a:"


def _families():
    dense = {"intermediate_size": 40, "max_position_embeddings": 256}
    gqa = dense | {"num_key_value_heads": 2}
    wide = gqa | {"head_dim": 12}
    windowed = wide | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    experts = wide | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    linear = {f"linear_{part}": size for part, size in (("num_key_heads", 1), ("num_value_heads", 3))}
    linear |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "shared_expert_intermediate_size": 8}
    return {
        **dict.fromkeys(["llama", "qwen2", "phi3", "olmo2"], gqa),
        **dict.fromkeys(["qwen3", "gemma"], wide),
        **dict.fromkeys(["gpt_neox", "phi"], dense),
        **{name: {} for name in ("falcon", "bloom")},
        "gpt2": {"n_positions": 256},
        "opt": {"ffn_dim": 40, "word_embed_proj_dim": 32, "max_position_embeddings": 256},
        "gpt_neox-sequential": dense | {"use_parallel_residual": False},
        "mistral": gqa | {"sliding_window": 6},
        "smollm3": gqa | {"no_rope_layer_interval": 2},
        "gemma2": windowed
        | {"query_pre_attn_scalar": 12, "final_logit_softcapping": 4.0, "attn_logit_softcapping": 2.0},
        "gemma3_text": windowed | {"query_pre_attn_scalar": 12},
        "granite": gqa | {"embedding_multiplier": 2.0, "residual_multiplier": 0.3, "logits_scaling": 1.5},
        "cohere": gqa | {"logit_scale": 0.7},
        "mixtral": gqa | {"num_local_experts": 3},
        "qwen3_moe": experts,
        "gpt_oss": windowed | {"num_local_experts": 3, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
        "lfm2": gqa | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
        "qwen3_next": experts | linear | {"layer_types": ["linear_attention", "full_attention"]},
    }


FAMILIES = _families()
PADDED = {"falcon", "bloom", "lfm2", "qwen3_next"}  # The packed engine cannot run these.
# These have tests of their own.
_OTHERS = {
    "gemma4_text": FAMILIES["gemma"]
    | {"sliding_window": 6, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 300},
    "llama4_text": FAMILIES["gemma"],
}
_MAMBA = FAMILIES["llama"] | {"mamba_d_state": 4}
_MAMBA_2 = _MAMBA | {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 1, "mamba_chunk_size": 8}
# These keep a state besides keys and values, or depend on positions in ways that a short text does not show.
HYBRIDS = {
    "jamba": _MAMBA | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1},
    "bamba": _MAMBA_2 | {"attn_layer_indices": [1]},
    "granitemoehybrid": _MAMBA_2
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 40},
    "qwen3_5_text": FAMILIES["qwen3_next"],
    "moshi": {"ffn_dim": 40, "num_key_value_heads": 4, "head_dim": 8, "sliding_window": 12},  # It ignores its window.
    "gemma4_text-shared": _OTHERS["gemma4_text"]
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"global_head_dim": 16, "num_kv_shared_layers": 2},
    "llama4_text-scaled": _OTHERS["llama4_text"]
    | {"intermediate_size_mlp": 40, "num_local_experts": 2, "no_rope_layers": [1, 0]}
    | {"attention_chunk_size": 8, "floor_scale": 16, "attn_scale": 1.0},
}


@cache
def tokenizer():
    """Return a tokenizer with a token for each byte, the start and end tokens, and a few whole words."""
    alphabet = bytes_to_unicode()
    backend = Tokenizer(models.BPE({alphabet[byte]: byte for byte in range(256)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens(WORDS)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE, **special)


def build(family="llama", seed=0, end_tokens=END_TOKENS, **changes):
    sizes = {"vocab_size": len(tokenizer()), "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    special = {"bos_token_id": START, "eos_token_id": END, "pad_token_id": END}
    own = (FAMILIES | _OTHERS | HYBRIDS)[family]
    config = transformers.AutoConfig.for_model(family.partition("-")[0], **sizes | special | own | changes)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():  # Gains of 1 and biases of 0 would hide mistakes.
        parameter.copy_(0.25 * torch.randn_like(parameter) + (parameter if parameter.ndim == 1 else 0))
    model.generation_config.eos_token_id = end_tokens
    return model


def save(folder, *args, **kwargs):
    build(*args, **kwargs).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
