"""Keeping a bulk write from filling the page cache.

When written files leave the cache early, Linux reuses the same few pages. Otherwise it would have to find, clear and
later reclaim a new page for every 4 kB.
"""

import os
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

_KEPT_BYTES = 128 << 20
_SMALL_FILE = 1 << 20
_recent: deque[tuple[Path, int]] = deque()
_lock = threading.Lock()


def let_go(descriptor: int) -> None:
    """Drop a file's pages that are on disk, and start writing the others, so that a later sync finds little to do."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def note_written(path: Path, size: int) -> None:
    """Remember a file that was just written, and drop older ones from the cache. By now those are usually on disk."""
    if size < _SMALL_FILE:
        return
    with _lock:
        _recent.append((path, size))
        old = []
        while sum(size for _, size in _recent) > _KEPT_BYTES:
            old.append(_recent.popleft()[0])
    for each in old:
        with suppress(OSError), open(each, "rb") as file:  # The file may have been removed since.
            let_go(file.fileno())
