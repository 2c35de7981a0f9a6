"""Averaging per-prompt CWA within categories, with bootstrap intervals and an optional baseline to subtract.

A category is the prompts that have the same values in the `by` columns.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from stepstore.analysis.common.bootstrap import interval, resampled_means
from stepstore.analysis.common.graphs import lazy_array, once
from stepstore.analysis.text.lengths import category_dimension
from stepstore.columns import PromptTable
from stepstore.errors import StepstoreError

Category = tuple[Any, ...]
"""A value for each of the `by` columns."""
_SUFFIXES = ("", "_low", "_high")


@dataclass(frozen=True)
class Categorised:
    """One run's per-prompt values, and which of its prompts belong to each category."""

    values: xr.Dataset
    members: dict[Category, np.ndarray]
    """The positions of each category's prompts along the `prompt` dimension."""


def categories_of(table: PromptTable, by: list[str]) -> dict[Category, np.ndarray]:
    """Return the positions of each category's prompts. A prompt without steps has no CWA, and is left out."""
    # The nameless constant column gives one category of all prompts when `by` is empty.
    keys = pd.DataFrame({"": 0, **{name: table.column(name) for name in by}}, index=range(len(table)))
    grouped = keys[table.read("n_steps") > 0].groupby(["", *by])
    return {tuple(key)[1:]: members.index.to_numpy() for key, members in grouped}


def category_means(
    own: Categorised, baseline: Categorised | None, by: list[str], resamples: int, seed: int
) -> xr.Dataset:
    """Return each component's mean and 95% interval by category, lazily. A baseline's means are subtracted."""
    sides = [own] if baseline is None else _made_comparable(own, baseline)
    categories = [category for category in own.members if all(category in side.members for side in sides)]
    if not categories:
        raise StepstoreError(f"No category of {', '.join(by) or 'prompts'} has steps in every run; check --by.")
    grid = _Grid(by, categories)
    components = sides[0].values[[name for name in sides[0].values if all(name in side.values for side in sides)]]

    # All components go through one task, or Dask would read the activations again for each of them.
    tables = [_flattened(side.values[list(components)]) for side in sides]
    members = {grid.cell(category): [side.members[category] for side in sides] for category in categories}
    shape = (len(_SUFFIXES), *grid.shape, tables[0].shape[1])
    estimates = lazy_array(_estimate, tables, once(members), shape, resamples, seed, shape=shape)
    means = xr.Dataset(coords=grid.levels, attrs=components.attrs).assign(_unflattened(estimates, components, grid))

    count, cut_off = np.zeros(grid.shape, np.int64), np.full(grid.shape, np.nan)
    for cell, (positions, *_) in members.items():
        count[cell], cut_off[cell] = len(positions), components["cut_off"].to_numpy()[positions].mean()
    kept = {name: coord for name, coord in components.coords.items() if "prompt" not in coord.dims}
    return means.assign_coords(kept).assign_coords(count=(grid.dims, count), cut_off=(grid.dims, cut_off))


class _Grid:
    """The result's dimensions: one for each `by` column, along which its values are sorted."""

    def __init__(self, by: list[str], categories: list[Category]) -> None:
        self.dims = [category_dimension(name) for name in by]
        self.levels = {dim: sorted({each[axis] for each in categories}) for axis, dim in enumerate(self.dims)}
        self.shape = tuple(len(self.levels[dim]) for dim in self.dims)

    def cell(self, category: Category) -> tuple[int, ...]:
        return tuple(self.levels[dim].index(value) for dim, value in zip(self.dims, category, strict=True))


def _made_comparable(own: Categorised, baseline: Categorised) -> list[Categorised]:
    sides = [own, baseline]
    if not all(np.array_equal(own.values.get(dim, []), baseline.values.get(dim, [])) for dim in ("layer", "head")):
        raise StepstoreError("The baseline has other layers or heads than the run; compare models of one shape.")
    if not any("edit" in side.values for side in sides):
        return sides
    # A run or layer without edits has an edit component of 0.
    edits = [side.values.get("edit", 0 * side.values["mlp"]).fillna(0) for side in sides]
    return [replace(side, values=side.values.assign(edit=edit)) for side, edit in zip(sides, edits, strict=True)]


def _flattened(components: xr.Dataset) -> da.Array:
    """Join all components, with their layers and heads, into one (prompt, column) array."""
    n_prompts = components.sizes["prompt"]
    return da.concatenate([da.asarray(each.data).reshape(n_prompts, -1) for each in components.values()], axis=1)


def _unflattened(estimates: da.Array, like: xr.Dataset, grid: _Grid) -> dict[str, Any]:
    """Undo `_flattened`: split the last axis into the components of `like`, each with its mean and interval."""
    variables, start = {}, 0
    for name, component in like.items():
        inner_dims, inner_shape = component.dims[1:], component.shape[1:]
        stop = start + math.prod(inner_shape)
        for suffix, values in zip(_SUFFIXES, estimates[..., start:stop], strict=True):
            variables[f"{name}{suffix}"] = ((*grid.dims, *inner_dims), values.reshape((*grid.shape, *inner_shape)))
        start = stop
    return variables


def _estimate(
    tables: list[np.ndarray],
    members: dict[tuple[int, ...], list[np.ndarray]],
    shape: tuple[int, ...],
    resamples: int,
    seed: int,
) -> np.ndarray:
    """Return the mean, low and high for each cell of the grid and each column. A second table is subtracted."""
    out: Any = np.full(shape, np.nan)
    for cell, positions in members.items():
        sides = [sign * table[rows] for sign, table, rows in zip((1, -1), tables, positions, strict=False)]
        mean = sum(side.mean(axis=0, dtype=np.float64) for side in sides)
        # Both sides use the same seed, so sides of equal size are resampled in pairs.
        resampled = np.sum([resampled_means(side, resamples, seed) for side in sides], axis=0)
        out[:, *cell] = np.vstack([mean, interval(resampled)])
    return out
