"""Delivering a command's result. A path to write to is checked before the work is done."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import stepstore as ss
from stepstore.cli.parsing import Options
from stepstore.cli.printing import say

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.figure import Figure


def check_outputs(
    *, result: str | None = None, table: str | None = None, figure: str | None = None, json: str | None = None
) -> None:
    """Refuse a path with the wrong suffix, or one that holds something else than an earlier output."""
    from stepstore.analysis.results import json_files, outputs

    for path, kinds in ((result, outputs.RESULT_KINDS), (table, outputs.TABLE_KINDS), (figure, outputs.FIGURE_KINDS)):
        if path is not None:
            outputs.check_output(path, kinds)
    if json is not None:
        json_files.check_json_path(json)


def write_table(table: pd.DataFrame, path: str) -> None:
    from stepstore.analysis.results import outputs

    outputs.write_table([table], path)


def write_figure(figure: Figure, path: str) -> None:
    from stepstore.analysis.results import outputs

    outputs.save_figure(figure, path)


def deliver(
    analyse: Callable[..., xr.Dataset],
    options: Options,
    summarise: Callable[[xr.Dataset], None],
    *,
    plot: str | None = None,
    draw: Callable[[xr.Dataset], Figure] | None = None,
) -> None:
    """Call `analyse` with the remaining options. Write its result to `--out`, or else print a summary of it.

    With the path `plot`, also `draw` the result. It is then computed once, and so must fit in memory.
    """
    from stepstore.cli.dask_progress import computing

    out, workers, scheduler = (options.pop(name, None) for name in ("out", "workers", "scheduler"))
    check_outputs(result=out, figure=plot)
    result = analyse(**options)
    with computing(workers, scheduler):
        if plot is not None and draw:
            result = result.persist()
            write_figure(draw(result), plot)
        if out is None:
            summarise(result)
        else:
            ss.save(result, out)
    for path in filter(None, [out, plot]):
        say(f"Wrote {path}")
