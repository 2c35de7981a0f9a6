"""Comparing runs' texts: means with standard errors, and paired bootstraps against a baseline."""

import difflib
import re
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from stepstore.analyze.comparing import Runs, for_each, labelled
from stepstore.errors import StepstoreError, require_positive
from stepstore.extract.source import ModelLike, ModelSource
from stepstore.intervene.metrics import text_metrics
from stepstore.intervene.sweeps import factor_name
from stepstore.store.columns import fold
from stepstore.store.run import RunLike, RunReader, reader_of


def paired_bootstrap(differences: np.ndarray, resamples: int, seed: int) -> dict[str, float]:
    """The mean difference, its 95% percentile interval, and the two-sided p-value of no difference."""
    from scipy import stats

    known = differences[~np.isnan(differences)]
    if len(known) < 2:
        return {"diff": known.mean() if len(known) else np.nan, "diff_low": np.nan, "diff_high": np.nan, "p": np.nan}
    batch, random = max(1, 2_000_000 // len(known)), np.random.default_rng(seed)
    result = stats.bootstrap([known], np.mean, n_resamples=resamples, batch=batch, method="percentile", rng=random)
    means, (low, high) = result.bootstrap_distribution, result.confidence_interval
    tail = (min((means <= 0).sum(), (means >= 0).sum()) + 1) / (resamples + 1)
    return {"diff": known.mean(), "diff_low": low, "diff_high": high, "p": min(1.0, 2 * tail)}


def require_same_prompts(run: RunReader, baseline: RunReader) -> None:
    if not np.array_equal(run.read("prompt_text"), baseline.read("prompt_text")):
        raise StepstoreError(
            f"{run} and {baseline} have different prompts, so they cannot be paired; compare like runs."
        )


def default_column(run: RunReader, given: str | None, name: str) -> str | None:
    return given or (name if name in map(fold, run.user_columns) else None)


def evaluate(
    runs: Runs,
    *,
    baseline: RunLike | None = None,
    source: str | None = None,
    reference: str | None = None,
    target: str | None = None,
    judge: ModelLike | None = None,
    tokenizer: Any = None,
    resamples: int = 10_000,
    seed: int = 0,
) -> xr.Dataset:
    """Read runs' texts and score them: `mean`, `se` and `count` along `metric`.

    A baseline with the same prompts adds `diff`, `diff_low`, `diff_high` and `p`, from a paired bootstrap.
    docs/methods.md defines the metrics.

    Args:
        source: The column of source texts, for delta CR. By default `source`, if there is one.
        reference: The column of gold texts, or JSON lists of them. By default `reference`, if there is one.
        target: The column of requested lengths in words, for the MAE.
        judge: A model, for perplexity.
    """
    require_positive(resamples=resamples)
    judging = None if judge is None else ModelSource(judge, tokenizer)

    def measure(run: RunReader) -> pd.DataFrame:
        columns = default_column(run, source, "source"), default_column(run, reference, "reference")
        return text_metrics(run, *columns, target, judging)

    base = None if baseline is None else reader_of(baseline)
    base_values = None if base is None else measure(base)

    def analyse(run: RunReader) -> xr.Dataset:
        values = measure(run)
        table = pd.DataFrame({"mean": values.mean(), "se": values.sem(), "count": values.count()})
        if base is not None and base_values is not None:
            require_same_prompts(run, base)
            differences = (values - base_values)[values.columns]
            tests = {name: paired_bootstrap(column.to_numpy(), resamples, seed) for name, column in differences.items()}
            table = table.join(pd.DataFrame(tests).T)
        result = xr.Dataset(
            {name: ("metric", column.to_numpy()) for name, column in table.items()}, {"metric": list(table.index)}
        )
        return labelled(result.assign(factor=_factor(run)), run, "evaluate")

    return for_each(runs, analyse)


def _factor(run: RunReader) -> float:
    """The one factor of a run's edits; of several, the one that its name ends with."""
    factors = {edit["factor"] for edit in run.group.attrs["edits"] if "factor" in edit}
    named = [factor for factor in factors if run.group.folder.name.endswith(factor_name("", factor))]
    return float(next(iter(factors if len(factors) == 1 else named), np.nan))


def word_diff(before: str, after: str) -> str:
    """`after`, with the words that it dropped as `[-old-]` and those that it added as `{+new+}`."""
    old, new = re.findall(r"\S+", before), re.findall(r"\S+", after)
    pieces = []
    for tag, i, j, k, m in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if tag == "equal":
            pieces += old[i:j]
        else:
            pieces += [f"[-{' '.join(old[i:j])}-]"] * (j > i) + [f"{{+{' '.join(new[k:m])}+}}"] * (m > k)
    return " ".join(pieces)
