"""Ranking single units by how well each predicts a target."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from stepstore.analysis.common.bootstrap import interval, resampled_counts, widened
from stepstore.analysis.common.comparing import Runs, for_each, labelled
from stepstore.analysis.common.graphs import lazy_array
from stepstore.analysis.probes.base import ProbeOptions
from stepstore.analysis.probes.kinds import UNIT_SCORERS, note_idle_options
from stepstore.analysis.probes.samples import draw_sample
from stepstore.errors import require_choice
from stepstore.steps import Steps, steps_label
from stepstore.store.reading.reader import RunReader

_RESAMPLES = 200
_SCORES = ("r2", "r2_low", "r2_high", "rank", "rank_low", "rank_high")


def units(
    runs: Runs,
    *,
    site: str,
    layer: int | Sequence[int] | None = None,
    target: str = "step",
    kind: str = "binned",
    split: str = "prompt",
    steps: Steps | None = None,
    max_rows: int | None = None,
    seeds: int = 1,
    seed: int = 0,
    device: str = "cpu",
) -> xr.Dataset:
    """Rank single units by how well each one alone predicts a target, lazily.

    Args:
        runs: A run or its path. A list of them adds the dimensions `model` and `run`.
        site: The site whose units are ranked.
        layer: One layer or several, by default all that were recorded. Their units are ranked together.
        target: As for `probe`.
        kind: `binned` predicts from a unit's quantile bin, and is cross-validated over all rows. `mlp` is the probe of
            Moon et al., with a tenth held out, and is far slower.
        split: As for `probe`.
        steps: As for `probe`.
        max_rows: Use only a random sample of this many steps.
        seeds: How many MLPs are averaged for each unit.
        seed: The seed of the split, the training and the bootstrap.
        device: Where MLPs are trained, such as `cuda`.

    Returns:
        `r2` and `rank` by (layer, unit), where the best unit has rank 1. `r2_low`, `r2_high`, `rank_low` and
        `rank_high` are their 95% bootstrap intervals. `top30_mean` is the mean R² of each layer's 30 best units.

    Examples:
        >>> ranking = ss.units(run, site="attn_out", layer=1)
        >>> ss.to_table(ranking)["rank"].head(3).tolist()
        [1, 2, 3]
    """
    require_choice("kind of unit score", kind, UNIT_SCORERS)
    scorer = UNIT_SCORERS[kind](ProbeOptions(seeds=seeds, device=device))
    note_idle_options(kind, seeds=seeds != 1, device=device != "cpu")

    def analyse(run: RunReader) -> xr.Dataset:
        found = run.pick_site(site)
        layers = run.pick_layers(layer) if found.has_layers else [0]
        sources = [run.source(found, each) for each in layers]
        width = max(source.width for source in sources)
        sample = draw_sample(
            run,
            target,
            split=split,
            holdout=0.1,
            steps=steps,
            max_rows=max_rows,
            seed=seed,
            scores_held_out=scorer.scores_held_out,
        )
        if scorer.reads_all_rows_at_once:
            sample = sample.limited_to_memory(width)
        errors = scorer.lazy_fold_errors(sources, sample)
        ranked = lazy_array(_rank, errors, width, seed, shape=(len(_SCORES), len(layers), width))
        result = xr.Dataset({name: (("layer", "unit"), values) for name, values in zip(_SCORES, ranked, strict=True)})
        result["top30_mean"] = ("layer", ranked[0].map_blocks(_top_mean, 30, drop_axis=1, dtype=float))
        result = result.assign_coords(layer=layers, unit=range(width), site=site)
        return labelled(
            result, run, "units", kind=kind, target=target, split=split, n_rows=len(sample.rows), **steps_label(steps)
        )

    return for_each(runs, analyse)


def _ranks(scores: np.ndarray) -> np.ndarray:
    """Rank scores from 1 for the highest. In a tie, the lower unit comes first."""
    ranks = np.empty(len(scores), np.float32)
    ranks[np.argsort(-scores, kind="stable")] = np.arange(1, len(scores) + 1)
    return ranks


def _rank(errors: list[np.ndarray], width: int, seed: int) -> np.ndarray:
    """Turn each layer's errors by fold into a (score, layer, unit) array of the `_SCORES`. The folds are resampled."""
    by_unit, baseline = np.vstack([layer[:-1] for layer in errors]), errors[0][-1]
    counts = np.vstack(list(resampled_counts(len(baseline), _RESAMPLES, seed)))
    resampled = 1 - counts @ by_unit.T / (counts @ baseline)[:, None].clip(np.finfo(np.float32).tiny)
    r2 = 1 - by_unit.sum(axis=1) / baseline.sum()
    n_folds = int(np.count_nonzero(baseline))
    resampled = widened(resampled, r2, n_folds)
    out = np.full((len(_SCORES), len(errors), width), np.nan)
    exists = np.arange(width) < np.array([len(layer) - 1 for layer in errors])[:, None]
    resampled_ranks = np.array([_ranks(scores) for scores in resampled])
    r2_bounds, rank_bounds = (interval(each, interpolate=False) for each in (resampled, resampled_ranks))
    if n_folds < 2:  # One fold gives no interval, so the bounds of the ranks are NaN too.
        rank_bounds = r2_bounds
    out[:, exists] = np.vstack([r2, r2_bounds.clip(max=1), _ranks(r2), rank_bounds])
    return out


def _top_mean(r2: np.ndarray, k: int) -> np.ndarray:
    """Return the mean of each layer's k highest scores."""
    return np.asarray(np.nanmean(-np.sort(-r2, axis=1)[:, :k], axis=1))
