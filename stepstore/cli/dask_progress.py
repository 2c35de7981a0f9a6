"""Running Dask computations on threads or on a cluster, with a progress bar."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import dask
from dask.callbacks import Callback
from distributed.diagnostics.progressbar import TextProgressBar

from stepstore.messages.progress import Advance, progress_bar

_TASKS_WORTH_A_BAR = 4


@contextmanager
def computing(workers: int | None = None, scheduler: str | None = None) -> Iterator[None]:
    """Within this context, Dask computes on threads or on the given cluster, and shows a progress bar."""
    from stepstore.machine.cluster import connect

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


class _ThreadProgress(Callback):
    """Shows a bar for each computation of Dask's threaded scheduler."""

    def __init__(self) -> None:
        super().__init__()
        self.bars = ExitStack()

    def _start_state(self, _: Any, state: dict[str, Any]) -> None:
        total = len(state["ready"]) + len(state["waiting"])
        self._advance = self.bars.enter_context(progress_bar("Computing", total, show=total >= _TASKS_WORTH_A_BAR))

    def _posttask(self, *_: Any) -> None:
        self._advance(1)

    def _finish(self, _: Any, __: Any, failed: bool) -> None:
        if not failed:  # After a failure the bar stays open, so that it sees the error and clears itself.
            self.bars.close()


class _ClusterProgress(TextProgressBar):
    """Shows the progress of futures on a cluster in our own bar. Creating one waits until they are done."""

    def __init__(self, futures: Any, bars: ExitStack) -> None:
        self._bars = bars
        self._done = 0
        self._advance: Advance | None = None
        super().__init__(list(dask.core.flatten(futures if isinstance(futures, list) else [futures])))

    def _draw_bar(self, remaining: int, all: int, **_: Any) -> None:
        self._advance = self._advance or self._bars.enter_context(progress_bar("Computing", all))
        self._advance(all - remaining - self._done)
        self._done = all - remaining

    def _draw_stop(self, **_: Any) -> None:
        """Do nothing, since the bar is closed by its `ExitStack`."""
