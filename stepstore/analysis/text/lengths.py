"""The lengths of generations, step by step and against a target, and the signs that CWA gives their steps."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from stepstore.analysis.common.bootstrap import standard_error
from stepstore.analysis.common.comparing import Runs, combined, is_one_run, labelled, readers_of
from stepstore.analysis.common.evidence import Evidence
from stepstore.analysis.common.means import Mean
from stepstore.analysis.text.categories import Category, CategoryGrid, categories_of
from stepstore.analysis.text.cut_off import note_all_cut_off, require_same_limits, require_targets_reached
from stepstore.arguments.checks import require_choice
from stepstore.arguments.choices import LENGTH_UNITS
from stepstore.errors import StepstoreError
from stepstore.selection.columns import PromptTable
from stepstore.selection.endings import is_cut_off
from stepstore.selection.steps import Steps
from stepstore.selection.text_spans import TextSpans, steps_to_measure
from stepstore.selection.values import as_list, as_numbers
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.table import RunTable
from stepstore.text.words import word_starts

SignRule = Callable[[np.ndarray, float, bool], np.ndarray]
"""A function that returns each step's sign for one generation.

It takes the length after each step, the target length, and whether the last step is an end token.
"""


def lengths_by_step(completion: str, char_end: np.ndarray, ended: bool, unit: str) -> np.ndarray:
    """Return a text's length after each step: the words begun, the characters completed or the tokens written."""
    if unit == "tokens":
        return np.minimum(np.arange(1, len(char_end) + 1), len(char_end) - ended)
    if unit == "characters":
        return char_end
    return np.searchsorted(word_starts(completion), char_end)


def lengths_within(run: PromptTable, unit: str, steps: Steps | None) -> Iterator[tuple[slice, np.ndarray, bool]]:
    """Measure each generation at some steps, as if they were all of it.

    Yield its steps, the length after each, and whether the last of them is an end token.
    """
    require_choice("unit of length", unit, LENGTH_UNITS)
    spans = TextSpans.of(run, steps)
    ended = (run.read("finish_reason") == "eos") & (spans.stops == run.n_steps)
    for place, (completion, char_end) in enumerate(
        zip(run.read("completion"), run.read_steps("char_end"), strict=True)
    ):
        text, ends = spans.cut(place, str(completion), char_end)
        yield (
            slice(spans.starts[place], spans.stops[place]),
            lengths_by_step(text, ends, ended[place], unit),
            ended[place],
        )


def equation_signs(lengths: np.ndarray, target: float, ended: bool) -> np.ndarray:
    """Give +1 to the steps that are within the target, and -1 to the others, as in Rocchetti and Ferrara."""
    return np.where(lengths <= target, 1.0, -1.0)


def prose_signs(lengths: np.ndarray, target: float, ended: bool) -> np.ndarray:
    """Give the signs of `equation_signs`, but -1 to an early end token, as in Rocchetti and Ferrara's prose."""
    signs = equation_signs(lengths, target, ended)
    if ended and lengths[-1] < target:
        signs[-1] = -1
    return signs


SIGN_RULES: dict[str, SignRule] = {"prose": prose_signs, "equation": equation_signs}


def length_errors(
    run: RunTable, target: str, unit: str, steps: Steps | None = None, *, allow_cut_off: bool = False
) -> pd.Series:
    """Return each generation's length minus its value in the column `target`."""
    steps = steps_to_measure(run, steps)
    final = np.array([lengths.max(initial=0) for _, lengths, _ in lengths_within(run, unit, steps)])
    errors = final - as_numbers(run.column(target), target)
    if not allow_cut_off:
        require_targets_reached(run, errors, steps)
    return pd.Series(errors)


def _within_whiskers(errors: np.ndarray) -> np.ndarray:
    low, high = np.quantile(errors, [0.25, 0.75])
    return np.asarray((errors >= low - 1.5 * (high - low)) & (errors <= high + 1.5 * (high - low)))


def _statistics(errors: np.ndarray, units: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    # Where nearly all texts meet their target, another might still miss it by its whole length.
    absolute = Mean.of(np.abs(errors), units, spread=max(1, targets.max()))
    low, high = absolute.interval()
    return {
        "count": len(errors),
        "mean": errors.mean(),
        "std": errors.std(ddof=1) if len(errors) > 1 else np.nan,
        **dict(zip(("min", "q25", "median", "q75", "max"), np.quantile(errors, np.linspace(0, 1, 5)), strict=True)),
        "mae": float(absolute.value),
        "se": standard_error(errors, units),
        "mae_se": float(absolute.se),
        "mae_low": np.maximum(low, 0),
        "mae_high": high,
        "n_units": absolute.n_units,
    }


def length_error(
    runs: Runs,
    *,
    target: str,
    by: str | Sequence[str] = (),
    unit: str = "words",
    outliers: bool = True,
    steps: Steps | None = None,
    allow_cut_off: bool = False,
) -> xr.Dataset:
    """Describe how far the texts' lengths are from their targets. This reads the texts, and no activations.

    Args:
        runs: A run or its path. A list of them adds the dimensions `model` and `run`.
        target: The column that holds each prompt's requested length.
        by: Columns to break the statistics down by. Each becomes a dimension. If that grid would be large and nearly
            empty, they are coordinates along one dimension, `combination`.
        unit: What length is counted in: `words`, `characters` or `tokens`.
        outliers: If false, leave out the errors that lie past the whiskers of their category's box plot.
        steps: Measure the `answer`, the `reasoning` or `all` of each text, or a range of its steps. The default is the
            answer.
        allow_cut_off: Accept texts that were cut off before they passed their target, and runs under different limits.

    Returns:
        The `count`, `mean`, `std`, `min`, `q25`, `median`, `q75` and `max` of length minus target, and its mean
        absolute value `mae`. That has a 95% interval from `mae_low` to `mae_high`. `se` and `mae_se` are the standard
        errors of the two means, and the coordinate `n_units` says how many independent prompts they rest on. `cut_off`
        is the fraction of texts that did not end by themselves.

    Examples:
        >>> ss.length_error(run, target="n", by="n", allow_cut_off=True)["count"].to_series().to_dict()
        {5: 8.0, 10: 8.0}
    """
    opened = readers_of(runs)
    tables = [run.table for run in opened]
    if not allow_cut_off:
        require_same_limits(tables)

    names = as_list(by)
    divided = [categories_of(run.table, names, np.ones(len(run.table), bool)) for run in opened]
    grid = CategoryGrid(names, itertools.chain(*divided))

    def analyse(run: RunReader, categories: dict[Category, np.ndarray]) -> xr.Dataset:
        if not categories:
            raise StepstoreError(f"No prompt of {run} has a value for {' and '.join(names)}; check `by=`.")
        errors = length_errors(run.table, target, unit, steps, allow_cut_off=allow_cut_off).to_numpy()
        targets = as_numbers(run.table.column(target), target)
        cut_off, evidence = is_cut_off(run.table), Evidence(run.table)
        evidence.note_single_prompts(categories.values())
        columns: dict[str, dict[Category, float]] = defaultdict(dict)
        for category, members in categories.items():
            kept = members if outliers else members[_within_whiskers(errors[members])]
            for name, value in _statistics(errors[kept], evidence.units(kept), targets[kept]).items():
                columns[name][category] = value
            columns["cut_off"][category] = cut_off[kept].mean()
        result = xr.Dataset({name: grid.spread(values) for name, values in columns.items()}, grid.axes)
        return labelled(result.set_coords("n_units"), run, "length_error", target=target, unit=unit)

    results = list(map(analyse, opened, divided))
    note_all_cut_off(tables)
    return grid.with_columns(combined(results, tables, alone=is_one_run(runs)))
