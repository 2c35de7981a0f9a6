"""Probes over layers and sites, each beside a position baseline and a shuffled-label control."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from stepstore.analysis.common.comparing import Runs, for_each, labelled
from stepstore.analysis.common.graphs import lazy_array, once
from stepstore.analysis.probes.base import ProbeKind, ProbeOptions
from stepstore.analysis.probes.kinds import as_kind
from stepstore.analysis.probes.samples import Position, Sample
from stepstore.sites import ATTN_OUT, MLP_OUT, RESID_MID, RESID_POST, Site, resolve_sites
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.sources import RowSource

_PAPER_SITES = (ATTN_OUT, RESID_MID, MLP_OUT, RESID_POST)


def probe(
    runs: Runs,
    *,
    target: str = "step",
    kind: Any = "ridge",
    sites: Sequence[str] | None = None,
    layers: Sequence[int] | None = None,
    split: str = "prompt",
    holdout: float | None = None,
    steps: str | slice | None = None,
    max_rows: int | None = None,
    alpha: float | None = None,
    seeds: int = 5,
    seed: int = 0,
    device: str = "cpu",
) -> xr.Dataset:
    """Predict a target from each site and layer, lazily, and score it on held-out rows.

    Gives `r2` and `r2_shuffled` as (site, layer) and the scalar `r2_position`; `accuracy` likewise for classes.
    Ridge adds its `alpha`, and the MLP the standard error `r2_se`. The coordinate `held_out` is (prompt, step).

    Args:
        target: `step`, `remaining`, `words`, `position`, or a column of the prompts.
        kind: `ridge`, `mlp`, `logistic`, or any scikit-learn estimator.
        sites: By default those recorded of `attn_out`, `resid_mid`, `mlp_out` and `resid_post`.
        split: `prompt` keeps a prompt's steps and repeats on one side; `row` is the paper's random split.
        holdout: The held-out share: 0.1 for the MLP, as in the paper, and otherwise 0.2.
        steps: A range such as `"1:"`.
        max_rows: Use a random sample of this many steps.
        alpha: Ridge's penalty on standardised inputs. By default chosen on the training rows.
        seeds: How many MLPs are trained for each site and layer.
        device: Where MLPs are trained.
    """
    chosen_kind = as_kind(kind, ProbeOptions(alpha=alpha, seeds=seeds, device=device))

    def analyse(run: RunReader) -> xr.Dataset:
        chosen_sites, chosen_layers = _pick_sites(run, sites), run.pick_layers(layers)
        # A site without layers is probed once, and listed under the first layer.
        sources = {
            (site, layer): run.source(site, layer)
            for site in chosen_sites
            for layer in (chosen_layers if site.has_layers else chosen_layers[:1])
        }
        width = max(source.width for source in sources.values())
        sample = chosen_kind.sample(run, target, width, holdout, split=split, steps=steps, max_rows=max_rows, seed=seed)
        scores, position = _lazy_scores(chosen_kind, list(sources.values()), Position.of(run), sample)

        by_place, absent = dict(zip(sources, scores, strict=True)), da.full(3, np.nan)
        grid = da.stack([da.stack([by_place.get((s, layer), absent) for layer in chosen_layers]) for s in chosen_sites])
        metric = chosen_kind.metric
        names = [metric, f"{metric}_shuffled", chosen_kind.detail]
        result = xr.Dataset(
            {name: (("site", "layer"), grid[..., column]) for column, name in enumerate(names) if name},
            {"site": [site.name for site in chosen_sites], "layer": chosen_layers},
        )
        result = result.assign({f"{metric}_position": ((), position[0])}).assign_coords(held_out=_held_out(run, sample))
        return labelled(
            result, run, "probe", kind=chosen_kind.name, target=target, split=split, n_rows=len(sample.rows)
        )

    return for_each(runs, analyse)


def _pick_sites(run: RunReader, names: Sequence[str] | None) -> list[Site]:
    default = [site for site in _PAPER_SITES if site in run.sites] or run.sites
    chosen = default if names is None else resolve_sites(names)
    run.require(*(chosen or _PAPER_SITES))
    return chosen


def _lazy_scores(
    kind: ProbeKind, sources: list[RowSource], position: Position, sample: Sample
) -> tuple[da.Array, da.Array]:
    """Return the three numbers of `ProbeKind.score` for each source, and those for the position baseline."""
    tasks, shared = kind.divide_into_tasks(sources, len(sample.rows)), once(sample)
    baseline_task: list[RowSource] = [position]
    *scores, baseline = (
        lazy_array(type(kind).score, once(kind), once(task), shared, len(tasks), shape=(len(task), 3))
        for task in [*tasks, baseline_task]
    )
    return da.concatenate(scores), baseline[0]


def _held_out(run: RunReader, sample: Sample) -> xr.DataArray:
    grid = np.zeros((len(run.prompts), run.settings.max_new_tokens), bool)
    grid[np.searchsorted(run.prompts, sample.rows.prompt), sample.rows.step] = sample.held_out
    return xr.DataArray(grid, {"prompt": run.prompts, "step": range(grid.shape[1])})
