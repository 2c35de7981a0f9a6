"""What each token stands for, so that a store can show texts without the tokenizer."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepstore.text.words import count_words, ends_a_sentence


@dataclass(frozen=True)
class Vocabulary:
    """The text of each token, and the tokens that end a sentence or a line."""

    texts: np.ndarray
    stops: list[int]
    breaking_stops: list[int]
    """Those of the stops that include a line break, as in the vocabularies of Llama 3 and Qwen."""
    ellipses: list[int]
    line_breaks: list[int]
    start: int
    """The token that comes before a text without a prompt."""

    @classmethod
    def of(cls, tokenizer: Any, size: int) -> "Vocabulary":
        texts = token_texts(tokenizer, size)
        wordless = [(token, text) for token, text in enumerate(texts) if not count_words(text)]
        closing = [token for token, text in wordless if ends_a_sentence(text)]
        stops = [token for token in closing if ".." not in texts[token]]
        return cls(
            texts,
            stops,
            breaking_stops=[token for token in stops if "\n" in texts[token]],
            ellipses=sorted({*closing} - {*stops}),
            line_breaks=[token for token, text in wordless if text.startswith("\n")],
            start=tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id,
        )


def special_tokens(tokenizer: Any) -> dict[int, str]:
    """Return the text of each special token by its id."""
    return {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special}


def token_texts(tokenizer: Any, vocabulary: int) -> np.ndarray:
    known = min(vocabulary, len(tokenizer))
    # Each token is decoded after another one, because SentencePiece drops the leading space of a first token.
    anchor = tokenizer("a", add_special_tokens=False)["input_ids"]
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        texts = backend.decode_batch([anchor, *([*anchor, i] for i in range(known))], skip_special_tokens=False)
    else:
        texts = [tokenizer.decode(ids) for ids in [anchor, *([*anchor, i] for i in range(known))]]
    return np.array([text.removeprefix(texts[0]) for text in texts[1:]] + [""] * (vocabulary - known), object)


def token_bytes(tokenizer: Any, texts: np.ndarray) -> np.ndarray:
    """Return in hexadecimal the bytes of the tokens that hold part of a character, and nothing for the others."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    found = np.full(len(texts), "", object)
    for token in (token for token, text in enumerate(texts) if "\ufffd" in text):
        name = str(tokenizer.convert_ids_to_tokens(token))
        if match := re.fullmatch("<0x(..)>", name):  # This is SentencePiece's spelling, and the other is GPT-2's.
            found[token] = match[1].lower()
        elif set(name) <= byte_of.keys():
            found[token] = bytes(map(byte_of.__getitem__, name)).hex()
    return found
