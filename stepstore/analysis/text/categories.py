"""Dividing prompts into categories by their values in the `by` columns, and the dimensions of a result for those."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from stepstore.messages.notes import warn
from stepstore.selection.columns import PromptTable
from stepstore.selection.values import as_categories, holds_numbers

Category = tuple[Any, ...]
"""A value for each of the `by` columns."""
_COMBINATION = "combination"
_SMALL_GRID, _CELLS_A_CATEGORY = 10_000, 10
_RESULT_NAMES = (
    f"prompt step layer head unit model run fingerprint component value low high count cut_off {_COMBINATION} "
    "mean std min q25 median q75 max mae se mae_se mae_low mae_high n_units "
    "embed attn attn_bias mlp layer_embed edit bias softcap remainder"
)


def categories_of(run: PromptTable, by: list[str], kept: np.ndarray) -> dict[Category, np.ndarray]:
    """Return the positions of the prompts that have the same values in some columns, among those that are `kept`."""
    # The nameless constant column gives one category of all prompts when `by` is empty.
    keys = pd.DataFrame({"": 0, **{name: as_categories(run.column(name)) for name in by}}, index=range(len(run)))[kept]
    for name, count in keys.isna().sum().items():
        if count:
            warn(f"{count} prompts of {run} have an empty {name!r}, and are left out.")
    return {tuple(key)[1:]: members.index.to_numpy() for key, members in keys.groupby(["", *by])}


def category_dimension(column: str) -> str:
    """Name a result's dimension for a `by` column. It gets the prefix `col_` if results already use that name."""
    return f"col_{column}" if column in _RESULT_NAMES.split() else column


class CategoryGrid:
    """The dimensions of a result by category: one for each `by` column, along which its values are sorted.

    If that grid would be large and nearly empty, there is one dimension instead, of the combinations that occur.
    """

    def __init__(self, by: list[str], categories: Iterable[Category]) -> None:
        names, distinct = [category_dimension(name) for name in by], set(categories)
        levels = [_in_order({each[axis] for each in distinct}) for axis in range(len(by))]
        places = [{value: place for place, value in enumerate(values)} for values in levels]
        self.cells = {each: tuple(own[value] for own, value in zip(places, each, strict=True)) for each in distinct}
        """The index of each category in an array of the result."""
        self.axes = {name: pd.Index(values) for name, values in zip(names, levels, strict=True)}
        self._labels: dict[str, Any] = {}
        if math.prod(map(len, levels)) > max(_SMALL_GRID, _CELLS_A_CATEGORY * len(distinct)):
            listed = sorted(distinct, key=self.cells.__getitem__)
            self.cells = {each: (place,) for place, each in enumerate(listed)}
            self.axes = {_COMBINATION: pd.Index(np.arange(len(listed)))}
            columns = pd.DataFrame(listed, columns=names)
            self._labels = {name: (_COMBINATION, columns[name].to_numpy()) for name in names}
        self.dims, self.shape = list(self.axes), tuple(map(len, self.axes.values()))

    def spread(self, values: dict[Category, float], fill: float = np.nan) -> xr.Variable:
        """Lay out one number for each of some categories. The other cells get `fill`."""
        out = np.full(self.shape, fill)
        for category, value in values.items():
            out[self.cells[category]] = value
        return xr.Variable(self.dims, out)

    def with_columns(self, result: xr.Dataset) -> xr.Dataset:
        """Give a result the `by` columns as coordinates, if they are not its dimensions."""
        return result.assign_coords(self._labels)


def _in_order(values: set[Any]) -> list[Any]:
    """Sort a column's values. Texts such as 0.50 are sorted as the numbers that they spell."""
    if holds_numbers(np.array(list(values), object)):
        return sorted(values, key=float)
    return sorted(values, key=lambda value: (isinstance(value, str), value))
