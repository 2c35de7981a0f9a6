"""What the analysis commands have in common: opening their runs, and writing or printing their result."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

import stepstore as ss
from stepstore.cli import options as shared
from stepstore.cli.printing import say

if TYPE_CHECKING:
    import xarray as xr

out_option = click.option(
    "--out",
    metavar="FILE",
    help="Write a table (.csv, .parquet) or arrays (.zarr, .h5). Without this, only a summary is printed.",
)
cut_off_option = click.option(
    "--allow-cut-off",
    is_flag=True,
    help="Accept texts that were cut off before they passed their target, and runs under different limits.",
)
_cluster_options = shared.cluster_options("stepstore.analysis.common.graphs")
analysis_options = shared.together(out_option, shared.selection_options, _cluster_options)


def take_runs(paths: str | tuple[str, ...], options: shared.Options) -> Any:
    """Open the runs, and remove `partial` and `where` from `options`. Return a list only if there are several runs."""
    selection = {name: options.pop(name) for name in ("partial", "where")}
    runs = [shared.open_selected(path, selection) for path in ([paths] if isinstance(paths, str) else paths)]
    return runs if len(runs) > 1 else runs[0]


def deliver(
    analyse: Callable[..., xr.Dataset], options: shared.Options, summarise: Callable[[xr.Dataset], None]
) -> None:
    """Call `analyse` with the remaining options. Write its result to `--out`, or else print a summary of it."""
    from stepstore.analysis.results.outputs import RESULT_KINDS, check_output
    from stepstore.cli.dask_progress import computing

    out, workers, scheduler = (options.pop(name, None) for name in ("out", "workers", "scheduler"))
    if out is not None:
        check_output(out, RESULT_KINDS)
    result = analyse(**options)
    with computing(workers, scheduler):
        if out is None:
            summarise(result)
        else:
            ss.save(result, out)
    if out is not None:
        say(f"Wrote {out}")
