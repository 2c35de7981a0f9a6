"""Figures of probes, units and principal components. Each computes only what it shows of a lazy result."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from stepstore.analysis.common.pool_grid import NUMBERED, PoolGrid
from stepstore.arguments.checks import require_choice
from stepstore.errors import StepstoreError
from stepstore.reducing.pooling import Pooling
from stepstore.report.drawing import (
    COLOURS,
    add_legend,
    draw_line,
    labelled_slices,
    new_panels,
    styled,
    whole_ticks,
)
from stepstore.selection.rows import Rows
from stepstore.selection.step_columns import plain_name
from stepstore.selection.values import as_labels, holds_numbers
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import RunLike, reader_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_METRICS = {"r2": "R²", "accuracy": "accuracy", "balanced_accuracy": "balanced accuracy", "auroc": "AUROC"}
_BASELINE_DASHES = (4, 2), (6, 2, 1, 2), (6, 2, 1, 2, 1, 2), (10, 2)
_MOST_POINTS = 5000


@styled
def plot_probe(result: xr.Dataset, *, metric: str | None = None) -> "Figure":
    """Plot probe scores by layer, with a line for each site and for each baseline.

    Args:
        result: The result of `probe`.
        metric: The score to show, such as `auroc`, or `r2_gain` for the gain over position and token. The default is
            `r2` or `accuracy`.

    Returns:
        A figure with one panel for each run. Bands are 95% intervals over prompts. Scores on another run are
        dashed. The line for shuffled labels is their best score over the sites.

    Examples:
        >>> figure = ss.plot_probe(ss.probe(run, layers=[0, 1]))
        >>> figure.axes[0].get_ylabel()
        'held-out R²'
        >>> figure.savefig("probes.png")
    """
    metric = metric or ("r2" if "r2" in result else "accuracy")
    names = _METRICS | {"r2_gain": "gain in R² over position and token"}
    require_choice("metric", metric, [name for name in names if name in result])
    result, options = result.drop_vars(["held_out", "fold"], errors="ignore").compute(), result.attrs
    baselines = {
        "position": "position alone",
        "position_token": "position and token",
        "token": "token alone",
        "baseline": options.get("baseline"),
    }
    parts = list(labelled_slices(result, metric, ["site", "layer"]))
    figure, axes = new_panels(len(parts), sharey=True)
    for ax, (title, part) in zip(axes, parts, strict=True):
        for site, colour in zip(part["site"].to_numpy(), itertools.cycle(COLOURS)):
            row = part.sel(site=site)
            for name, label, style in ((metric, site, "-"), (f"{metric}_transfer", f"{site}, transferred", "--")):
                if name in row:
                    # A result that release 1 saved has no interval, and at most a standard error over seeds.
                    error = row.get(f"{name}_se", 0)
                    bounds = row.get(f"{name}_low", row[name] - error), row.get(f"{name}_high", row[name] + error)
                    draw_line(ax, row["layer"], row[name], *bounds, str(label), color=colour, linestyle=style)
        for (name, label), dashes in zip(baselines.items(), _BASELINE_DASHES, strict=True):
            if f"{metric}_{name}" in part:
                ax.axhline(float(part[f"{metric}_{name}"]), color="0.3", dashes=dashes, linewidth=1, label=label)
        if f"{metric}_shuffled" in part:
            best = part[f"{metric}_shuffled"].max("site")
            ax.plot(part["layer"], best, ":" if len(best) > 1 else "_", color="0.5", label="shuffled labels")
        else:
            ax.axhline(0, color="0.7", linewidth=0.8, zorder=0)
        _mark_best(ax, part[metric])
        # One poor R² can lie far below all else, and would flatten the rest.
        ax.set_ylim(bottom=max(ax.get_ylim()[0], min(-0.25, float(result[metric].median()) - 0.25)), auto=None)
        ax.set(title=title, xlabel="layer", ylabel=f"held-out {names[metric]}")
        whole_ticks(ax.xaxis)
    notes = [f"{options['kind']} probes of {options['target']}", f"split by {options['split']}"]
    notes += [f"{options['folds']} folds"] if "folds" in options else []
    notes += [f"{options['n_rows']:,} of {options['sampled_from']:,} rows"] if "sampled_from" in options else []
    figure.suptitle(", ".join(notes))
    add_legend(figure, 3)
    return figure


def _mark_best(ax: Any, scores: xr.DataArray) -> None:
    best = scores.isel(scores.argmax(...))
    text = f"best: {best['site'].item()}, layer {best['layer'].item()}, {best.item():.2f}"
    ax.scatter(best["layer"], best, s=90, facecolors="none", edgecolors="black", zorder=3)
    ax.text(0.99, 0.02, text, ha="right", fontsize="small", transform=ax.transAxes, backgroundcolor=(1, 1, 1, 0.7))


@styled
def plot_units(result: xr.Dataset, run: RunLike, *, k: int = 6) -> "Figure":
    """Plot how the best units of a ranking change over the steps.

    Args:
        result: The result of `units` for one run.
        run: The run to read the units' values from.
        k: How many units to show.

    Returns:
        A figure with one panel for each unit. It shows the mean over prompts, in a band that holds the middle 80%.

    Examples:
        >>> len(ss.plot_units(ss.units(run, site="attn_out", layer=1), run, k=3).axes)
        3
    """
    reader = reader_of(run)
    best = result[["r2", "rank", "rank_low", "rank_high"]].to_dataframe().dropna().nsmallest(k, "rank").reset_index()
    rows = reader.rows(result.attrs.get("steps"))
    figure, axes = new_panels(len(best), width=3.8)
    for ax, unit in zip(axes, best.to_dict("records"), strict=True):
        site = str(unit["site"])
        values = reader.sources.pick(site, unit["layer"]).read(rows, np.array([unit["unit"]]))
        by_step = pd.Series(values[:, 0]).groupby(rows.step)
        ax.plot(by_step.mean())
        ax.fill_between(by_step.mean().index, by_step.quantile(0.1), by_step.quantile(0.9), alpha=0.2, linewidth=0)
        ranks = f"rank {unit['rank']:.0f} ({unit['rank_low']:.0f} to {unit['rank_high']:.0f})"
        title = f"layer {unit['layer']}, unit {unit['unit']}\nR² {unit['r2']:.2f}, {ranks}"
        ax.set(title=title, xlabel="step", ylabel=site)
        whole_ticks(ax.xaxis)
    return figure


@styled
def plot_pca(
    result: xr.Dataset, run: RunLike, *, color: str | None = "run_step", components: Sequence[int] = (0, 1)
) -> "Figure":
    """Scatter the rows over two principal components.

    Args:
        result: The result of `pca`.
        run: The run that it is of.
        color: What colours the points: a column, or any other target of `probe`. The default is the step.
        components: The components on the two axes.

    Returns:
        A figure with the rows of a random sample of prompts, if all would be more than 5,000 points.

    Examples:
        >>> ss.plot_pca(ss.pca(run, site="resid_post", layer=1), run, color="n").axes[0].get_xlabel()
        'component 0 (...% of the variance)'
    """
    if result.attrs.get("analysis") != "pca" or len(set(components) & set(result["component"].to_numpy())) != 2:
        raise StepstoreError("plot_pca takes the result of pca, and two of its components; check both.")
    reader = reader_of(run)
    if result["run"].item() != reader.name or not np.isin(result["prompt"], reader.table.prompts).all():
        raise StepstoreError(f"The result is not of {reader}; give the run that it was computed from.")
    prompts = np.random.default_rng(0).permutation(np.atleast_1d(result["prompt"]))
    reader = reader.narrowed(prompts[: max(1, _MOST_POINTS * len(prompts) // result.attrs["n_rows"])])
    pooling = Pooling.of(reader, result.attrs.get("steps"), result.attrs.get("pool"), result.attrs.get("pool_by"))
    rows, points = _points(result["value"].sel(component=list(components)), reader, pooling)
    figure, (ax,) = new_panels(1)
    figure.set_figheight(5)
    colours = pooling.values_at(reader.table, color, rows) if color else np.full(len(rows), "", object)
    _scatter(ax, points, colours, color and plain_name(color))
    explained = result["explained"].to_series()
    names = [f"component {each} ({explained[each]:.0%} of the variance)" for each in components]
    shown = f"; {len(rows):,} of {result.attrs['n_rows']:,} rows" if len(rows) < result.attrs["n_rows"] else ""
    ax.set(xlabel=names[0], ylabel=names[1], title=f"{result.attrs['site']} in layer {result.attrs['layer']}{shown}")
    return figure


def _points(values: xr.DataArray, run: RunReader, pooling: Pooling) -> tuple[Rows, np.ndarray]:
    """Return the rows that a result still has, and their (row, component) values."""
    rows: Rows = pooling.rows()
    labels = {"prompt": rows.prompt} if pooling.how else {"prompt": rows.prompt, "step": rows.step}
    if pooling.by:
        grid = PoolGrid(run.table, pooling, is_numbered=NUMBERED in values.coords)
        rows, labels = grid.rows, {dim: grid.coords[dim][cells] for dim, cells in grid.cells.items()}
    values = values.expand_dims([dim for dim in labels if dim not in values.dims])
    kept = np.flatnonzero(np.all([np.isin(each, values[dim]) for dim, each in labels.items()], axis=0))
    kept = np.random.default_rng(0).permutation(kept)  # No colour may always be drawn on top.
    needed = values.sel({dim: np.unique(each[kept]) for dim, each in labels.items()}).compute()
    at = {dim: xr.DataArray(each[kept], dims="row") for dim, each in labels.items()}
    return rows[kept], needed.sel(at).transpose("row", "component").to_numpy()


def _scatter(ax: Any, points: np.ndarray, values: np.ndarray, name: str | None) -> None:
    """Colour points by a scale if their values are numbers, and else by a legend of the commonest labels."""
    style = {"s": 22 if len(points) < 500 else 7, "linewidths": 0}
    if values.dtype == object and holds_numbers(values):
        values = pd.to_numeric(values, errors="coerce")
    if values.dtype.kind in "iuf" and len(np.unique(values)) > 2:
        from matplotlib import colormaps

        colours = colormaps["viridis"].with_extremes(bad="0.8")
        ax.figure.colorbar(ax.scatter(*points.T, c=values, cmap=colours, plotnonfinite=True, **style), label=name)
        return
    labels = pd.Series(as_labels(values))
    common = sorted(labels.value_counts().index[: len(COLOURS)])
    colour_of = dict(zip(common, COLOURS, strict=False))
    ax.scatter(*points.T, c=[colour_of.get(label, "0.8") for label in labels], **style)
    entries = list(colour_of.items())
    if labels.nunique() > len(common):
        entries.append(("others", "0.8"))
    if name:
        handles = [ax.scatter([], [], color=colour) for _, colour in entries]
        ax.figure.legend(handles, [label[:30] for label, _ in entries], title=name, loc="outside right upper")
