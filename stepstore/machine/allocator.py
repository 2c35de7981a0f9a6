"""Settings of the host's memory allocators that spare a job most of its page faults."""

import ctypes
import os
import platform
from functools import cache

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # These are the numbers of mallopt's options.
_DASKS_TRIM_THRESHOLD = "65536"


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@cache
def keep_freed_memory() -> None:
    """Let this process reuse the memory of arrays up to 32 MB, where it would fault new pages in for each one.

    glibc raises its thresholds this far by itself once it has seen such an array, unless one of them has been set.
    """
    if glibc := _glibc():
        glibc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        glibc.mallopt(_TRIM_THRESHOLD, 64 << 20)
        glibc.mallopt(_TOP_PAD, 64 << 20)


def undo_dasks_trimming() -> None:
    """Dask starts workers with a setting that returns all freed memory at once. That triples the time of our tasks."""
    if os.environ.get("MALLOC_TRIM_THRESHOLD_") == _DASKS_TRIM_THRESHOLD:
        keep_freed_memory()


def prefer_huge_pages() -> None:
    """Let torch put large tensors on huge pages, as NumPy does. torch reads the setting when it makes its first."""
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def give_back_freed_memory() -> None:
    if glibc := _glibc():
        glibc.malloc_trim(0)
