"""This process's memory of what it has read from stores, so that the tasks of an analysis do not each read it again.

A key starts with the `scope` of what was opened. Dask workers get the scope together with the object, so their tasks
use the same entries. Opening something anew gives a new scope, and so never shows what was there earlier.
"""

import os
import threading
import uuid
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeVar

R = TypeVar("R")
_SMALLEST_BUDGET = 32 << 20
_ENTRY_BYTES = 500


def new_scope() -> str:
    return uuid.uuid4().hex


@lru_cache
def _budget() -> int:
    from stepstore.machine.capacity import total_memory  # This imports Dask, which merely opening a run does not need.

    return min(1 << 30, total_memory() // 16)  # The unembedding of an 8B model takes 0.75 GB.


class _Cache:
    """Keeps the values that were used last, up to a number of bytes."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._turns: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._bytes, self._lock = 0, threading.Lock()

    def get(self, key: Hashable) -> Any:
        """Return a value, or None if it is not kept."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: object, n_bytes: int) -> None:
        with self._lock:
            self._bytes += n_bytes + _ENTRY_BYTES - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, n_bytes + _ENTRY_BYTES
            while self._bytes > _SMALLEST_BUDGET and self._bytes > _budget() and len(self._entries) > 1:
                self._bytes -= self._entries.popitem(last=False)[1][1]

    def forget(self, key: Hashable, stale: object = None) -> None:
        """Drop a value. If the `stale` value is given, one that another thread has put in its place stays."""
        with self._lock:
            if key in self._entries and stale in (None, self._entries[key][0]):
                self._bytes -= self._entries.pop(key)[1]

    def turn(self, key: Hashable) -> Any:
        """Return a lock for one key. A thread holds it while it loads the value, so that the others wait for that."""
        with self._lock:
            return self._turns.setdefault(key, threading.RLock())

    def remembered(self, key: Hashable, load: Callable[[], R], n_bytes: Callable[[R], int]) -> R:
        """Return the value that is kept, or else load and keep it."""
        value: R | None = self.get(key)
        if value is None:
            with self.turn(key):
                if (value := self.get(key)) is None:
                    value = load()
                    self.put(key, value, n_bytes(value))
        return value


cache = _Cache()
if hasattr(os, "register_at_fork"):  # Another thread may hold a lock at the moment of a fork.
    os.register_at_fork(after_in_child=cache.reset)
