"""The lengths of generations, step by step and against a target, and the signs that CWA gives their steps."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from stepstore.analysis.common.comparing import Runs, for_each, labelled
from stepstore.choices import LENGTH_UNITS
from stepstore.columns import as_numbers
from stepstore.errors import require_choice
from stepstore.store.reading.ragged import Ragged
from stepstore.store.reading.reader import RunReader

SignRule = Callable[[np.ndarray, float, bool], np.ndarray]
"""A function that returns each step's sign for one generation.

It takes the length after each step, the target length, and whether the last step is an end token.
"""
_RESULT_NAMES = (
    "prompt step layer head unit model run fingerprint component value low high count cut_off "
    "mean std min q25 median q75 max mae se mae_se embed attn attn_bias mlp edit bias softcap remainder"
)
_WORD_FROM_ITS_FIRST_LETTER = re.compile(r"[^\W_]\S*")


def lengths_by_step(completion: str, char_end: np.ndarray, ended: bool, unit: str) -> np.ndarray:
    """Return a text's length after each step: the words begun, the characters completed or the tokens written."""
    if unit == "tokens":
        return np.minimum(np.arange(1, len(char_end) + 1), len(char_end) - ended)
    if unit == "characters":
        return char_end
    starts = [match.start() for match in _WORD_FROM_ITS_FIRST_LETTER.finditer(completion)]
    return np.searchsorted(starts, char_end)


def lengths_of(run: RunReader, unit: str) -> Ragged:
    """Return each generation's length after each of its steps."""
    require_choice("unit of length", unit, LENGTH_UNITS)
    generations = zip(
        run.read("completion"), run.read_steps("char_end"), run.read("finish_reason") == "eos", strict=True
    )
    return Ragged.join((np.maximum.accumulate(lengths_by_step(*each, unit)) for each in generations), np.int32)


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


def as_names(by: str | Sequence[str]) -> list[str]:
    return [by] if isinstance(by, str) else list(by)


def category_dimension(column: str) -> str:
    """Name a result's dimension for a `by` column. It gets the prefix `col_` if results already use that name."""
    return f"col_{column}" if column in _RESULT_NAMES.split() else column


def length_errors(run: RunReader, target: str, unit: str) -> pd.Series:
    """Return each generation's length minus its value in the column `target`."""
    final = np.array([lengths.max(initial=0) for lengths in lengths_of(run, unit)])
    return pd.Series(final - as_numbers(run.column(target), target))


def _within_whiskers(errors: pd.Series) -> pd.Series:
    low, high = errors.quantile([0.25, 0.75])
    return errors.between(low - 1.5 * (high - low), high + 1.5 * (high - low))


def length_error(
    runs: Runs, *, target: str, by: str | Sequence[str] = (), unit: str = "words", outliers: bool = True
) -> xr.Dataset:
    """Describe how far the texts' lengths are from their targets. This reads the texts, and no activations.

    Args:
        runs: A run or its path. A list of them adds the dimensions `model` and `run`.
        target: The column that holds each prompt's requested length.
        by: Columns to break the statistics down by. Each becomes a dimension.
        unit: What length is counted in: `words`, `characters` or `tokens`.
        outliers: If false, leave out the errors that lie past the whiskers of their category's box plot.

    Returns:
        The `count`, `mean`, `std`, `min`, `q25`, `median`, `q75` and `max` of length minus target, and its mean
        absolute value `mae`. `se` and `mae_se` are the standard errors of the two means. `cut_off` is the fraction of
        texts that reached the token limit.

    Examples:
        >>> ss.length_error(run, target="n", by="n")["count"].to_series().to_dict()
        {5: 8.0, 10: 8.0}
    """

    def analyse(run: RunReader) -> xr.Dataset:
        error, cut_off = length_errors(run, target, unit), pd.Series(run.read("finish_reason") == "length")
        keys = [pd.Series(run.column(name), name=category_dimension(name)) for name in as_names(by)]
        categories = keys or [pd.Series(0, error.index, name="all")]
        if not outliers:
            kept = error.groupby(categories, dropna=False).transform(_within_whiskers)
            error, cut_off = error[kept], cut_off[kept]
        signed, absolute = error.groupby(categories), error.abs().groupby(categories)
        table = signed.describe().rename(columns={"25%": "q25", "50%": "median", "75%": "q75"})
        table = table.assign(mae=absolute.mean(), se=signed.sem(), mae_se=absolute.sem())
        result = table.assign(cut_off=cut_off.groupby(categories).mean()).to_xarray()
        return labelled(result if keys else result.squeeze(drop=True), run, "length_error", target=target, unit=unit)

    return for_each(runs, analyse)
