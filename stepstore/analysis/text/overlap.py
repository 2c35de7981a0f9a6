"""ROUGE and BLEU, for texts in any script."""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import regex

from stepstore.text.words import CHARACTER_WORDS

# These scripts put no spaces between words, so their texts are compared character by character.
_UNSPACED = rf"{CHARACTER_WORDS}\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}"
_ROUGE_TOKEN = regex.compile(rf"[{_UNSPACED}]|(?:(?![{_UNSPACED}])[\p{{L}}\p{{N}}]\p{{M}}*)+")
_SPACED_OUT = regex.compile(rf"[{_UNSPACED}\u3001-\u3011\uff01-\uff0f\uff1a-\uff1f]")


class _RougeTokenizer:
    """Tokenises plain English as rouge-score does, but keeps the letters of other languages, which that drops."""

    def __init__(self) -> None:
        from nltk.stem.porter import PorterStemmer

        self._stem = lru_cache(1 << 16)(PorterStemmer().stem)

    def tokenize(self, text: str) -> list[str]:
        words = _ROUGE_TOKEN.findall(unicodedata.normalize("NFC", text).lower())
        return [self._stem(word) if len(word) > 3 and word.isascii() else word for word in words]


def rouge_l(texts: Iterable[str], references: Iterable[list[str]]) -> np.ndarray:
    """Return each text's ROUGE-L F-measure against the best of its references."""
    from rouge_score.rouge_scorer import RougeScorer

    rouge = RougeScorer(["rougeL"], tokenizer=_RougeTokenizer())
    return np.array(
        [rouge.score_multi(gold, text)["rougeL"].fmeasure for text, gold in zip(texts, references, strict=True)]
    )


def rouge_and_bleu(texts: np.ndarray, references: list[list[str]]) -> dict[str, np.ndarray]:
    from sacrebleu.metrics.bleu import BLEU

    pairs = [(_spaced(text), list(map(_spaced, gold))) for text, gold in zip(texts, references, strict=True)]
    scores = {"rouge_l": rouge_l(texts, references)}
    for order in (1, 2):
        bleu = BLEU(max_ngram_order=order, effective_order=True)
        scores[f"bleu_{order}"] = np.array([bleu.sentence_score(text, gold).score / 100 for text, gold in pairs])
    return scores | {"bleu": (scores["bleu_1"] + scores["bleu_2"]) / 2}


def _spaced(text: str) -> str:
    return str(_SPACED_OUT.sub(r" \g<0> ", unicodedata.normalize("NFC", text)))
