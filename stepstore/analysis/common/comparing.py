"""Running one analysis over several runs, and putting their results side by side."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from stepstore.analysis.common.step_grid import BOUNDS, CHUNK_PROMPTS, allow_to_zarr, fill_of, on_grid, step_chunks
from stepstore.errors import StepstoreError
from stepstore.selection.columns import PromptTable
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import Run, RunLike, reader_of

Runs = RunLike | Sequence[RunLike]


def labelled(result: xr.Dataset, run: RunReader, analysis: str, **attrs: str | float) -> xr.Dataset:
    """Add to a result the run that it came from, the name of the analysis, and the options that shaped it."""
    coords = {"model": run.model_name, "run": run.name, "fingerprint": run.model.fingerprint}
    result = result.assign_coords(coords).assign_attrs(analysis=analysis, **attrs)
    allow_to_zarr(*result.variables.values())
    return result


def is_one_run(runs: object) -> bool:
    """Tell a run, its path or its attribution from a list of them."""
    return isinstance(runs, Run | str | os.PathLike | xr.Dataset)


def listed(runs: Any) -> list[Any]:
    return [runs] if is_one_run(runs) else list(runs)


def readers_of(runs: Runs) -> list[RunReader]:
    """Open one run, or each of a list."""
    return [reader_of(run) for run in listed(runs)]


def for_each(runs: Runs, analyse: Callable[[RunReader], xr.Dataset]) -> xr.Dataset:
    """Open and analyse one run, or each of a list. A list adds the dimensions `model` and `run` to the result."""
    return analysed(readers_of(runs), analyse, alone=is_one_run(runs))


def analysed(opened: Sequence[RunReader], analyse: Callable[[RunReader], xr.Dataset], *, alone: bool) -> xr.Dataset:
    """Do the same for runs that are open already."""
    return combined(list(map(analyse, opened)), [run.table for run in opened], alone=alone)


def combined(results: list[xr.Dataset], runs: Sequence[PromptTable], *, alone: bool) -> xr.Dataset:
    """Put the results of some runs side by side, unless there is one run that was given `alone` and not in a list."""
    return results[0] if alone else _side_by_side(_by_original_prompt(results, runs))


def _by_original_prompt(results: list[xr.Dataset], runs: Sequence[PromptTable]) -> list[xr.Dataset]:
    """Give the prompts of a run that was made from a selection their old numbers, so that the right ones line up."""
    numbers = [run.original_prompts() for run in runs] if any("prompt" in each.dims for each in results) else []
    if all(np.array_equal(each, numbers[0]) for each in numbers):
        return results
    return [
        result.assign_coords(prompt=own) if (np.diff(own) > 0).all() else result
        for result, own in zip(results, numbers, strict=True)
    ]


def _side_by_side(results: Sequence[xr.Dataset]) -> xr.Dataset:
    """Join results along `model` and `run`, with NaN where a model lacks a run, layer or prompt.

    What has a value for each step is filled with its own padding instead, so that the padding need never be computed.
    """
    if not results:
        raise StepstoreError("The list of runs is empty; give at least one.")
    by_model: dict[str, dict[str, xr.Dataset]] = {}
    axes = [result["step"].to_numpy() for result in results if on_grid(result)] or [np.zeros(1, int)]
    steps = range(min(axis[0] for axis in axes), max(axis[-1] for axis in axes) + 1)
    for result in results:
        model, run = str(result["model"].item()), str(result["run"].item())
        if run in by_model.setdefault(model, {}):
            raise StepstoreError(f"Two of the runs are called {model}/{run}; rename one's folder, or drop it.")
        flat = result.reset_coords().drop_vars(BOUNDS, errors="ignore")
        flat = flat.assign({name: flat[name].chunk(_chunks(result)) for name in on_grid(flat) if not flat[name].chunks})
        flat = _lengthened(flat, steps)
        # Booleans become floats, so that the join can fill their gaps with NaN.
        booleans = [name for name, values in flat.items() if values.dtype == bool and name not in on_grid(flat)]
        by_model[model][run] = flat.assign({name: flat[name].astype("float32") for name in booleans})
    models = [_join(list(runs.values()), "run", list(runs)) for runs in by_model.values()]
    joined = _join(models, "model", list(by_model))
    if not on_grid(joined):
        return joined
    starts, stops = (
        xr.concat([result[name].reset_coords(drop=True) for result in results], "run", join="outer") for name in BOUNDS
    )
    widest = starts.where(starts < stops).min("run"), stops.where(starts < stops).max("run")
    allow_to_zarr(*joined.variables.values())
    return joined.assign_coords({name: each.fillna(0).astype(int) for name, each in zip(BOUNDS, widest, strict=True)})


def _lengthened(result: xr.Dataset, steps: range) -> xr.Dataset:
    """Pad a result to more steps, in chunks of their own. The join would mix the padding with the values."""
    if not on_grid(result) or result.sizes["step"] == len(steps):
        return result
    longer, sizes = {}, (int(result["step"][0]) - steps.start, steps[-1] - int(result["step"][-1]))
    for name in on_grid(result):
        values, axis = result[name].data, result[name].dims.index("step")
        chunks = [(*values.chunks[:axis], (size,), *values.chunks[axis + 1 :]) for size in sizes]
        before, after = (
            da.full(tuple(map(sum, each)), fill_of(values.dtype), dtype=values.dtype, chunks=each) for each in chunks
        )
        longer[name] = result[name].dims, da.concatenate([before, values, after], axis)
    return result.drop_dims("step").assign_coords(step=steps).assign(longer)[list(result)]


def _join(results: list[xr.Dataset], dim: str, names: list[str]) -> xr.Dataset:
    bare = [result.drop_vars(["model", "run"] if dim == "run" else []) for result in results]
    fills = {name: fill_of(result[name].dtype) for result in results for name in on_grid(result)}
    joined = xr.concat(
        bare, dim, data_vars="all", coords="minimal", join="outer", fill_value=fills, combine_attrs="drop_conflicts"
    )
    return joined.assign_coords({dim: names})


def _chunks(result: xr.Dataset) -> dict[str, Any]:
    """Return how the result's lazy variables are chunked by prompt and step, for its other variables to match."""
    like = next((result[name].chunksizes for name in on_grid(result) if result[name].chunks), {})
    default = {"prompt": CHUNK_PROMPTS, "step": step_chunks(range(result.sizes["step"]))}
    return {dim: like.get(dim, sizes) for dim, sizes in default.items()}
