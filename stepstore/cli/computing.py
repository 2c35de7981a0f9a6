"""Computing a command's result on threads or a cluster, with a progress bar, and writing or printing it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click
import dask
import xarray as xr
from dask.callbacks import Callback
from distributed.diagnostics.progressbar import TextProgressBar

import stepstore as ss
from stepstore.analysis.results.outputs import RESULT_KINDS, check_output
from stepstore.cli import options as shared
from stepstore.cli.printing import say
from stepstore.cluster import connect
from stepstore.progress import Advance, progress_bar

analysis_options = shared.together(
    click.option(
        "--out", metavar="FILE", help="A .csv or .parquet table, or .zarr or .h5 arrays. Else a summary is printed."
    ),
    shared.selection_options,
    shared.cluster_options,
)


def take_runs(paths: str | tuple[str, ...], options: shared.Options) -> Any:
    """One run, or a list if there are several."""
    selection = {name: options.pop(name) for name in ("partial", "where")}
    runs = [shared.open_selected(path, selection) for path in ([paths] if isinstance(paths, str) else paths)]
    return runs if len(runs) > 1 else runs[0]


def deliver(
    analyse: Callable[..., xr.Dataset], options: shared.Options, summarise: Callable[[xr.Dataset], None]
) -> None:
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


@contextmanager
def computing(workers: int | None = None, scheduler: str | None = None) -> Iterator[None]:
    if workers is None and scheduler is None:
        with _ThreadProgress() as progress, progress.bars:
            yield
        return
    with connect(workers, scheduler) as client:

        def get(graph: Any, keys: Any, **_: Any) -> Any:
            futures = client.get(graph, keys, sync=False)
            with ExitStack() as bars:
                _ClusterProgress(futures, bars)
                return client.gather(futures)

        with dask.config.set(scheduler=get):
            yield


_TASKS_WORTH_A_BAR = 4


class _ThreadProgress(Callback):
    def __init__(self) -> None:
        super().__init__()
        self.bars = ExitStack()

    def _start_state(self, _: Any, state: dict[str, Any]) -> None:
        total = len(state["ready"]) + len(state["waiting"])
        self._advance = self.bars.enter_context(progress_bar("Computing", total, show=total >= _TASKS_WORTH_A_BAR))

    def _posttask(self, *_: Any) -> None:
        self._advance(1)

    def _finish(self, _: Any, __: Any, failed: bool) -> None:
        if not failed:  # else the error passes through the bar, which then clears itself
            self.bars.close()


class _ClusterProgress(TextProgressBar):
    def __init__(self, futures: Any, bars: ExitStack) -> None:
        self._bars, self._done = bars, 0
        self._advance: Advance | None = None
        super().__init__(list(dask.core.flatten(futures if isinstance(futures, list) else [futures])))

    def _draw_bar(self, remaining: int, all: int, **_: Any) -> None:
        self._advance = self._advance or self._bars.enter_context(progress_bar("Computing", all))
        self._advance(all - remaining - self._done)
        self._done = all - remaining

    def _draw_stop(self, **_: Any) -> None:
        """The bar ends with its `ExitStack`."""
