"""Ranking single units by how well each predicts a target."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from stepstore.analysis.common.bootstrap import interval, resampled_counts, widened
from stepstore.analysis.common.comparing import Runs, analysed, is_one_run, labelled, readers_of
from stepstore.analysis.common.first_position import note_pooled_first_position
from stepstore.analysis.common.means import around, ratio_margins, widest
from stepstore.analysis.probes.base import ProbeOptions
from stepstore.analysis.probes.kinds import UNIT_SCORERS, note_idle_options
from stepstore.analysis.probes.places import pick_places, pick_sites, telling_place
from stepstore.analysis.probes.samples import DEFAULT_TARGET, draw_sample, require_comparable_lengths, target_labels
from stepstore.arguments.checks import require_choice
from stepstore.reducing.pooling import Pooling, pool_label
from stepstore.reducing.tasks import lazy_array
from stepstore.selection.steps import Steps, steps_label
from stepstore.store.reading.reader import RunReader

_RESAMPLES = 200
_SCORES = ("r2", "r2_low", "r2_high", "rank", "rank_low", "rank_high")


def units(
    runs: Runs,
    *,
    site: str | Sequence[str],
    layer: int | Sequence[int] | None = None,
    target: str = DEFAULT_TARGET,
    kind: str = "binned",
    split: str = "prompt",
    steps: Steps | None = None,
    pool: str | None = None,
    max_rows: int | None = None,
    seeds: int = 1,
    seed: int = 0,
    device: str = "cpu",
    allow_cut_off: bool = False,
) -> xr.Dataset:
    """Rank single units by how well each one alone predicts a target, lazily.

    Args:
        runs: A run or its path. A list of them adds the dimensions `model` and `run`.
        site: The site whose units are ranked, or a list of sites.
        layer: One layer or several, by default all that were recorded. The units of all sites and layers are ranked
            together.
        target: As for `probe`.
        kind: `binned` predicts from a unit's quantile bin, and is cross-validated over all rows. `mlp` is the probe of
            Moon et al., with a tenth held out, and is far slower.
        split: As for `probe`.
        steps: As for `probe`.
        pool: As for `probe`.
        max_rows: Use only a random sample of this many rows.
        seeds: How many MLPs are averaged for each unit.
        seed: The seed of the split, the training and the bootstrap.
        device: Where MLPs are trained, such as `cuda`.
        allow_cut_off: As for `probe`.

    Returns:
        `r2` and `rank` by (layer, unit), where the best unit has rank 1. `r2_low`, `r2_high`, `rank_low` and
        `rank_high` are their 95% bootstrap intervals. `top30_mean` is the mean R² of each layer's 30 best units.
        A list of sites adds the dimension `site`, with NaN for the units that a narrower site lacks.

    Examples:
        >>> ranking = ss.units(run, site="attn_out", layer=1)
        >>> ss.to_table(ranking)["rank"].head(3).tolist()
        [1, 2, 3]
    """
    require_choice("kind of unit score", kind, UNIT_SCORERS)
    scorer = UNIT_SCORERS[kind](ProbeOptions(seeds=seeds, device=device))
    note_idle_options(kind, seeds=seeds != 1, device=device != "cpu")
    opened = readers_of(runs)
    if not allow_cut_off:
        require_comparable_lengths([run.table for run in opened], target)

    def analyse(run: RunReader) -> xr.Dataset:
        sites, pooling = pick_sites(run.sources, site), Pooling.of(run, steps, pool)
        if any(each.has_layers for each in sites):
            places = pick_places(run.sources, sites, layer)
        else:
            places = [(each, 0) for each in sites]
        sources = [pooling.over(run.sources.of_site(*place)) for place in places]
        layers = sorted({layer for _, layer in places})
        width = max(source.width for source in sources)
        sample = draw_sample(
            run.table,
            pooling.rows(),
            target,
            split=split,
            holdout=0.1,
            max_rows=max_rows,
            seed=seed,
            width_in_memory=width if scorer.reads_all_rows_at_once else None,
            scores_held_out=scorer.scores_held_out,
        )
        note_pooled_first_position(run.table, run.sources.of_site(*telling_place(places)), pooling)
        cells, shape = (
            np.array([(sites.index(s), layers.index(n)) for s, n in places]),
            (len(sites), len(layers), width),
        )
        errors = scorer.lazy_fold_errors(sources, sample)
        ranked = lazy_array(_rank_in_grid, errors, cells, shape, seed, shape=(len(_SCORES), *shape))
        dims = "site", "layer", "unit"
        result = xr.Dataset({name: (dims, values) for name, values in zip(_SCORES, ranked, strict=True)})
        result["top30_mean"] = dims[:2], ranked[0].map_blocks(_top_mean, 30, drop_axis=2, dtype=float)
        result = result.assign_coords(site=[each.name for each in sites], layer=layers, unit=range(width))
        options: dict[str, Any] = {"kind": kind, **target_labels(run.table, target), "split": split}
        options |= steps_label(steps) | pool_label(pool)
        return labelled(
            result.isel(site=0) if isinstance(site, str) else result, run, "units", **options | sample.size_labels
        )

    return analysed(opened, analyse, alone=is_one_run(runs))


def _rank_in_grid(errors: list[np.ndarray], cells: np.ndarray, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Return a (score, site, layer, unit) array, given the errors of each place and its site and layer in that."""
    scores = rank_units(np.vstack([each[:-1] for each in errors]), errors[0][-1], seed)
    out, widths = np.full((len(_SCORES), *shape), np.nan), [len(each) - 1 for each in errors]
    for (site, layer), own in zip(cells, np.split(scores, np.cumsum(widths)[:-1], axis=1), strict=True):
        out[:, site, layer, : own.shape[1]] = own
    return out


def _ranks(scores: np.ndarray) -> np.ndarray:
    """Rank scores from 1 for the highest. In a tie, the lower unit comes first."""
    ranks = np.empty(len(scores), np.float32)
    ranks[np.argsort(-scores, kind="stable")] = np.arange(1, len(scores) + 1)
    return ranks


def _resampled_ranks(scores: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Do the same for each row of float32 scores, several times faster. In a tie, `ranks` decides."""
    out, numbers = np.empty_like(scores), np.arange(1, len(ranks) + 1, dtype=np.float32)
    order = np.argsort(ranks)
    for resample, own in zip(scores, out, strict=True):
        # A float64 has 29 more bits than a float32, and there the old rank is kept. So plain sorting finds the order.
        keys = (2.0 - resample).clip(1).astype(np.float32).astype(float)
        keys.view(np.int64)[:] |= ranks.astype(np.int64) - 1
        keys.sort()
        own[order[keys.view(np.int64) & (1 << 29) - 1]] = numbers
    return out


def rank_units(by_unit: np.ndarray, baseline: np.ndarray, seed: int) -> np.ndarray:
    """Turn (unit, fold) errors into a (score, unit) array of the `_SCORES`. The folds are resampled."""
    r2, n_folds = 1 - by_unit.sum(axis=1) / baseline.sum(), int(np.count_nonzero(baseline))
    ranks, bounds = _ranks(r2), np.full((2, 2, len(r2)), np.nan)
    if n_folds > 1:  # One fold gives no interval.
        counts = np.vstack(list(resampled_counts(len(baseline), _RESAMPLES, seed)))
        weights = counts / (counts @ baseline)[:, None].clip(np.finfo(np.float32).tiny)
        # Widening is linear, so it is applied to the folds' weights, which are far fewer than the units' scores.
        weights = widened(weights, 1 / baseline.sum(), n_folds)
        resampled = np.hstack(
            [(1 - weights @ part.T).astype(np.float32) for part in np.array_split(by_unit, 1 + len(r2) // 4096)]
        )
        margins = ratio_margins(by_unit.T[baseline > 0], baseline[baseline > 0])[::-1]
        scores = widest(_bounds(resampled), around(r2, margins))
        bounds = np.stack([scores.clip(max=1), _bounds(_resampled_ranks(resampled, ranks))])
    return np.vstack([r2, bounds[0], ranks, bounds[1]])


def _bounds(resampled: np.ndarray) -> np.ndarray:
    """Return each unit's interval. Its ends are values that occurred, so those of a rank are whole numbers."""
    ends = interval(np.arange(len(resampled)), interpolate=False)
    parts = np.array_split(resampled, 1 + resampled.shape[1] // 512, axis=1)
    return np.vstack([np.sort(part.T.copy())[:, ends] for part in parts]).T


def _top_mean(r2: np.ndarray, k: int) -> np.ndarray:
    """Return the mean of each site's and layer's k highest scores."""
    best = np.ma.masked_invalid(-np.sort(-r2)[..., :k])
    return np.asarray(best.mean(axis=-1).filled(np.nan))
