"""Reading the chunks of one stored object. Each is checked against what the writer listed."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.store.folders.base import ByteRange, Folder
from stepstore.store.folders.cache import cache
from stepstore.store.format import arrays, shards
from stepstore.store.format.arrays import ArraySpec
from stepstore.store.format.attributes import Json
from stepstore.store.format.shards import ChunkTable

_REQUEST_BYTES = 16 << 20
_PAGE_BYTES = 8 << 20
_SMALL_INDEX = 64 << 10


@dataclass(frozen=True)
class StoredObject:
    """A shard, or a chunk of an array that has no shards."""

    folder: Folder
    spec: ArraySpec
    key: str
    entry: Json
    """What the commit, or the group's attributes, say about the object."""
    scope: str
    is_kept: bool
    """Whether to fetch it in large pages that stay in the cache. That suits small arrays and weights at a URL."""
    error_for: Callable[[str, str], StepstoreError]
    """Takes a key and what is wrong with its object, and returns the error to raise."""

    def _damaged(self, fault: str) -> StepstoreError:
        return self.error_for(self.key, fault)

    def _fetch(self, start: int, stop: int) -> bytes:
        return self._whole(self.folder.get(self.key, (start, stop)), stop - start)

    def _whole(self, data: bytes | None, n_bytes: int) -> bytes:
        if data is None:
            raise self._damaged("is missing")
        if len(data) < n_bytes:
            raise self._damaged("is cut short")
        return data

    def _page(self, start: int) -> bytes:
        stop = min(start + _PAGE_BYTES, self.entry["size"])
        return cache.remembered((self.scope, self.key, start), lambda: self._fetch(start, stop), len)

    def _get(self, start: int, stop: int) -> bytes:
        if not self.is_kept:
            return self._fetch(start, stop)
        offsets = range(start - start % _PAGE_BYTES, stop, _PAGE_BYTES)
        return b"".join(self._page(offset)[max(0, start - offset) : stop - offset] for offset in offsets)

    def _checked(self, data: bytes, checksum: int | None = None) -> bytes:
        if not arrays.is_sealed(data):
            raise self._damaged("fails its checksum")
        if checksum not in (None, arrays.checksum(data)):
            raise self._damaged("was changed after its commit")
        return data

    @property
    def _index_range(self) -> ByteRange:
        return self.entry["size"] - shards.index_bytes(math.prod(self.spec.chunks_per_object)), self.entry["size"]

    def table(self) -> ChunkTable:
        if not self.spec.shards:
            return ChunkTable.of(np.array([[0, self.entry["size"], self.entry["crc32c"][0]]]))
        return cache.remembered((self.scope, self.key), self._read_table, lambda table: table.nbytes)

    @property
    def _has_large_index(self) -> bool:
        return shards.index_bytes(math.prod(self.spec.chunks_per_object)) > _SMALL_INDEX

    def _read_table(self) -> ChunkTable:
        index_start, end = self._index_range
        if "table" not in self.entry:
            return ChunkTable.of_full_shard(self._checked(self._get(index_start, end)), self.entry["crc32c"])
        n_bytes = shards.table_bytes(self.entry["chunks"])
        # We need no index, but other readers do. So a small one is checked in passing, and of a large one its end.
        if self._has_large_index:
            self._get(end - 1, end)
        tail = self._get(index_start - n_bytes, index_start if self._has_large_index else end)
        table = ChunkTable.decode(self._checked(tail[:n_bytes], self.entry["table"]))
        if not self._has_large_index:
            self._check_index(tail[n_bytes:], table)
        return table

    def _check_index(self, index: bytes, table: ChunkTable) -> None:
        self._checked(index, arrays.checksum(table.encode_index(math.prod(self.spec.chunks_per_object))))

    def requests(self, positions: np.ndarray) -> list["Request"]:
        """Plan how to fetch the chunks at these positions. At a URL, only neighbours go into one request."""
        table = self.table()
        rows = np.searchsorted(table.positions, positions.astype(table.positions.dtype))
        if rows.max() == len(table.positions) or (table.positions[rows] != positions).any():
            raise self._damaged("lacks a chunk that its commit calls for")
        order = np.argsort(table.starts[rows])
        columns = (order, *(column[rows[order]] for column in (table.starts, table.sizes, table.checksums)))
        requests: list[Request] = []
        first = end = -1
        for number, start, size, checksum in zip(*(column.tolist() for column in columns), strict=True):
            if not requests or (self.folder.is_remote and (start != end or end - first >= _REQUEST_BYTES)):
                requests.append(Request(self, []))
                first = start
            end = start + size
            requests[-1].chunks.append((number, start, end, checksum))
        return requests

    def read(self, request: "Request") -> Iterator[bytes]:
        """Return a request's chunks, checked but still encoded. From a URL they are fetched now, from a disk lazily."""
        _, starts, ends, checksums = zip(*request.chunks, strict=True)
        ranges = list(zip(starts, ends, strict=True))
        if self.folder.is_remote:
            joined = self._get(starts[0], ends[-1])
            chunks = (joined[start - starts[0] : end - starts[0]] for start, end in ranges)
        else:
            found = zip(self.folder.get_each(self.key, ranges), ranges, strict=True)
            chunks = (self._whole(data, end - start) for data, (start, end) in found)
        return map(self._checked, chunks, checksums)

    def check(self, positions: np.ndarray) -> None:
        """Read every byte, and raise unless the object is as it was written and has the chunks at these positions."""
        table = self.table()
        for request in self.requests(np.union1d(positions, table.positions)):
            deque(self.read(request), maxlen=0)
        if self._has_large_index:
            self._check_index(self._get(*self._index_range), table)
        if self.folder.size(self.key) != self.entry["size"]:
            raise self._damaged("was changed after its commit")


@dataclass(frozen=True)
class Request:
    """Chunks of one object that are read in one go."""

    stored: StoredObject
    chunks: list[tuple[int, int, int, int]]
    """For each chunk, its number among those that were asked for, its start, its end and its checksum."""
