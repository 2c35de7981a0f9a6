"""Keeping concurrent tasks within a process's cores and memory."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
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


def _blas_limit(threads: int) -> AbstractContextManager[object]:
    return _controller().limit(limits=threads, user_api="blas")


@contextmanager
def _blas_limit_of_process(threads: int) -> Iterator[None]:
    """Hold the limit in a thread of its own, since threadpoolctl lets only the thread that set a limit lift it."""
    with ThreadPoolExecutor(1) as keeper:
        limit = ExitStack()
        keeper.submit(lambda: limit.enter_context(_blas_limit(threads))).result()
        try:
            yield
        finally:
            keeper.submit(limit.close).result()


_shared_blas_limit = WhileAnyTaskRuns(_blas_limit_of_process)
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
        # OpenBLAS has one limit for the whole process, and MKL has one for each thread.
        with _shared_blas_limit(threads), _blas_limit(threads):
            yield threads
    finally:
        with _room:
            _reserved -= n_bytes
            _room.notify_all()
