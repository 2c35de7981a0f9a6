"""How the texts of a run differ from those of a baseline, such as the run that it is an edit of."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from stepstore.analysis.common.comparing import Runs, readers_of
from stepstore.analysis.common.evidence import find_pairs, require_pairs
from stepstore.analysis.text.cut_off import require_same_limits
from stepstore.analysis.text.given_tokens import summed_logprob
from stepstore.errors import StepstoreError
from stepstore.selection.endings import is_cut_off
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import RunLike, reader_of
from stepstore.store.reading.table import RunTable
from stepstore.text.formatting import ranges


def diff(run: RunLike, baseline: RunLike, *, prompts: Iterable[int] | None = None) -> pd.DataFrame:
    """Put the texts of a run beside those of a baseline. `word_diff` shows how two of them differ.

    Args:
        run: A run or its path.
        baseline: A run with the same prompts, or the run that they were selected from.
        prompts: The prompts to list, by the baseline's numbers. The default is those whose texts differ.

    Returns:
        A table with each prompt's `completion`, `words` and `finish_reason`, and the baseline's as `words_before` and
        so on.

    Examples:
        >>> edited = ss.intervene(run.select([2, 3]), ss.Zero(ss.Target("mlp_out", 1)), name="ablated", model=model)
        >>> list(ss.diff(edited, run, prompts=[3]))
        ['completion', 'completion_before', 'words', 'words_before', 'finish_reason', 'finish_reason_before']
    """
    after = reader_of(run).table
    before = reader_of(baseline).table
    own, other = require_pairs(after, before)
    columns = {}
    for name in ("completion", "words", "finish_reason"):
        columns[name] = after.read(name)[own]
        columns[f"{name}_before"] = before.read(name)[other]
    table = pd.DataFrame(columns, index=pd.Index(before.prompts[other], name="prompt"))
    if prompts is None:
        return table[_differ(after, before, own, other)]
    numbers = list(prompts)
    if absent := [number for number in numbers if number not in table.index]:
        raise StepstoreError(f"The runs have no prompt {absent[0]} in common; use {ranges(table.index)[:200]}.")
    return table.loc[numbers]


def compare_lengths(runs: Runs | Mapping[str, RunLike], baseline: RunLike | None = None) -> pd.DataFrame:
    """Give a first look at the runs of a sweep. `evaluate` has more metrics, and their intervals.

    Args:
        runs: One run, a list, or what `sweep` returned.
        baseline: The unedited run. It is left out if no run has its prompts and makes its texts in the same way.

    Returns:
        A row for the baseline and for each run, with the mean `words`, `steps` and any `answer_words`, and how many of
        its `texts` were `cut_off` or `nonfinite`. A baseline adds how many texts `changed`, and the change of their
        mean length, `words_diff`. That is NaN if different limits would decide it. The texts of a replay cannot
        change, so it has their mean `logprob` and its `logprob_diff` instead.

    Examples:
        >>> runs = ss.sweep(run.select([0, 1]), {"plain": []}, model=model)
        >>> ss.compare_lengths(runs, run.select([0, 1]))[["texts", "changed"]]
               texts  changed
        run
        main       2     <NA>
        plain      2        0
    """
    opened = readers_of(list(runs.values()) if isinstance(runs, Mapping) else runs)
    rows = [_lengths(run) for run in opened]
    if baseline is not None:
        base = reader_of(baseline)
        changes = [_changes(run, base) for run in opened]
        if any(changes):
            rows = [_lengths(base), *(row | change for row, change in zip(rows, changes, strict=True))]
    table = pd.DataFrame(rows).set_index("run")
    return table.astype({"changed": "Int64"}) if "changed" in table else table


def _lengths(run: RunReader) -> dict[str, Any]:
    table = run.table
    row = {"run": run.name, "texts": len(table), "words": table.read("words").mean(), "steps": table.n_steps.mean()}
    if table.reasoning:
        row["answer_words"] = table.read("answer_words").mean()
    row["cut_off"] = np.count_nonzero(is_cut_off(table))
    row["nonfinite"] = np.count_nonzero(table.read("finish_reason") == "nonfinite")
    if run.settings.replay:
        row["logprob"] = summed_logprob(run).mean()
    return row


def _changes(run: RunReader, baseline: RunReader) -> dict[str, Any]:
    """Return how a run's texts differ from a baseline's, or nothing if the two cannot be compared."""
    if bool(run.settings.replay) != bool(baseline.settings.replay) or run.settings.exact != baseline.settings.exact:
        return {}
    pairs = find_pairs(run.table, baseline.table)
    if pairs is None:
        return {}
    own, other = pairs
    if run.settings.replay:
        return {"logprob_diff": summed_logprob(run)[own].mean() - summed_logprob(baseline)[other].mean()}
    try:
        require_same_limits([run.table, baseline.table])
        words_diff = run.table.answer_words()[own].mean() - baseline.table.answer_words()[other].mean()
    except StepstoreError:
        words_diff = np.nan
    return {"words_diff": words_diff, "changed": np.count_nonzero(_differ(run.table, baseline.table, own, other))}


def _differ(run: RunTable, baseline: RunTable, own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Tell which pairs of texts differ. A leading space does not count, since stores of release 1 can lack it."""
    pairs = zip(run.read("completion")[own], baseline.read("completion")[other], strict=True)
    return np.array([after.lstrip(" ") != before.lstrip(" ") for after, before in pairs], bool)
