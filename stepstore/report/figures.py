"""Results as matplotlib figures. Each function computes its result, and leaves pyplot's state alone."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec

import numpy as np
import pandas as pd
import xarray as xr

from stepstore.errors import StepstoreError
from stepstore.store.rows import read_rows
from stepstore.store.run import RunLike, reader_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

P = ParamSpec("P")
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_COMPONENTS = {"attn": "attention", "mlp": "MLP"}
_METRICS = {
    "words": "words",
    "mae": "length error (words)",
    "delta_cr": "delta CR",
    "rouge_l": "ROUGE-L",
    "bleu": "mean of BLEU-1 and -2",
    "perplexity": "perplexity",
    "cut_off": "share cut off",
    "looping": "share looping",
}


def _styled(draw: Callable[P, "Figure"]) -> Callable[P, "Figure"]:
    @wraps(draw)
    def styled(*args: P.args, **kwargs: P.kwargs) -> "Figure":
        import matplotlib
        from cycler import cycler

        style: Any = {
            "text.parse_math": False,  # labels hold users' text
            "axes.prop_cycle": cycler(linestyle=["-", "--", ":"]) * cycler(color=_COLOURS),
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.titlesize": "medium",
            "legend.frameon": False,
            "legend.fontsize": "small",
        }
        with matplotlib.rc_context(style):
            return draw(*args, **kwargs)

    return styled


def _panels(count: int, columns: int = 3, width: float = 4.6, **shared: Any) -> tuple["Figure", list[Any]]:
    from matplotlib.figure import Figure

    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure((max(6.8, width * columns), 0.6 + 3.2 * rows), dpi=120, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def _legend(figure: "Figure", columns: int = 4) -> None:
    entries = {
        label: handle for ax in figure.axes for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    if entries:
        figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=columns)


def _whole_ticks(*axes: Any) -> None:
    for axis in axes:
        axis.get_major_locator().set_params(integer=True)


def _slices(result: xr.Dataset, name: str, keep: Sequence[str]) -> Iterator[tuple[str, xr.Dataset]]:
    """The labelled parts of a result along every dimension of one variable but those kept, where it has values."""
    dims = [str(dim) for dim in result[name].dims if dim not in keep]
    for values in itertools.product(*(result[dim].to_numpy().tolist() for dim in dims)):
        part = result.sel(dict(zip(dims, values, strict=True)))
        if part[name].notnull().any():
            shown = [(dim, value) for dim, value in zip(dims, values, strict=True) if result.sizes[dim] > 1]
            yield (
                ", ".join(str(v) if d in ("model", "run") else f"{d.removeprefix('col_')} {v}" for d, v in shown),
                part,
            )


def _line(ax: Any, x: Any, y: Any, low: Any, high: Any, label: str | None) -> None:
    (line,) = ax.plot(x, y, marker="o", markersize=3, label=label)
    if low is not None:
        ax.fill_between(x, low, high, color=line.get_color(), alpha=0.18, linewidth=0)


@_styled
def plot_probe(result: xr.Dataset) -> "Figure":
    """The score by layer and site from `probe`, with its baselines; one panel for each run."""
    metric = "r2" if "r2" in result else "accuracy"
    parts = list(_slices(result.compute(), metric, ["site", "layer"]))
    figure, axes = _panels(len(parts), sharey=True)
    for ax, (title, part) in zip(axes, parts, strict=True):
        for site in part["site"].to_numpy():
            row = part.sel(site=site)
            error = row.get("r2_se", 0)
            _line(ax, row["layer"], row[metric], row[metric] - error, row[metric] + error, str(site))
        ax.axhline(float(part[f"{metric}_position"]), color="0.3", linestyle="--", label="position alone")
        ax.plot(
            part["layer"], part[f"{metric}_shuffled"].max("site"), color="0.5", linestyle=":", label="shuffled labels"
        )
        ax.set(title=title, xlabel="layer", ylabel=f"held-out {'R²' if metric == 'r2' else metric}")
        _whole_ticks(ax.xaxis)
    figure.suptitle(f"{result.attrs['kind']} probes of {result.attrs['target']}, split by {result.attrs['split']}")
    _legend(figure, 3)
    return figure


@_styled
def plot_cwa(result: xr.Dataset) -> "Figure":
    """Attention and MLP CWA by layer from `cwa`: a line for each group and run, with its 95% interval."""
    result = result.compute()
    if "prompt" in result.dims:
        result = result[["attn", "mlp"]].mean("prompt")
    if "head" in result.dims:
        result = result.drop_dims("head").assign(attn=result["attn"].sum("head", min_count=1))
    figure, axes = _panels(2, width=5.2)
    for ax, (name, title) in zip(axes, _COMPONENTS.items(), strict=True):
        for label, part in _slices(result, name, ["layer"]):
            _line(ax, part["layer"], part[name], part.get(f"{name}_low"), part.get(f"{name}_high"), label or None)
        ax.axhline(0, color="0.7", linewidth=0.8, zorder=0)
        ax.set(title=title, xlabel="layer", ylabel="CWA (logits)")
        _whole_ticks(ax.xaxis)
    _legend(figure)
    return figure


@_styled
def plot_cwa_map(result: xr.Dataset, across: str = "head") -> "Figure":
    """CWA as heat maps of layer by head, or by one of the columns that it was grouped by."""
    if across not in result.dims:
        raise StepstoreError(f"The result has no dimension {across!r}; compute cwa with heads=True or by={across!r}.")
    result = result.compute()
    result = result[["attn", "mlp"]].mean("prompt") if "prompt" in result.dims else result
    names = [name for name in _COMPONENTS if across in result[name].dims]
    maps = [(name, *part) for name in names for part in _slices(result, name, ["layer", across])]
    figure, axes = _panels(len(maps), columns=2 if len(maps) == 4 else 3)
    for ax, (name, label, part) in zip(axes, maps, strict=True):
        values, limit = part[name].transpose("layer", across), float(abs(result[name]).max()) or 1
        image = ax.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto", origin="lower")
        for dim, set_ticks in ((across, ax.set_xticks), ("layer", ax.set_yticks)):
            shown = slice(None, None, -(-values.sizes[dim] // 12))
            set_ticks(range(values.sizes[dim])[shown], values[dim].to_numpy()[shown])
        ax.set(title=", ".join(filter(None, [_COMPONENTS[name], label])), xlabel=across, ylabel="layer")
        figure.colorbar(image, label="CWA (logits)")
    return figure


@_styled
def plot_units(result: xr.Dataset, run: RunLike, k: int = 6) -> "Figure":
    """The k best units of one run's ranking: each one's mean over prompts by step, and its middle 80%."""
    reader, site = reader_of(run), str(result["site"].item())
    best = result[["r2", "rank", "rank_low", "rank_high"]].to_dataframe().dropna().nsmallest(k, "rank").reset_index()
    rows = reader.rows()
    figure, axes = _panels(len(best), width=3.8)
    for ax, unit in zip(axes, best.to_dict("records"), strict=True):
        values = read_rows(reader.group, site, rows, reader.layer_index(site, unit["layer"]), np.array([unit["unit"]]))
        by_step = pd.Series(values[:, 0]).groupby(rows.step)
        ax.plot(by_step.mean())
        ax.fill_between(by_step.mean().index, by_step.quantile(0.1), by_step.quantile(0.9), alpha=0.2, linewidth=0)
        ranks = f"rank {unit['rank']:.0f} ({unit['rank_low']:.0f} to {unit['rank_high']:.0f})"
        title = f"layer {unit['layer']}, unit {unit['unit']}\nR² {unit['r2']:.2f}, {ranks}"
        ax.set(title=title, xlabel="step", ylabel=site)
        _whole_ticks(ax.xaxis)
    return figure


@_styled
def plot_sweep(result: xr.Dataset, metrics: Sequence[str] | None = None) -> "Figure":
    """Metrics from `evaluate` against the factor, with standard errors: a line for each set of units.

    A run without a factor is a horizontal line.
    """
    table = result[["mean", "se", "factor"]].to_dataframe().reset_index().dropna(subset="mean")
    shown = [name for name in metrics or _METRICS if name in set(table["metric"])]
    prefix = table["model"] + " " if table["model"].nunique() > 1 else ""
    table["series"] = prefix + table["run"].map(lambda name: re.sub(r"_x-?[\d.e+-]+$", "", name))
    figure, axes = _panels(len(shown), columns=2 if len(shown) == 4 else 3, width=4)
    for ax, metric in zip(axes, shown, strict=True):
        styles = itertools.cycle(["--", ":", "-."])
        for name, part in table[table["metric"] == metric].sort_values("factor").groupby("series"):
            if part["factor"].isna().all():
                ax.axhline(part["mean"].iloc[0], color="0.3", linestyle=next(styles), label=name)
            else:
                ax.errorbar(part["factor"], part["mean"], part["se"], marker="o", markersize=3, capsize=2, label=name)
        ax.set(xlabel="factor", ylabel=_METRICS.get(metric, metric))
    _legend(figure)
    return figure
