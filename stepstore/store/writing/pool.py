"""The threads that compress and write."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class WriterPool:
    """Runs jobs in the order of their submission. `submit` waits while they are behind, which bounds the memory."""

    def __init__(self, threads: int, backlog: int) -> None:
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="stepstore-writer")
        self._room = threading.Semaphore(backlog)
        self._pending: set[Future[Any]] = set()
        self.cleanups: set[Callable[[], None]] = set()
        """What to call after the last job. A writer lists itself here for as long as it has unfinished uploads."""
        self.is_abandoned = False
        """Whether the caller has failed or was interrupted. A long job should then stop."""

    def __enter__(self) -> "WriterPool":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.is_abandoned = error_type is not None
        # This also runs after Ctrl-C, so that bands which are fully generated get their commits.
        self._pool.shutdown()
        for cleanup in list(self.cleanups):
            cleanup()
        if error_type is None:
            self._raise_failures()

    def submit(self, job: Callable[..., Any], *args: Any) -> Future[Any]:
        self._room.acquire()
        self._raise_failures()
        future = self._pool.submit(job, *args)
        future.add_done_callback(lambda _: self._room.release())
        self._pending.add(future)
        return future

    def _raise_failures(self) -> None:
        for future in [future for future in self._pending if future.done()]:
            self._pending.remove(future)
            future.result()
