"""Text metrics, with one value for each generation of a run. docs/methods.md defines them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd

from stepstore.analysis.text.cut_off import require_targets_reached
from stepstore.analysis.text.given_tokens import summed_logprob
from stepstore.analysis.text.overlap import rouge_and_bleu
from stepstore.analysis.text.own_metrics import Metric, own_metric
from stepstore.errors import StepstoreError
from stepstore.messages.notes import warn
from stepstore.selection.cells import parsed
from stepstore.selection.columns import PromptTable
from stepstore.selection.endings import is_cut_off
from stepstore.selection.steps import Steps
from stepstore.selection.text_spans import steps_to_measure, text_bounds, texts_at
from stepstore.selection.values import as_numbers
from stepstore.store.reading.reader import RunReader
from stepstore.text.words import count_words, ends_a_sentence, split_pieces

_LOOP_TOKENS, _LOOP_REPEATS = 4, 4
Judge = Callable[[np.ndarray], dict[str, np.ndarray]]
"""A function that returns a model's metrics of some texts, by their names."""


def default_column(run: PromptTable, given: str | None, name: str) -> str | None:
    """Return the column that the user gave, or else `name` if the run has such a column."""
    return given or (name if run.own_column(name) else None)


def text_metrics(
    run: RunReader,
    source: str | None,
    reference: str | None,
    target: str | None,
    judge: Judge | None,
    steps: Steps | None = None,
    own: Mapping[str, Metric] | None = None,
    *,
    allow_cut_off: bool = False,
) -> pd.DataFrame:
    """Return a table with a row for each generation, and a column for each metric that its inputs allow."""
    steps = steps_to_measure(run.table, steps)
    texts, reasons = texts_at(run.table, steps), run.table.read("finish_reason")
    spans = [slice(*bounds) for bounds in zip(*text_bounds(run.table, steps), strict=True)]
    words = np.array([count_words(text) for text in texts], float)
    metrics = {"words": words}
    reference = default_column(run.table, reference, "reference")
    if source and not reference:
        warn("`source=` has no effect without a `reference=` to compare the compression with.")
    source = default_column(run.table, source, "source")
    if target:
        errors = words - as_numbers(run.table.column(target), target)
        if not allow_cut_off:
            require_targets_reached(run.table, errors, steps)
        metrics["mae"] = np.abs(errors)
    if reference:
        references = [parse_references(str(value)) for value in run.table.column(reference)]
        if source:
            metrics["delta_cr"] = _delta_cr(texts, [first for first, *_ in references], run.table.column(source))
        metrics |= rouge_and_bleu(texts, references)
    judged = judge(texts) if judge else {}
    if judged:
        metrics["perplexity"] = judged["perplexity"]
    metrics["logprob"] = summed_logprob(run, text_bounds(run.table, steps))
    metrics["finished"] = np.array([ends_a_sentence(text) for text in texts]) & (reasons == "eos")
    if judged:
        metrics["complete"] = judged["complete"]
    metrics["cut_off"] = is_cut_off(run.table)
    metrics["looping"] = np.array(
        [_loops(ids[span].tolist()) for ids, span in zip(run.table.read_steps("token"), spans, strict=True)]
    )
    metrics["nonfinite"] = reasons == "nonfinite"
    metrics |= {name: own_metric(run.table, texts, name, function) for name, function in (own or {}).items()}
    return pd.DataFrame(metrics, dtype=float)


def parse_references(value: str) -> list[str]:
    """Return the gold texts in a cell, which holds either one text or a JSON list of them."""
    listed = parsed(value)
    return listed if isinstance(listed, list) and listed and all(isinstance(x, str) for x in listed) else [value]


def _delta_cr(texts: np.ndarray, golds: Sequence[str], sources: np.ndarray) -> np.ndarray:
    """Return each text's compression ratio minus its gold text's. As in Moon et al., lone punctuation is a word."""
    text, gold, source = (
        np.array([len(split_pieces(str(each))) for each in column]) for column in (texts, golds, sources)
    )
    if not source.all():
        raise StepstoreError("A prompt's source is empty, so it has no compression ratio; check `source=`.")
    return np.asarray((text - gold) / source)


def _loops(tokens: list[int]) -> bool:
    """Tell whether some short sequence of tokens is repeated so often that the text counts as looping."""
    runs = Counter(tuple(tokens[i : i + _LOOP_TOKENS]) for i in range(len(tokens) - _LOOP_TOKENS + 1))
    return max(runs.values(), default=0) >= _LOOP_REPEATS
