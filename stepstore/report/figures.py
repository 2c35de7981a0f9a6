"""Figures of what happens inside a model: probes, units and CWA. Each computes the lazy result that it is given."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from stepstore.errors import StepstoreError
from stepstore.report.drawing import (
    add_legend,
    dimension_of,
    draw_line,
    draw_map,
    labelled_slices,
    new_panels,
    styled,
    whole_ticks,
)
from stepstore.store.reading.run import RunLike, reader_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COMPONENTS = {"attn": "attention", "mlp": "MLP"}


@styled
def plot_probe(result: xr.Dataset) -> "Figure":
    """Plot probe scores by layer, with a line for each site and for both baselines.

    Args:
        result: The result of `probe`.

    Returns:
        A figure with one panel for each run. MLP probes have a band of one standard error. The line for shuffled
        labels is their best score over the sites.

    Examples:
        >>> figure = ss.plot_probe(ss.probe(run, layers=[0, 1]))
        >>> figure.axes[0].get_ylabel()
        'held-out R²'
        >>> figure.savefig("probes.png")
    """
    metric = "r2" if "r2" in result else "accuracy"
    parts = list(labelled_slices(result.compute(), metric, ["site", "layer"]))
    figure, axes = new_panels(len(parts), sharey=True)
    for ax, (title, part) in zip(axes, parts, strict=True):
        for site in part["site"].to_numpy():
            row = part.sel(site=site)
            error = row.get("r2_se", 0)
            draw_line(ax, row["layer"], row[metric], row[metric] - error, row[metric] + error, str(site))
        ax.axhline(float(part[f"{metric}_position"]), color="0.3", linestyle="--", label="position alone")
        ax.plot(
            part["layer"], part[f"{metric}_shuffled"].max("site"), color="0.5", linestyle=":", label="shuffled labels"
        )
        ax.set(title=title, xlabel="layer", ylabel=f"held-out {'R²' if metric == 'r2' else metric}")
        whole_ticks(ax.xaxis)
    figure.suptitle(f"{result.attrs['kind']} probes of {result.attrs['target']}, split by {result.attrs['split']}")
    add_legend(figure, 3)
    return figure


@styled
def plot_cwa(result: xr.Dataset) -> "Figure":
    """Plot CWA by layer, with a line for each category and run.

    Args:
        result: The result of `cwa`. If it was computed with `by`, the lines have 95% intervals.

    Returns:
        A figure with one panel for attention and one for the MLPs.

    Examples:
        >>> [panel.get_title() for panel in ss.plot_cwa(ss.cwa(run, target="n", by="n")).axes]
        ['attention', 'MLP']
    """
    result = result.compute()
    if "prompt" in result.dims:
        result = result[["attn", "mlp"]].mean("prompt")
    if "head" in result.dims:
        result = result.drop_dims("head").assign(attn=result["attn"].sum("head", min_count=1))
    figure, axes = new_panels(2, width=5.2)
    for ax, (name, title) in zip(axes, _COMPONENTS.items(), strict=True):
        for label, part in labelled_slices(result, name, ["layer"]):
            draw_line(ax, part["layer"], part[name], part.get(f"{name}_low"), part.get(f"{name}_high"), label or None)
        ax.axhline(0, color="0.7", linewidth=0.8, zorder=0)
        ax.set(title=title, xlabel="layer", ylabel="CWA (logits)")
        whole_ticks(ax.xaxis)
    add_legend(figure)
    return figure


@styled
def plot_cwa_map(result: xr.Dataset, *, across: str = "head") -> "Figure":
    """Plot CWA as heat maps, with the layers on one axis.

    Args:
        result: The result of `cwa`.
        across: What goes on the other axis: `head`, or one of the result's `by` columns.

    Returns:
        A figure with one map for each component, run and remaining category. The maps of one component have the same
        colour scale.

    Examples:
        >>> ss.plot_cwa_map(ss.cwa(run, target="n", heads=True)).axes[0].get_xlabel()
        'head'
    """
    if (across := dimension_of(result, across)) not in result.dims:
        raise StepstoreError(f"The result has no dimension {across!r}; compute cwa with heads=True or by={across!r}.")
    result = result.compute()
    result = result[["attn", "mlp"]].mean("prompt") if "prompt" in result.dims else result
    names = [name for name in _COMPONENTS if across in result[name].dims]
    maps = [(name, *part) for name in names for part in labelled_slices(result, name, ["layer", across])]
    figure, axes = new_panels(len(maps), columns=2 if len(maps) == 4 else 3)
    for ax, (name, label, part) in zip(axes, maps, strict=True):
        draw_map(ax, part[name], across, float(abs(result[name]).max()), "CWA (logits)")
        ax.set(title=", ".join(filter(None, [_COMPONENTS[name], label])))
    return figure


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
    reader, site = reader_of(run), str(result["site"].item())
    best = result[["r2", "rank", "rank_low", "rank_high"]].to_dataframe().dropna().nsmallest(k, "rank").reset_index()
    rows = reader.rows(result.attrs.get("steps"))
    figure, axes = new_panels(len(best), width=3.8)
    for ax, unit in zip(axes, best.to_dict("records"), strict=True):
        values = reader.source(*reader.pick_place(site, unit["layer"])).read(rows, np.array([unit["unit"]]))
        by_step = pd.Series(values[:, 0]).groupby(rows.step)
        ax.plot(by_step.mean())
        ax.fill_between(by_step.mean().index, by_step.quantile(0.1), by_step.quantile(0.9), alpha=0.2, linewidth=0)
        ranks = f"rank {unit['rank']:.0f} ({unit['rank_low']:.0f} to {unit['rank_high']:.0f})"
        title = f"layer {unit['layer']}, unit {unit['unit']}\nR² {unit['r2']:.2f}, {ranks}"
        ax.set(title=title, xlabel="step", ylabel=site)
        whole_ticks(ax.xaxis)
    return figure
