"""Llama models with random weights, and a tokenizer for them. Nothing here needs the network."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

_FIELDS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")
_FIELDS += ("intermediate_size", "vocab_size")
SHAPES = {
    "llama-3-8b": (4096, 32, 32, 8, 128, 14336, 128256),
    # This has the same residual stream with almost nothing to compute, so that a CPU spends its time on recording.
    "wide": (4096, 32, 1, 1, 32, 32, 4096),
    "toy": (32, 2, 4, 2, 8, 48, 300),
    "deep toy": (32, 32, 4, 2, 8, 48, 8000),
}


def random_llama(shape, device="cpu"):
    """Return a random bfloat16 model. It seldom chooses its end token, so nearly every text runs to the token limit."""
    sizes = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    config = transformers.LlamaConfig(**sizes, max_position_embeddings=32768, bos_token_id=None, eos_token_id=0)
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)


def number_tokenizer(vocab):
    """Return a tokenizer in which token 0 ends and pads a text, and every other token's text is its id."""
    words = {str(token) if token else "<end>": token for token in range(vocab)}
    backend = Tokenizer(models.WordLevel(words, unk_token="<end>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")


def random_prompts(count, shortest, longest, vocab):
    """Return prompts whose lengths are uniformly random. The first ones do not depend on `count`."""
    random = np.random.default_rng(0)
    texts = (random.integers(1, vocab, size=random.integers(shortest, longest + 1)) for _ in range(count))
    return [" ".join(map(str, ids)) for ids in texts]
