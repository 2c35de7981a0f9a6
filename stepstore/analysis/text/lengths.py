"""Lengths of generations, step by step and against a target, and the signs that CWA gives their steps."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from stepstore.analysis.common.comparing import Runs, for_each, labelled
from stepstore.choices import LENGTH_UNITS
from stepstore.columns import as_numbers
from stepstore.errors import require_choice
from stepstore.store.reading.reader import RunReader

SignRule = Callable[[np.ndarray, float, bool], np.ndarray]
"""`rule(length after each step, target, whether the last step is an end token)` gives each step's sign."""
_RESULT_NAMES = (
    "prompt step layer head unit model run fingerprint component value low high count cut_off "
    "mean std min q25 median q75 max mae se mae_se embed attn attn_bias mlp edit bias softcap remainder"
)
_WORD_FROM_ITS_FIRST_LETTER = re.compile(r"[^\W_]\S*")


def lengths_by_step(completion: str, char_end: np.ndarray, ended: bool, unit: str) -> np.ndarray:
    """The words begun, characters complete or tokens written, up to and including each step."""
    if unit == "tokens":
        return np.minimum(np.arange(1, len(char_end) + 1), len(char_end) - ended)
    if unit == "characters":
        return char_end
    starts = [match.start() for match in _WORD_FROM_ITS_FIRST_LETTER.finditer(completion)]
    return np.searchsorted(starts, char_end)


def length_grid(run: RunReader, unit: str) -> np.ndarray:
    """(prompt, step) lengths, with the final one repeated past each end."""
    require_choice("unit of length", unit, LENGTH_UNITS)
    char_end = run.read("char_end")
    grid = np.zeros(char_end.shape, np.int32)
    for row, (text, n, reason) in enumerate(
        zip(run.read("completion"), run.n_steps, run.read("finish_reason"), strict=True)
    ):
        grid[row, :n] = lengths_by_step(text, char_end[row, :n], reason == "eos", unit)
    return np.maximum.accumulate(grid, axis=1)


def equation_signs(lengths: np.ndarray, target: float, ended: bool) -> np.ndarray:
    return np.where(lengths <= target, 1.0, -1.0)


def prose_signs(lengths: np.ndarray, target: float, ended: bool) -> np.ndarray:
    signs = equation_signs(lengths, target, ended)
    if ended and lengths[-1] < target:
        signs[-1] = -1
    return signs


SIGN_RULES: dict[str, SignRule] = {"prose": prose_signs, "equation": equation_signs}


def as_names(by: str | Sequence[str]) -> list[str]:
    return [by] if isinstance(by, str) else list(by)


def category_dimension(column: str) -> str:
    """A column's name as a dimension of a result, which keeps clear of the result's own names."""
    return f"col_{column}" if column in _RESULT_NAMES.split() else column


def length_errors(run: RunReader, target: str, unit: str) -> pd.Series:
    return pd.Series(length_grid(run, unit)[:, -1] - as_numbers(run.column(target), target))


def _within_whiskers(errors: pd.Series) -> pd.Series:
    low, high = errors.quantile([0.25, 0.75])
    return errors.between(low - 1.5 * (high - low), high + 1.5 * (high - low))


def length_error(
    runs: Runs, *, target: str, by: str | Sequence[str] = (), unit: str = "words", outliers: bool = True
) -> xr.Dataset:
    """Describe generated length minus the column `target`, for each group of prompts. Reads only small arrays.

    Gives `count`, `mean`, `std`, `min`, `q25`, `median`, `q75`, `max`, `mae`, the standard errors `se` and `mae_se`,
    and the share `cut_off` by the limit. `outliers=False` leaves out what lies past a group's box-plot whiskers.
    """

    def analyse(run: RunReader) -> xr.Dataset:
        error, cut_off = length_errors(run, target, unit), pd.Series(run.read("finish_reason") == "length")
        keys = [pd.Series(run.column(name), name=category_dimension(name)) for name in as_names(by)]
        groups = keys or [pd.Series(0, error.index, name="all")]
        if not outliers:
            kept = error.groupby(groups, dropna=False).transform(_within_whiskers)
            error, cut_off = error[kept], cut_off[kept]
        signed, absolute = error.groupby(groups), error.abs().groupby(groups)
        table = signed.describe().rename(columns={"25%": "q25", "50%": "median", "75%": "q75"})
        table = table.assign(mae=absolute.mean(), se=signed.sem(), mae_se=absolute.sem())
        result = table.assign(cut_off=cut_off.groupby(groups).mean()).to_xarray()
        return labelled(result if keys else result.squeeze(drop=True), run, "length_error", target=target, unit=unit)

    return for_each(runs, analyse)
