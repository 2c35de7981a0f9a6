"""Keeping concurrent tasks within a process's cores and memory."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache

import scipy.linalg  # noqa: F401 - The controller below finds only the BLAS libraries that are loaded before it.
from threadpoolctl import ThreadpoolController

from stepstore.machine.capacity import total_memory, usable_cores

MEMORY_BUDGET = min(total_memory() // 2, usable_cores() * (512 << 20))


class WhileAnyTaskRuns:
    """Applies a process-wide setting when the first task starts, and undoes it when the last one ends."""

    def __init__(self, setting: Callable[[int], AbstractContextManager[object]]) -> None:
        self._setting, self._lock, self._holders, self._stack = setting, threading.Lock(), 0, ExitStack()

    @contextmanager
    def __call__(self, value: int) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._stack.enter_context(self._setting(value))
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._stack.close()


_controller = cache(ThreadpoolController)
_blas_threads = WhileAnyTaskRuns(lambda threads: _controller().limit(limits=threads, user_api="blas"))
_room = threading.Condition()
_reserved = 0


@contextmanager
def task_resources(n_tasks: int, n_bytes: int) -> Iterator[int]:
    """Wait until there is memory for this task, and yield the number of threads that it may use.

    Dask runs one task on each core, however much memory they need, and each task's BLAS would start a thread for every
    core. So tasks take turns within a memory budget, and those that run divide the cores among them.
    """
    global _reserved
    threads = max(1, usable_cores() // max(1, min(n_tasks, MEMORY_BUDGET // max(1, n_bytes))))
    with _room:
        _room.wait_for(lambda: not _reserved or _reserved + n_bytes <= MEMORY_BUDGET)
        _reserved += n_bytes
    try:
        with _blas_threads(threads):
            yield threads
    finally:
        with _room:
            _reserved -= n_bytes
            _room.notify_all()
