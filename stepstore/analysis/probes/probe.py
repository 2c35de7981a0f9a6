"""Probing every site and layer, with two baselines: position alone, and shuffled labels."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from stepstore.analysis.common.comparing import Runs, for_each, labelled
from stepstore.analysis.common.graphs import lazy_array, once
from stepstore.analysis.common.padding import StepAxis
from stepstore.analysis.probes.base import ProbeKind, ProbeOptions
from stepstore.analysis.probes.kinds import as_kind, note_idle_options
from stepstore.analysis.probes.samples import Position, Sample
from stepstore.errors import StepstoreError
from stepstore.sites import ATTN_OUT, MLP_OUT, RESID_MID, RESID_POST, Site, resolve_sites
from stepstore.steps import Steps, steps_label
from stepstore.store.reading.ragged import Ragged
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
    steps: Steps | None = None,
    max_rows: int | None = None,
    alpha: float | None = None,
    seeds: int = 5,
    seed: int = 0,
    device: str = "cpu",
) -> xr.Dataset:
    """Predict a target from the activations of each site and layer, and score that on held-out rows, lazily.

    Args:
        runs: A run or its path. A list of them adds the dimensions `model` and `run`.
        target: A column of the prompts, or a quantity of each step: its number `step`, the steps `remaining`, the
            `words` written before it, or its absolute `position`.
        kind: `ridge`, `mlp`, `logistic` for classes, or any scikit-learn estimator.
        sites: The sites to probe. The default is those of `attn_out`, `resid_mid`, `mlp_out` and `resid_post` that were
            recorded. If none of them was, it is all recorded sites.
        layers: The layers to probe. The default is all that were recorded.
        split: `prompt` keeps all steps and repeats of a prompt on the same side. A column also keeps together the
            prompts that have the same value in it. `row` splits single steps at random, as Moon et al. do.
        holdout: The fraction that is held out. The default is 0.1 for `mlp`, as in the paper, and otherwise 0.2.
        steps: The steps to use, by default `"0:"`. Give a range such as `"2:5"` or `"-5:"`, in which negative steps are
            recorded prompt positions; `all`; `prompt`; the `reasoning` or the `answer`; or `"@COLUMN"` for the last
            token of that column's text in the prompt.
        max_rows: Use only a random sample of this many steps.
        alpha: The ridge penalty, for standardised inputs. By default it is chosen on the training rows.
        seeds: How many MLPs are trained for each site and layer.
        seed: The seed of the split and of the training.
        device: Where MLPs are trained, such as `cuda`.

    Returns:
        `r2` by (site, layer), beside `r2_shuffled` for shuffled labels and `r2_position` for a probe on position alone.
        For classes, `accuracy` replaces `r2`. Ridge adds its `alpha`, and the MLP its standard error over seeds,
        `r2_se`. The coordinate `held_out` marks the held-out rows by (prompt, step).

    Examples:
        >>> scores = ss.probe(run, sites=["attn_out", "mlp_out"], layers=[0, 1]).compute()
        >>> dict(scores["r2"].sizes)
        {'site': 2, 'layer': 2}
    """
    chosen_kind = as_kind(kind, ProbeOptions(alpha=alpha, seeds=seeds, device=device))
    note_idle_options(chosen_kind.name, alpha=alpha is not None, seeds=seeds != 5, device=device != "cpu")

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
        axis, held_out = _held_out(run, sample)
        result = result.assign({f"{metric}_position": ((), position[0])}).assign_coords(held_out=held_out)
        options = {"kind": chosen_kind.name, "target": target, "split": split, **steps_label(steps)}
        return axis.noted_in(labelled(result, run, "probe", **options, n_rows=len(sample.rows)))

    return for_each(runs, analyse)


def _pick_sites(run: RunReader, names: Sequence[str] | None) -> list[Site]:
    default = [site for site in _PAPER_SITES if site in run.sites] or run.sites
    chosen = default if names is None else resolve_sites(names)
    if names is not None and not chosen:
        raise StepstoreError("No site is given to probe; name at least one, or leave out --sites.")
    run.require(*(chosen or _PAPER_SITES))
    return chosen


def _lazy_scores(
    kind: ProbeKind, sources: list[RowSource], position: Position, sample: Sample
) -> tuple[da.Array, da.Array]:
    """Return the three numbers of `ProbeKind.score` for each source, and those for the position baseline."""
    tasks, sample_node = kind.divide_into_tasks(sources, len(sample.rows)), once(sample)
    baseline_task: list[RowSource] = [position]
    *scores, baseline = (
        lazy_array(type(kind).score, once(kind), once(task), sample_node, len(tasks), shape=(len(task), 3))
        for task in [*tasks, baseline_task]
    )
    return da.concatenate(scores), baseline[0]


def _held_out(run: RunReader, sample: Sample) -> tuple[StepAxis, xr.DataArray]:
    """Mark the held-out rows in a (prompt, step) array, which begins at step 0 or at the first row."""
    places, starts = np.searchsorted(run.prompts, sample.rows.prompt), np.zeros(len(run), np.int64)
    np.minimum.at(starts, places, sample.rows.step)
    axis = StepAxis(range(starts.min(), run.settings.max_new_tokens), starts, run.n_steps)
    marks = Ragged(np.zeros((run.n_steps - starts).sum(), bool), run.n_steps - starts, starts)
    marks.values[marks.places(places, sample.rows.step)] = sample.held_out
    return axis, xr.DataArray(axis.padded(marks), {"prompt": run.prompts, "step": axis.steps})
