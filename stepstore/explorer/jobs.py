"""Working out answers in the background, so that a request can return with their progress."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from typing import Any

import dask
from dask.callbacks import Callback
from dask.threaded import get

_WAIT_SECONDS, _PATIENCE_SECONDS, _KEPT = 0.6, 5, 32
# A browser lets a tab in the background ask only about once a minute. Work that has gone on for long waits for that.
_LONG_SECONDS = 90
_current = threading.local()


def report_progress(fraction: float) -> None:
    """Say how far this thread's job is. If nobody asks for its answer any more, this ends the job."""
    if job := getattr(_current, "job", None):
        job.progress = fraction
        if time.monotonic() - job.asked > min(_LONG_SECONDS, _PATIENCE_SECONDS + 10 * (job.asked - job.started)):
            raise CancelledError


class Job:
    def __init__(self, work: Callable[[], Any]) -> None:
        self.answer: Future[Any] = Future()
        self.progress: float | None = None
        self.started = self.asked = time.monotonic()
        threading.Thread(target=self._run, args=[work], daemon=True).start()

    def _run(self, work: Callable[[], Any]) -> None:
        _current.job = self
        try:
            self.answer.set_result(work())
        except Exception as error:
            self.answer.set_exception(error)

    @property
    def has_failed(self) -> bool:
        return self.answer.done() and self.answer.exception() is not None


class Jobs:
    """The latest jobs, by what they answer. Asking again gets the same job, unless that has failed."""

    def __init__(self) -> None:
        self._jobs, self._lock = OrderedDict[Hashable, Job](), threading.Lock()

    def ask(self, key: Hashable, work: Callable[[], Any]) -> Job:
        """Find or start a job, and wait a moment for it."""
        with self._lock:
            job = self._jobs.pop(key, None)
            if job is None or (job.has_failed and isinstance(job.answer.exception(), CancelledError)):
                job = Job(work)
            self._jobs[key], job.asked = job, time.monotonic()
            while len(self._jobs) > _KEPT:
                self._jobs.popitem(last=False)
        wait([job.answer], _WAIT_SECONDS)
        if job.has_failed:  # The store may be mended before the next request.
            with self._lock, suppress(KeyError):
                del self._jobs[key]
        return job


def computed(lazy: Any) -> Any:
    """Compute a lazy result on threads, and report its progress."""

    def after_task(_: Any, __: Any, ___: Any, state: dict[str, Any], ____: Any) -> None:
        counts = [len(state[name]) for name in ("finished", "running", "ready", "waiting")]
        report_progress(counts[0] / sum(counts))

    return dask.compute(lazy, scheduler=get, callbacks=[Callback(posttask=after_task)._callback])[0]
