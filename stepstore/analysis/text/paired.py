"""Comparing the texts of runs: each metric's mean and standard error, and its difference from a baseline."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import xarray as xr

from stepstore.analysis.common.bootstrap import paired_bootstrap
from stepstore.analysis.common.comparing import Runs, for_each, labelled
from stepstore.errors import StepstoreError
from stepstore.store.format.catalog import factor_name
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import RunLike, reader_of


def require_same_prompts(run: RunReader, baseline: RunReader) -> None:
    if not np.array_equal(run.read("prompt_text"), baseline.read("prompt_text")):
        raise StepstoreError(
            f"{run} and {baseline} have different prompts, so they cannot be paired; compare like runs."
        )


def compare_texts(
    runs: Runs,
    measure: Callable[[RunReader], pd.DataFrame],
    baseline: RunLike | None = None,
    resamples: int = 10_000,
    seed: int = 0,
) -> xr.Dataset:
    """Summarise for each run the table that `measure` returns, which has a row for each prompt."""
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
    """Return the factor of a run's edits, or NaN. If they have several, return the one that ends the run's name."""
    factors = {edit["factor"] for edit in run.edits if "factor" in edit}
    named = [factor for factor in factors if run.group.folder.name.endswith(factor_name("", factor))]
    return float(next(iter(factors if len(factors) == 1 else named), np.nan))
