"""Figures of CWA. Each computes the lazy result that it is given."""

from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COMPONENTS = {"attn": "attention", "mlp": "MLP"}


@styled
def plot_cwa(result: xr.Dataset) -> "Figure":
    """Plot CWA by layer, with a line for each category and run.

    Args:
        result: The result of `cwa`. If it was computed with `by`, the lines have 95% intervals.

    Returns:
        A figure with one panel for attention and one for the MLPs.

    Examples:
        >>> figure = ss.plot_cwa(ss.cwa(run, target="n", by="n", allow_cut_off=True))
        >>> [panel.get_title() for panel in figure.axes]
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
        >>> ss.plot_cwa_map(ss.cwa(run, target="n", heads=True, allow_cut_off=True)).axes[0].get_xlabel()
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
