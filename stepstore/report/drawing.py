"""What all figures have in common: their style, panels and legend. None of it touches pyplot's global state."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec

import numpy as np
import xarray as xr

from stepstore.analysis.text.categories import category_dimension

if TYPE_CHECKING:
    from matplotlib.figure import Figure

P = ParamSpec("P")
# These are Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")


def styled(draw: Callable[P, "Figure"]) -> Callable[P, "Figure"]:
    """Make a plotting function draw in our style."""

    @wraps(draw)
    def in_style(*args: P.args, **kwargs: P.kwargs) -> "Figure":
        import matplotlib
        from cycler import cycler

        style: Any = {
            "text.parse_math": False,  # Labels contain users' text, in which a dollar sign must not start a formula.
            "axes.prop_cycle": cycler(linestyle=["-", "--", ":"]) * cycler(color=COLOURS),
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.titlesize": "medium",
            "legend.frameon": False,
            "legend.fontsize": "small",
        }
        with matplotlib.rc_context(style):
            return draw(*args, **kwargs)

    return in_style


def new_panels(count: int, columns: int = 3, width: float = 4.6, **shared: Any) -> tuple["Figure", list[Any]]:
    from stepstore.report.notebook import NotebookFigure

    columns = min(columns, count)
    rows = -(-count // columns)
    figure = NotebookFigure((max(6.8, width * columns), 0.6 + 3.2 * rows), dpi=120, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def add_legend(figure: "Figure", columns: int = 4) -> None:
    entries = {
        label: handle for ax in figure.axes for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    if entries:
        figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=columns)


def dimension_of(result: xr.Dataset, column: str) -> str:
    """Return the name that a `by` column has as a dimension of this result."""
    return category_dimension(column) if category_dimension(column) in result.dims else column


def with_layers(result: xr.Dataset) -> xr.Dataset:
    """Give a result back its dimension of layers, if the user has selected one."""
    return result if "layer" in result.dims else result.expand_dims("layer")


def whole_ticks(*axes: Any) -> None:
    """Put ticks only at whole numbers."""
    for axis in axes:
        axis.get_major_locator().set_params(integer=True)


def labelled_slices(result: xr.Dataset, name: str, keep: Sequence[str]) -> Iterator[tuple[str, xr.Dataset]]:
    """Split a result into the parts that each get a line or a panel, and yield each with its label.

    It is split along every dimension of the variable `name` but those in `keep`. Parts without values are skipped.
    """
    dims = [str(dim) for dim in result[name].dims if dim not in keep]
    for values in itertools.product(*(result[dim].to_numpy().tolist() for dim in dims)):
        part = result.sel(dict(zip(dims, values, strict=True)))
        if part[name].notnull().any():
            shown = [(dim, value) for dim, value in zip(dims, values, strict=True) if result.sizes[dim] > 1]
            yield (
                ", ".join(str(v) if d in ("model", "run") else f"{d.removeprefix('col_')} {v}" for d, v in shown),
                part,
            )


def draw_line(ax: Any, x: Any, y: Any, low: Any, high: Any, label: str | None, **style: Any) -> None:
    """Draw a line, and a band from `low` to `high` unless `low` is None."""
    (line,) = ax.plot(x, y, marker="o", markersize=3, label=label, **style)
    if low is not None:
        ax.fill_between(x, low, high, color=line.get_color(), alpha=0.18, linewidth=0)
        if np.isfinite(np.asarray(y, float)).sum() == 1:  # A band needs two points.
            ax.vlines(x, low, high, color=line.get_color(), alpha=0.5)


def draw_map(ax: Any, values: xr.DataArray, across: str, limit: float, label: str) -> None:
    """Draw values by layer and another dimension, in colours that reach from -limit to limit."""
    values, limit = values.transpose("layer", across), limit or 1
    image = ax.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto", origin="lower")
    for dim, set_ticks in ((across, ax.set_xticks), ("layer", ax.set_yticks)):
        shown = slice(None, None, -(-values.sizes[dim] // 12))
        set_ticks(range(values.sizes[dim])[shown], values[dim].to_numpy()[shown])
    ax.set(xlabel=across, ylabel="layer")
    ax.figure.colorbar(image, label=label)
