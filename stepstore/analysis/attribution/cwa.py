"""Cumulative weighted attribution (CWA): DLA signed by whether each step respects a target length."""

import math
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from stepstore.analysis.attribution.dla import dla
from stepstore.analysis.common.bootstrap import INTERVAL, resampled_means
from stepstore.analysis.common.comparing import side_by_side
from stepstore.analysis.common.graphs import lazy_array, once
from stepstore.analysis.results.array_files import is_array_file, open_arrays
from stepstore.analysis.results.tidy import COMPONENTS
from stepstore.analysis.text.lengths import (
    LENGTH_UNITS,
    SIGN_RULES,
    SignRule,
    as_names,
    group_dimension,
    lengths_by_step,
)
from stepstore.columns import as_numbers, find_column, matches
from stepstore.errors import StepstoreError, require_choice, require_positive
from stepstore.store.format.layout import COLUMN_PREFIX
from stepstore.store.reading.run import Run, RunLike, open_run

Attributed = RunLike | xr.Dataset
"""A run; or its attribution, as the result of `dla` or the path of a `.zarr` or `.h5` file that holds one."""


def cwa(
    runs: Attributed | Sequence[Attributed],
    *,
    target: str,
    by: str | Sequence[str] | None = None,
    heads: bool = False,
    norm: str | None = None,
    sign: str | SignRule = "prose",
    unit: str = "words",
    baseline: Attributed | None = None,
    where: Sequence[str] = (),
    resamples: int = 1000,
    seed: int = 0,
) -> xr.Dataset:
    """The mean over each generation's steps of sign times DLA, lazily: `attn` and `mlp` are (prompt, layer).

    Args:
        target: The column that holds the requested length.
        by: Columns whose groups replace `prompt`; `[]` for one group. Each component then has a 95% bootstrap
            interval, as `attn_low` and `attn_high`.
        norm: As for `dla`: `final` by default, or what a saved attribution used.
        sign: `prose`, `equation`, or `rule(length after each step, target, ended) -> signs`.
        unit: `words`, `characters` or `tokens`.
        baseline: Subtract this run's group means, as in tuned minus base.
        where: Conditions on the prompts, as for `Run.where`.
    """
    require_choice("unit of length", unit, LENGTH_UNITS)
    require_positive(resamples=resamples)
    if isinstance(sign, str):
        require_choice("sign rule", sign, SIGN_RULES)
    rule = SIGN_RULES[sign] if isinstance(sign, str) else sign

    seen: list[xr.Dataset] = []

    def per_prompt(source: Attributed) -> xr.Dataset:
        seen.append(_attribution(source, heads, norm, where))
        for name in ("norm", "of_token", "minus"):
            if seen[-1].attrs[name] != seen[0].attrs[name]:
                raise StepstoreError(
                    f"The attributions differ in {name.removeprefix('of_')}; make them with the same options."
                )
        return _weigh(seen[-1], target, rule, unit)

    subtracted = None if baseline is None else per_prompt(baseline)

    def analyse(source: Attributed) -> xr.Dataset:
        result = per_prompt(source)
        if by is not None or subtracted is not None:
            result = _summarise(result, subtracted, as_names(by or ()), resamples, seed)
        else:
            result = result.drop_vars(
                [k for k, v in result.coords.items() if v.dims == ("prompt",) and k not in ("prompt", "cut_off")]
            )
        return result.assign_attrs(analysis="cwa", target=target, unit=unit, sign=getattr(sign, "__name__", str(sign)))

    if isinstance(runs, Run | str | os.PathLike | xr.Dataset):
        return analyse(runs)
    return side_by_side([analyse(run) for run in runs])


def _attribution(source: Attributed, heads: bool, norm: str | None, where: Sequence[str]) -> xr.Dataset:
    if isinstance(source, str | os.PathLike):
        source = open_arrays(source) if is_array_file(source) else open_run(source)
    if isinstance(source, Run):
        return dla(source.where(*where), heads=heads, norm=norm or "final")
    if source.attrs.get("analysis") != "dla" or "run" in source.dims:
        raise StepstoreError(
            "cwa takes runs or the dla result of one run; save one with: stepstore dla RUN --out F.zarr"
        )
    if norm not in (None, source.attrs["norm"]):
        raise StepstoreError(
            f"The attribution was made with --norm {source.attrs['norm']}; use that, or the run itself."
        )
    if heads and "head" not in source.dims:
        raise StepstoreError("The attribution is not by head; save it again with dla --heads.")
    for condition in where:
        source = source.isel(prompt=matches(condition, partial(_column, source)))
    if not source.sizes["prompt"]:
        raise StepstoreError(f"No prompt has {' and '.join(where)}; loosen the condition.")
    if "head" in source.dims and not heads:
        whole = source["attn"].sum("head", min_count=1) + source["attn_bias"]
        source = source.drop_dims("head").drop_vars("attn_bias").assign(attn=whole)
    return source


def _column(attribution: xr.Dataset, name: str) -> np.ndarray:
    arrays = {str(key).removeprefix(COLUMN_PREFIX): v for key, v in attribution.coords.items() if v.dims == ("prompt",)}
    known = sorted(arrays.keys() - {"prompt"})
    values = arrays[
        find_column(name.removeprefix(COLUMN_PREFIX), known, f"The run {attribution['run'].item()}")
    ].to_numpy()
    return values if values.dtype.kind in "biuf" else values.astype(object)


def _weigh(attribution: xr.Dataset, target: str, rule: SignRule, unit: str) -> xr.Dataset:
    targets = as_numbers(_column(attribution, target), target)
    char_end, n_steps, texts, reasons = (
        attribution[name].to_numpy() for name in ("char_end", "n_steps", "completion", "finish_reason")
    )
    weights = np.full(char_end.shape, np.nan, np.float32)
    for row in np.flatnonzero(n_steps):
        n, ended = n_steps[row], reasons[row] == "eos"
        weights[row, :n] = (
            rule(lengths_by_step(str(texts[row]), char_end[row, :n], ended, unit), targets[row], ended) / n
        )
    components = attribution[[name for name in COMPONENTS if name in attribution]]
    result = (components * xr.DataArray(weights, dims=("prompt", "step"))).sum("step", min_count=1)
    result = result.assign_coords(cut_off=("prompt", reasons == "length"))
    return result.assign_attrs(norm=attribution.attrs["norm"])


def _groups(result: xr.Dataset, by: list[str]) -> dict[tuple[Any, ...], np.ndarray]:
    """The positions of each group's prompts. One without a single step has no value, and is left out."""
    keys = pd.DataFrame({"": 0, **{name: _column(result, name) for name in by}}, index=range(result.sizes["prompt"]))
    grouped = keys[result["n_steps"].to_numpy() > 0].groupby(["", *by])
    return {tuple(key)[1:]: members.index.to_numpy() for key, members in grouped}


def _summarise(result: xr.Dataset, baseline: xr.Dataset | None, by: list[str], resamples: int, seed: int) -> xr.Dataset:
    groups, base_groups = _groups(result, by), None if baseline is None else _groups(baseline, by)
    if baseline is not None and base_groups is not None:
        if not all(np.array_equal(result.get(dim, []), baseline.get(dim, [])) for dim in ("layer", "head")):
            raise StepstoreError("The baseline has other layers or heads than the run; compare models of one shape.")
        groups = {key: members for key, members in groups.items() if key in base_groups}
        if "edit" in result or "edit" in baseline:  # a run without edits has an edit component of 0
            result, baseline = (
                side.assign(edit=side.get("edit", 0 * side["mlp"]).fillna(0)) for side in (result, baseline)
            )
    if not groups:
        raise StepstoreError(f"No group of {', '.join(by) or 'prompts'} has steps in every run; check --by.")
    dims = [group_dimension(name) for name in by]
    levels = [sorted({key[axis] for key in groups}) for axis in range(len(by))]
    cells = [tuple(level.index(value) for level, value in zip(levels, key, strict=True)) for key in groups]
    shape = tuple(map(len, levels))
    members = [(cell, groups[key], base_groups and base_groups[key]) for cell, key in zip(cells, groups, strict=True)]
    names = [name for name in result.data_vars if baseline is None or name in baseline]
    # All components go through one task, or Dask would read the activations again for each.
    sides = [
        da.concatenate([da.asarray(side[name].data).reshape(side.sizes["prompt"], -1) for name in names], axis=1)
        for side in ([result] if baseline is None else [result, baseline])
    ]
    size = (3, *shape, sides[0].shape[1])
    estimates = lazy_array(
        _estimates, da.concatenate(sides), len(sides[0]), once(members), size, resamples, seed, shape=size
    )
    summary, start = xr.Dataset(coords=dict(zip(dims, levels, strict=True)), attrs=result.attrs), 0
    for name in names:
        trailing = result[name].shape[1:]
        own = estimates[..., start : (start := start + math.prod(trailing))].reshape(3, *shape, *trailing)
        for suffix, estimate in zip(("", "_low", "_high"), own, strict=True):
            summary[f"{name}{suffix}"] = ((*dims, *result[name].dims[1:]), estimate)
    count, cut_off = np.zeros(shape, np.int64), np.full(shape, np.nan)
    for cell, positions in zip(cells, groups.values(), strict=True):
        count[cell], cut_off[cell] = len(positions), result["cut_off"].to_numpy()[positions].mean()
    others = {name: coord for name, coord in result.coords.items() if "prompt" not in coord.dims}
    return summary.assign_coords(others).assign_coords(count=(dims, count), cut_off=(dims, cut_off))


def _estimates(
    values: np.ndarray, n_own: int, groups: list[Any], shape: tuple[int, ...], resamples: int, seed: int
) -> np.ndarray:
    """(mean, low, high) by group, from (prompt, component) values. Prompts after the run's own are the baseline's."""
    out = np.full(shape, np.nan)
    for cell, members, base_members in groups:
        sides = [values[members]] + ([] if base_members is None else [-values[n_own + base_members]])
        mean = sum(side.mean(axis=0, dtype=np.float64) for side in sides)
        resampled = sum(resampled_means(side, resamples, seed) for side in sides)
        out[:, *cell] = np.vstack([mean, np.percentile(resampled, INTERVAL, axis=0)])
    return out
