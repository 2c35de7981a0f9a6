"""Overlapping the requests that go to a remote folder."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from stepstore.store.folders.base import Folder

T = TypeVar("T")
R = TypeVar("R")
_IN_FLIGHT = 8


def map_requests(folder: Folder, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield a function's results in the order of the items. For a remote folder, the next few calls run in threads."""
    if not folder.is_remote:
        yield from map(function, items)
        return
    remaining = iter(items)
    with ThreadPoolExecutor(_IN_FLIGHT) as pool:
        pending = deque(pool.submit(function, item) for item in itertools.islice(remaining, _IN_FLIGHT))
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(function, item) for item in itertools.islice(remaining, 1))
            yield result
