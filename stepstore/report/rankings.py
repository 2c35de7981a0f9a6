"""What the page charts about units: probes of the step on a sample of bounded size, rankings, and influence."""

from collections.abc import Callable

import numpy as np
import xarray as xr

from stepstore.analysis.outcomes.influence import influence
from stepstore.analysis.probes.probe import default_sites, probe
from stepstore.analysis.probes.units import units
from stepstore.analysis.results.tidy import to_table
from stepstore.report.sections import plain_numbers
from stepstore.report.shown import ShownRun
from stepstore.selection.endings import describe_cut_off
from stepstore.store.format.attributes import Json
from stepstore.store.format.sites import ATTN_OUT
from stepstore.store.reading.run import Run, reader_of

# A ridge probe's cost grows with the cube of the width, so wide models are probed at fewer layers, on one split.
_NARROW, _LAYERS_IF_WIDE = 1024, 6
_FOLDS, _UNITS_IN_A_REPORT = 5, 6
_Compute = Callable[[xr.Dataset], xr.Dataset]
_RANKED = ["r2", "r2_low", "r2_high", "rank_low", "rank_high"]


def probe_scores(shown_run: ShownRun, compute: _Compute = xr.Dataset.compute) -> Json:
    """Score ridge probes. Each score is listed with the two ends of its interval."""
    (run, note), layers = shown_run.bounded_sample(), shown_run.reader.sources.layers
    sites = shown_run.reader.sources.step_sites
    is_wide = shown_run.reader.model.width > _NARROW
    folds = _FOLDS if not is_wide and len(set(reader_of(run).table.prompt_groups())) >= 2 * _FOLDS else None
    if is_wide and layers:
        layers = sorted({*layers[:2], *np.quantile(layers, np.linspace(0, 1, _LAYERS_IF_WIDE), method="nearest")})
    result = compute(
        probe(run, sites=default_sites(sites), layers=layers or None, folds=folds).drop_dims(["prompt", "step"])
    )
    table = result.to_dataframe(["site", "layer"]).dropna(subset="r2").reset_index()

    def bounded(name: str) -> list[list[float | None]]:
        return [plain_numbers(row, 3) for row in table[[name, f"{name}_low", f"{name}_high"]].to_numpy()]

    places = zip(table["site"], table["layer"].tolist(), bounded("r2"), bounded("r2_gain"), strict=True)
    return {
        "note": note,
        "scores": [dict(zip(("site", "layer", "r2", "gain"), place, strict=True)) for place in places],
        "position": bounded("r2_position")[0],
        "token": bounded("r2_position_token")[0],
    }


def best_units(shown_run: ShownRun, site: str, layer: int, count: int) -> list[Json]:
    table = to_table(units(shown_run.bounded_sample()[0], site=site, layer=layer).compute()).head(count)
    rows = zip(table["unit"].tolist(), table[_RANKED].to_numpy(float), strict=True)
    return [{"unit": unit, **dict(zip(_RANKED, plain_numbers(row, 3), strict=True))} for unit, row in rows]


def with_rankings(shown_run: ShownRun) -> Json:
    """Return the probe scores with the ranking of each site's best layer, and the `units` in those rankings."""
    found, reader = probe_scores(shown_run), shown_run.reader
    best = {score["site"]: score["layer"] for score in sorted(found["scores"], key=lambda score: score["r2"][0])}
    places = list(best.items())
    if ATTN_OUT in reader.sources.step_sites and 1 in reader.sources.layers:
        places.append((ATTN_OUT.name, 1))  # Moon et al. found their length units here.
    rankings = {place: best_units(shown_run, *place, _UNITS_IN_A_REPORT) for place in dict.fromkeys(places)}
    listed = [(*place, row["unit"]) for place, rows in rankings.items() for row in rows]
    return found | {"rankings": {f"{site}:{layer}": rows for (site, layer), rows in rankings.items()}, "units": listed}


def influence_map(shown_run: ShownRun, outcome: str, compute: _Compute = xr.Dataset.compute) -> Json:
    """Give the influence on an outcome by layer and by row of the map, each value with the ends of its interval."""
    run = shown_run.reader
    result = compute(influence(Run(run), target=outcome))
    ends = [np.column_stack([result[f"attn{end}"], result[f"mlp{end}"]]) for end in ("", "_low", "_high")]
    return {
        "cells": [[plain_numbers(cell) for cell in layer] for layer in np.stack(ends, axis=-1)],
        "mean": result.attrs["mean"],
        "texts": result.attrs["n_texts"],
        "note": "" if outcome not in run.table.built_in_columns else describe_cut_off(run.table),
    }
