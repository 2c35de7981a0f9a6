"""Writing one stored object, chunk by chunk."""

import math
import threading
from array import array
from collections.abc import Sequence

import numpy as np

from stepstore.store.folders.base import Folder
from stepstore.store.format import arrays
from stepstore.store.format.arrays import ArraySpec, Index
from stepstore.store.format.attributes import Json
from stepstore.store.format.shards import ChunkTable


class ObjectWriter:
    """Writes a shard, or a chunk of an array that has no shards. It appears only when `upload.finish` is called."""

    def __init__(self, folder: Folder, spec: ArraySpec, index: Index) -> None:
        self.key, self._spec = spec.key(index), spec
        self.upload = folder.upload(self.key, math.prod(spec.object_shape) * spec.dtype.itemsize)
        self._written, self._lock = array("q"), threading.Lock()

    def append(self, positions: Sequence[int], chunks: Sequence[bytes]) -> None:
        """Write encoded chunks next to each other. Several threads may call this at once."""
        start = self.upload.append(chunks)
        with self._lock:
            for position, chunk in zip(positions, chunks, strict=True):
                self._written.extend((start, position, len(chunk), arrays.checksum(chunk)))
                start += len(chunk)

    def table(self) -> ChunkTable:
        rows = np.array(self._written).reshape(-1, 4)
        return ChunkTable.of(rows[np.argsort(rows[:, 0]), 1:])

    def close(self) -> Json:
        """Write the end of the shard, and return the object's entry for a commit."""
        table = self.table()
        size = int(table.sizes.sum(dtype=np.int64))
        if not self._spec.shards:
            return {"size": size, "crc32c": table.checksums.tolist()}
        tail = [table.encode(), table.encode_index(math.prod(self._spec.chunks_per_object))]
        self.upload.append(tail)
        return {"size": size + sum(map(len, tail)), "chunks": len(table.sizes), "table": arrays.checksum(tail[0])}
