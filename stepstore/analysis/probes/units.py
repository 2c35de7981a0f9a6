"""Ranking single units by how well each predicts a target."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import dask
import numpy as np
import pandas as pd
import xarray as xr

from stepstore.analysis.common.bootstrap import INTERVAL, resampled_counts
from stepstore.analysis.common.comparing import Runs, for_each, labelled
from stepstore.analysis.common.graphs import BATCH_BYTES, lazy_array, once
from stepstore.analysis.probes import binned, mlp
from stepstore.analysis.probes.samples import Features, Sample, draw_sample
from stepstore.errors import StepstoreError, require_choice, require_positive
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.rows import read_rows
from stepstore.store.reading.run import RunLike, reader_of

UNIT_KINDS = ("binned", "mlp")
_RESAMPLES = 200
_SCORES = ("r2", "r2_low", "r2_high", "rank", "rank_low", "rank_high")
_UNITS_AT_ONCE = {"cpu": 64, "cuda": 4096}


def units(
    runs: Runs,
    *,
    site: str,
    layer: int | Sequence[int] | None = None,
    target: str = "step",
    kind: str = "binned",
    split: str = "prompt",
    steps: str | slice | None = None,
    max_rows: int | None = None,
    seeds: int = 1,
    seed: int = 0,
    device: str = "cpu",
) -> xr.Dataset:
    """Score every unit of some layers (all by default) alone, lazily: `r2` and `rank` are (layer, unit).

    Ranks count from 1 over all those layers. `r2_low`, `r2_high`, `rank_low` and `rank_high` bound them over 95% of
    resamples of the held-out prompts, and `top30_mean` is each layer's mean R² of its 30 best units.

    Args:
        kind: `binned` is cross-validated over all rows. `mlp` is the paper's probe, with a tenth held out.
        seeds: How many MLPs are averaged for each unit. The other options are those of `probe`.
    """
    require_choice("kind of unit score", kind, UNIT_KINDS)
    require_positive(seeds=seeds)
    if kind == "mlp":
        mlp.require_trainer(device)

    def analyse(run: RunReader) -> xr.Dataset:
        run.pick_place(site, run.layers[0])
        layers = [0] if site == "embed" else run.pick_layers(layer)
        sources = [Features.of(run, site, each) for each in layers]
        width = max(source.width for source in sources)
        sample = draw_sample(run, target, split=split, holdout=0.1, steps=steps, max_rows=max_rows, seed=seed)
        if kind == "binned":
            shared = once(sample)
            errors = [dask.delayed(binned.fold_errors)(once(source), shared) for source in sources]
        else:
            sample = sample.fitting_in_memory(width)
            errors = [_mlp_errors(source, once(sample), range(seed, seed + seeds), device) for source in sources]
        ranked = lazy_array(_rank, errors, width, seed, shape=(len(_SCORES), len(layers), width))
        result = xr.Dataset({name: (("layer", "unit"), values) for name, values in zip(_SCORES, ranked, strict=True)})
        result["top30_mean"] = ("layer", ranked[0].map_blocks(_top_mean, 30, drop_axis=1, dtype=float))
        result = result.assign_coords(layer=layers, unit=range(width), site=site)
        return labelled(result, run, "units", kind=kind, target=target, split=split, n_rows=len(sample.rows))

    return for_each(runs, analyse)


def _mlp_errors(source: Features, sample: Any, seeds: range, device: str) -> Any:
    inputs, size = dask.delayed(Features.read)(once(source), sample), _UNITS_AT_ONCE[device.partition(":")[0]]
    starts = range(0, source.width, size)
    fit = dask.delayed(mlp.fit_units)
    pieces = [
        [fit(inputs[:, i : i + size], sample, s, device, len(starts) * len(seeds)) for i in starts] for s in seeds
    ]
    return dask.delayed(_sum_by_fold)(pieces, sample)


def _sum_by_fold(pieces: list[list[np.ndarray]], sample: Sample) -> np.ndarray:
    """Held-out errors in the form of `binned.fold_errors`."""
    target = sample.target[sample.held_out]
    errors = np.vstack([np.mean([np.vstack(seed) for seed in pieces], axis=0), (target - target.mean()) ** 2])
    fold = sample.group[sample.held_out] % binned.FOLDS
    return np.asarray(errors @ (fold[:, None] == np.unique(fold)))


def _ranks(scores: np.ndarray) -> np.ndarray:
    """From 1 for the highest. Ties go to the lower unit."""
    ranks = np.empty(len(scores), np.float32)
    ranks[np.argsort(-scores, kind="stable")] = np.arange(1, len(scores) + 1)
    return ranks


def _rank(errors: list[np.ndarray], width: int, seed: int) -> np.ndarray:
    by_unit, baseline = np.vstack([layer[:-1] for layer in errors]), errors[0][-1]
    counts = np.vstack(list(resampled_counts(len(baseline), _RESAMPLES, seed)))
    resampled = 1 - counts @ by_unit.T / (counts @ baseline)[:, None].clip(np.finfo(np.float32).tiny)
    r2 = 1 - by_unit.sum(axis=1) / baseline.sum()
    out = np.full((len(_SCORES), len(errors), width), np.nan)
    exists = np.arange(width) < np.array([len(layer) - 1 for layer in errors])[:, None]
    bounds = partial(np.percentile, q=INTERVAL, axis=0, method="nearest")
    out[:, exists] = np.vstack([r2, bounds(resampled), _ranks(r2), bounds(list(map(_ranks, resampled)))])
    return out


def _top_mean(r2: np.ndarray, k: int) -> np.ndarray:
    return np.asarray(np.nanmean(-np.sort(-r2, axis=1)[:, :k], axis=1))


def most_active(run: RunLike, *, site: str, layer: int, unit: int, k: int = 10) -> pd.DataFrame:
    """Read one unit, and list the k steps at which it is largest in magnitude, with the text up to each."""
    require_positive(top=k)
    reader = reader_of(run)
    layer, rows = reader.pick_place(site, layer), reader.rows()
    if not 0 <= unit < (width := reader.site_width(site, layer)):
        raise StepstoreError(f"{site} has no unit {unit}; use 0 to {width - 1}.")
    values, index = np.zeros(len(rows), np.float32), reader.layer_index(site, layer)
    for batch in rows.batches(BATCH_BYTES):
        values[batch] = read_rows(reader.group, site, rows[batch], index, np.array([unit]))[:, 0]
    best = np.argsort(-np.abs(values), kind="stable")[:k]
    rows, chosen = rows[best], reader.narrowed(np.unique(rows.prompt[best]))
    texts, ends = chosen.at(chosen.read("completion"), rows), chosen.at(chosen.read("char_end"), rows)
    return pd.DataFrame(
        {
            "prompt": rows.prompt,
            "step": rows.step,
            "value": values[best],
            "token": reader.weights.read("token_text")[chosen.at(chosen.read("token"), rows)],
            "text": [text[:end] for text, end in zip(texts, ends, strict=True)],
        }
    )
