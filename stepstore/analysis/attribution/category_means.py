"""Averaging per-prompt CWA within categories, with bootstrap intervals and an optional baseline to subtract.

A category is the prompts that have the same values in the `by` columns.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from stepstore.analysis.common.bootstrap import interval, resampled_means, unit_sums
from stepstore.analysis.common.evidence import Evidence, find_pairs
from stepstore.analysis.common.means import Mean, around, widest
from stepstore.analysis.text.categories import Category, CategoryGrid
from stepstore.errors import StepstoreError
from stepstore.reducing.tasks import lazy_array, once
from stepstore.selection.columns import PromptTable

_Sample = tuple[np.ndarray, np.ndarray]
"""The positions of some prompts, and their units of evidence."""
_SUFFIXES = ("", "_low", "_high")


@dataclass(frozen=True)
class Categorised:
    """One run's per-prompt values, and which of its prompts belong to each category."""

    run: PromptTable
    values: xr.Dataset
    members: dict[Category, np.ndarray]
    """The positions of each category's prompts along the `prompt` dimension."""


def compared(own: Categorised, baseline: Categorised | None, by: list[str]) -> list[Categorised]:
    """Return a run, and after it any baseline, with only the categories that both have."""
    sides = [own] if baseline is None else _made_comparable(own, baseline)
    categories = [category for category in sides[0].members if all(category in side.members for side in sides)]
    if not categories:
        raise StepstoreError(f"No category of {', '.join(by) or 'prompts'} has steps in every run; check `by=`.")
    return [replace(side, members={category: side.members[category] for category in categories}) for side in sides]


def category_means(sides: list[Categorised], grid: CategoryGrid, resamples: int, seed: int) -> xr.Dataset:
    """Return each component's mean and 95% interval by category, lazily. A second side's means are subtracted."""
    categories = sides[0].members
    components = sides[0].values[[name for name in sides[0].values if all(name in side.values for side in sides)]]

    # All components go through one task, or Dask would read the activations again for each of them.
    tables = [_flattened(side.values[list(components)]) for side in sides]
    members = dict(zip(map(grid.cells.get, categories), _samples(sides), strict=True))
    shape = (len(_SUFFIXES), *grid.shape, tables[0].shape[1])
    estimates = lazy_array(_estimate, tables, once(members), shape, resamples, seed, shape=shape)
    means = xr.Dataset(coords=grid.axes, attrs=components.attrs).assign(_unflattened(estimates, components, grid))

    is_cut_off = components["cut_off"].to_numpy()
    count = grid.spread({category: len(positions) for category, positions in categories.items()}, fill=0)
    cut_off = grid.spread({category: is_cut_off[positions].mean() for category, positions in categories.items()})
    kept = {name: coord for name, coord in components.coords.items() if "prompt" not in coord.dims}
    return means.assign_coords(kept).assign_coords(count=count, cut_off=cut_off)


def _made_comparable(own: Categorised, baseline: Categorised) -> list[Categorised]:
    sides = [own, baseline]
    if pairs := find_pairs(own.run, baseline.run):  # If one side is a selection, the other is cut down to it.
        sides = [_restricted(side, kept) for side, kept in zip(sides, pairs, strict=True)]
    if not all(np.array_equal(own.values.get(dim, []), baseline.values.get(dim, [])) for dim in ("layer", "head")):
        raise StepstoreError("The baseline has other layers or heads than the run; compare models of one shape.")
    if not any("edit" in side.values for side in sides):
        return sides
    # A run or layer without edits has an edit component of 0.
    edits = [side.values.get("edit", 0 * side.values["mlp"]).fillna(0) for side in sides]
    return [replace(side, values=side.values.assign(edit=edit)) for side, edit in zip(sides, edits, strict=True)]


def _restricted(side: Categorised, kept: np.ndarray) -> Categorised:
    is_kept = np.isin(np.arange(len(side.run)), kept)
    members = {category: each[is_kept[each]] for category, each in side.members.items()}
    return replace(side, members={category: each for category, each in members.items() if len(each)})


def _samples(sides: list[Categorised]) -> Iterator[list[_Sample]]:
    """Yield each category's sample of each side. If the sides have the same prompts, they get the same units."""
    evidence, texts = [Evidence(side.run) for side in sides], [side.run.read("prompt_text") for side in sides]
    evidence[0].note_single_prompts(sides[0].members.values())
    for category in sides[0].members:
        positions = [side.members[category] for side in sides]
        asked = [own[at] for own, at in zip(texts, positions, strict=True)]
        if len(sides) > 1 and set(asked[0]) == set(asked[1]):
            positions = [at[np.argsort(own, kind="stable")] for at, own in zip(positions, asked, strict=True)]
        yield [(at, each.units(at)) for each, at in zip(evidence, positions, strict=True)]


def _flattened(components: xr.Dataset) -> da.Array:
    """Join all components, with their layers and heads, into one (prompt, column) array."""
    n_prompts = components.sizes["prompt"]
    return da.concatenate([da.asarray(each.data).reshape(n_prompts, -1) for each in components.values()], axis=1)


def _unflattened(estimates: da.Array, like: xr.Dataset, grid: CategoryGrid) -> dict[str, Any]:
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
    members: dict[tuple[int, ...], list[_Sample]],
    shape: tuple[int, ...],
    resamples: int,
    seed: int,
) -> np.ndarray:
    """Return the mean, low and high for each cell of the grid and each column. A second table is subtracted."""
    out: Any = np.full(shape, np.nan)
    for cell, samples in members.items():
        mean: Any = 0
        resampled: Any = 0
        for sign, table, (positions, units) in zip((1, -1), tables, samples, strict=False):
            # Sides with as many units get the same seed, and so are resampled in pairs.
            own_seed = seed if units.max() == samples[0][1].max() else [seed, 1]
            values = table[positions]
            mean += sign * values.mean(axis=0, dtype=np.float64)
            resampled += sign * resampled_means(values, units, resamples, own_seed)
        margins = _margins([(table[at], units) for table, (at, units) in zip(tables, samples, strict=True)])
        out[:, *cell] = np.vstack([mean, widest(interval(resampled), around(mean, margins))])
    return out


def _margins(sides: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return the margins of one side's mean, or of its difference from a second's. A side is values and their units."""
    if len(sides) == 1:
        return Mean.of(*sides[0]).margins()
    (own, own_units), (other, other_units) = sides
    if own_units.max() != other_units.max():
        # The error of a difference of independent means is that of one mean, over both sides' weighted deviations.
        parts = [(own - own.mean(axis=0)) / len(own), (other.mean(axis=0) - other) / len(other)]
        units = np.concatenate([own_units, own_units.max() + 1 + other_units])
        return Mean.of(np.concatenate(parts) * len(units), units).margins()
    sums, sizes = unit_sums(other, other_units)
    differences = own - (sums / sizes[:, None])[own_units]
    # Sides that agree in every component are one computation, and no other prompt would tell them apart.
    spread = 0 if np.array_equal(own, other, equal_nan=True) else np.ptp(np.vstack([own, other]), axis=0)
    return Mean.of(differences, own_units, spread).margins()
