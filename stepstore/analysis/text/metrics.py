"""Text metrics, with one value for each generation of a run. docs/methods.md defines them."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd

from stepstore.columns import as_numbers, fold
from stepstore.errors import StepstoreError
from stepstore.store.reading.reader import RunReader
from stepstore.text import count_words, ends_a_sentence

_LOOP_TOKENS, _LOOP_REPEATS = 4, 4
Judge = Callable[[np.ndarray], np.ndarray]
"""A function that returns the perplexity of each of some texts."""


def default_column(run: RunReader, given: str | None, name: str) -> str | None:
    """Return the column that the user gave, or else `name` if the run has such a column."""
    return given or (name if fold(name) in map(fold, run.user_columns) else None)


def text_metrics(
    run: RunReader, source: str | None, reference: str | None, target: str | None, judge: Judge | None
) -> pd.DataFrame:
    """Return a table with a row for each generation, and a column for each metric that its inputs allow."""
    texts, reasons = run.read("completion"), run.read("finish_reason")
    words = np.array([count_words(text) for text in texts], float)
    metrics = {"words": words}
    source, reference = default_column(run, source, "source"), default_column(run, reference, "reference")
    if target:
        metrics["mae"] = np.abs(words - as_numbers(run.column(target), target))
    if reference:
        references = [parse_references(str(value)) for value in run.column(reference)]
        if source:
            metrics["delta_cr"] = _delta_cr(texts, [first for first, *_ in references], run.column(source))
        metrics |= _rouge_and_bleu(texts, references)
    if judge:
        metrics["perplexity"] = judge(texts)
    metrics["finished"] = np.array([ends_a_sentence(text) for text in texts]) & (reasons == "eos")
    metrics["cut_off"] = reasons == "length"
    metrics["looping"] = np.array([_loops(tokens.tolist()) for tokens in run.read_steps("token")])
    metrics["nonfinite"] = reasons == "nonfinite"
    return pd.DataFrame(metrics, dtype=float)


def parse_references(value: str) -> list[str]:
    """Return the gold texts in a cell, which holds either one text or a JSON list of them."""
    try:
        listed = json.loads(value)
    except ValueError:
        return [value]
    return listed if isinstance(listed, list) and listed and all(isinstance(x, str) for x in listed) else [value]


def _delta_cr(texts: np.ndarray, golds: Sequence[str], sources: np.ndarray) -> np.ndarray:
    """Return each text's compression ratio minus its gold text's. As in Moon et al., lone punctuation is a word."""
    text, gold, source = (np.array([len(str(each).split()) for each in column]) for column in (texts, golds, sources))
    if not source.all():
        raise StepstoreError("A prompt's source is empty, so it has no compression ratio; check --source.")
    return np.asarray((text - gold) / source)


def rouge_l(texts: Iterable[str], references: Iterable[list[str]]) -> np.ndarray:
    """Return each text's ROUGE-L F-measure against the best of its references."""
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    rouge = RougeScorer(["rougeL"], tokenizer=DefaultTokenizer(use_stemmer=True))
    return np.array(
        [rouge.score_multi(gold, text)["rougeL"].fmeasure for text, gold in zip(texts, references, strict=True)]
    )


def _rouge_and_bleu(texts: np.ndarray, references: list[list[str]]) -> dict[str, np.ndarray]:
    from sacrebleu.metrics.bleu import BLEU

    pairs = list(zip(texts, references, strict=True))
    scores = {"rouge_l": rouge_l(texts, references)}
    for order in (1, 2):
        bleu = BLEU(max_ngram_order=order, effective_order=True)
        scores[f"bleu_{order}"] = np.array([bleu.sentence_score(text, gold).score / 100 for text, gold in pairs])
    return scores | {"bleu": (scores["bleu_1"] + scores["bleu_2"]) / 2}


def _loops(tokens: list[int]) -> bool:
    """Tell whether some short sequence of tokens is repeated so often that the text counts as looping."""
    runs = Counter(tuple(tokens[i : i + _LOOP_TOKENS]) for i in range(len(tokens) - _LOOP_TOKENS + 1))
    return max(runs.values(), default=0) >= _LOOP_REPEATS
