"""The figure of how two runs on the same token ids differ."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import dask
import numpy as np
import pandas as pd
import xarray as xr

from stepstore.analysis.common.step_bounds import by_length
from stepstore.errors import StepstoreError
from stepstore.report.drawing import COLOURS, draw_line, new_panels, styled, whole_ticks, with_layers

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BY_LAYER = {"mean_relative_distance": "distance / mean norm", "cka": "linear CKA"}
_MOST_DOTS = 20_000


@styled
def plot_compare(result: xr.Dataset) -> "Figure":
    """Plot where two runs differ: the KL divergence by step, and the relative distance and CKA by layer.

    Args:
        result: The result of `compare`.

    Returns:
        A figure with a panel for each of the three that the result has. The bands are 95% intervals over prompts.

    Examples:
        >>> twin = ss.replay(run, name="twin")
        >>> [panel.get_xlabel() for panel in ss.plot_compare(ss.compare(run, twin)).axes]
        ['step', 'layer', 'layer']
    """
    names = [name for name in ("mean_kl", *_BY_LAYER) if name in result]
    if result.attrs.get("analysis") != "compare" or not names:
        raise StepstoreError("This is not the whole result of `compare`; give that.")
    summaries = result[[name + end for name in names for end in ("", "_low", "_high")]]
    pieces = [piece["kl"] for _, piece in by_length(result[["kl"]])] if "kl" in result else []
    summaries, *pieces = dask.compute(summaries, *pieces)
    figure, axes = new_panels(len(names), width=4.2)
    for ax, name in zip(axes, names, strict=True):
        if name == "mean_kl":
            _draw_divergence(ax, summaries, pieces)
        else:
            shown = with_layers(summaries)
            draw_line(ax, shown["layer"], shown[name], shown[f"{name}_low"], shown[f"{name}_high"], None)
            ax.set(title=result.attrs["site"], xlabel="layer", ylabel=_BY_LAYER[name])
            ax.ticklabel_format(axis="y", useOffset=False)
        whole_ticks(ax.xaxis)
    figure.suptitle(f"{result['model'].item()}/{result['run'].item()} against {result.attrs['other']}")
    return figure


def _draw_divergence(ax: Any, summaries: xr.Dataset, pieces: Sequence[xr.DataArray]) -> None:
    """Draw a dot for each step of each text, since a few tokens often hold most of the divergence."""
    mean, low, high = (float(summaries[f"mean_kl{end}"]) for end in ("", "_low", "_high"))
    if pieces:
        dots = pd.concat([piece.to_series().dropna() for piece in pieces])
        dots = dots.sample(min(len(dots), _MOST_DOTS), random_state=0)
        ax.scatter(dots.index.get_level_values("step"), dots, s=6, alpha=0.4, linewidths=0, label="one step of a text")
    ax.axhline(
        mean, color=COLOURS[1], label=f"mean {mean:.3g}" + (f" ({low:.3g} to {high:.3g})" if np.isfinite(low) else "")
    )
    ax.axhspan(low, high, color=COLOURS[1], alpha=0.18, linewidth=0)
    ax.set(title="next token", xlabel="step", ylabel="KL divergence (nats)")
    ax.legend()
