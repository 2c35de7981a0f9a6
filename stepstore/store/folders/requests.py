"""Overlapping the requests that go to a remote folder."""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from stepstore.store.folders.base import Folder
from stepstore.store.folders.local import LocalFolder

T = TypeVar("T")
R = TypeVar("R")


def map_requests(folder: Folder, function: Callable[[T], R], items: Iterable[T]) -> Iterable[R]:
    """Yield a function's results in the order of the items. Unless the folder is local, the calls run in threads."""
    if isinstance(folder, LocalFolder):
        yield from map(function, items)
        return
    remaining = iter(items)
    with ThreadPoolExecutor(8) as pool:
        while batch := list(itertools.islice(remaining, 32)):
            yield from pool.map(function, batch)
