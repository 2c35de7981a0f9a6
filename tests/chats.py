"""Small tokenizers of both kinds, under chat templates that have the traits of well-known ones."""

from functools import cache

import tiny
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CORPUS = ["Pick A or B. One, two, three, four.\n\nThe tide is high (B) and the owls hunt.", "user assistant model"] * 9
_TOOLS = "{% for tool in tools or [] %}tool {{ tool.function | tojson }}\n{% endfor %}"
TEMPLATES = {
    # It writes the start token and the date, and trims each message.
    "llama3": "{{ bos_token }}{% set day = date_string if date_string is defined else strftime_now('%d %b %Y') %}"
    "<|head|>system<|tail|>\n\nToday: {{ day }}\n" + _TOOLS + "<|eot|>"
    "{% for m in messages %}<|head|>{{ m.role }}<|tail|>\n\n{{ m.content | trim }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|tail|>\n\n{% endif %}",
    # It renames the assistant, refuses a system message, and ends turns with another token than the tokenizer's.
    "gemma": "{{ bos_token }}{% for m in messages %}{{ raise_exception('No system') if m.role == 'system' }}"
    "<|head|>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}<|eot|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|head|>model\n{% endif %}",
    # It keeps the reasoning of the last turn only, and gives that an empty one if it has none.
    "qwen3": _TOOLS
    + "{% for m in messages %}<|head|>{{ m.role }}\n{% set parts = (m.content or '').split('</think>') %}"
    "{% if m.role == 'assistant' and loop.last %}"
    "<think>\n{{ parts[0].replace('<think>', '').strip() if parts | length > 1 }}\n</think>\n\n{% endif %}"
    "{{ parts[-1].lstrip('\n') }}{% for call in m.tool_calls or [] %}call {{ call.function | tojson }}{% endfor %}"
    "<|eot|>\n{% endfor %}{% if add_generation_prompt %}<|head|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}",
    # It has channels, and ends the last answer with another token than earlier ones.
    "gpt-oss": "<|head|>system<|message|>Effort: {{ reasoning_effort or 'medium' }}<|tail|>{% for m in messages %}"
    "{{ raise_exception('No channels') if '<|channel|>' in m.content }}<|head|>{{ m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}"
    "{{ '<|eot|>' if m.role == 'assistant' and loop.last else '<|tail|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant{% endif %}",
    # It puts spaces around an answer, and ends it with the tokenizer's own token.
    "llama2": "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content.strip() }} {{ eos_token }}"
    "{% else %}{{ bos_token }}[INST] {{ m.content.strip() }} [/INST]{% endif %}{% endfor %}",
}
KINDS = ("bpe", "sentencepiece")


def _byte_level():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": ["<s>", "</s>"]}
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=330, show_progress=False, **options))
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def _sentencepiece():
    merges = [("▁", letter) for letter in "ABPTafhiot"] + [("▁f", "o"), ("▁t", "h"), ("▁th", "e"), ("u", "r")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), "▁", *map(chr, range(33, 127))]
    vocabulary = {piece: i for i, piece in enumerate([*pieces, *map("".join, merges)])}
    return transformers.LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True)


@cache
def tokenizer(kind, template=None):
    made = _byte_level() if kind == "bpe" else _sentencepiece()
    channels = ["<|channel|>", "<|message|>"] if template == "gpt-oss" else []
    made.add_tokens(["<|head|>", "<|tail|>", "<|eot|>", *channels], special_tokens=True)
    made.add_tokens(["<think>", "</think>"] if template == "qwen3" else [])
    # Jinja drops the line break after a tag, so those are written as expressions.
    made.chat_template = template and TEMPLATES[template].replace("%}\n", "%}{{ '\\n' }}")
    return made


@cache
def model(kind, template=None):
    """Return the arguments `model` and `tokenizer`. The config knows only the tokenizer's own end token."""
    own = tokenizer(kind, template)
    module = tiny.build(vocab_size=len(own), end_tokens=[own.eos_token_id], max_position_embeddings=512)
    return {"model": module, "tokenizer": own}
