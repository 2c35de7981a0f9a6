"""The end of a shard, which says where its chunks are: our table, and then Zarr's index.

Zarr's index has an entry for every chunk that the shard could hold, and no checksums. The table lists only the chunks
that it does hold, each with its checksum. Zarr readers never look at it, since the index does not point to it.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from stepstore.store.format.arrays import seal

_ABSENT = 2**64 - 1


def index_bytes(n_positions: int) -> int:
    return 16 * n_positions + 4


def table_bytes(n_chunks: int) -> int:
    return 12 * n_chunks + 4


@dataclass(frozen=True)
class ChunkTable:
    """The chunks of one object, sorted by their position in its shard index. Each field has a value for each chunk."""

    positions: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    checksums: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "ChunkTable":
        """Build the table of chunks that follow one another from byte 0. Each row is a position, size and checksum."""
        starts = np.cumsum(rows[:, 1], dtype=np.int64) - rows[:, 1]
        order = np.argsort(rows[:, 0])
        positions, sizes, checksums = rows[order].astype(np.uint32).T.copy()
        return cls(positions, starts[order], sizes, checksums)

    @classmethod
    def decode(cls, table: bytes) -> "ChunkTable":
        return cls.of(np.frombuffer(table[:-4], "<u4").reshape(-1, 3))

    @classmethod
    def of_full_shard(cls, index: bytes, checksums: list[int]) -> "ChunkTable":
        """Build the table of a shard of format 1, which holds all its chunks and has their checksums in the commit."""
        starts, sizes = np.frombuffer(index[:-4], "<i8").reshape(-1, 2).T
        return cls(np.arange(len(starts)), starts, sizes, np.array(checksums))

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in vars(self).values())

    def encode(self) -> bytes:
        rows = np.stack([self.positions, self.sizes, self.checksums], axis=1)[np.argsort(self.starts)]
        return seal(rows.astype("<u4").tobytes())

    def encode_index(self, n_positions: int) -> bytes:
        """Encode Zarr's shard index, which gives the offset and the size at each position."""
        index = np.full((n_positions, 2), _ABSENT, "<u8")
        index[self.positions] = np.stack([self.starts, self.sizes], axis=1)
        return seal(index.tobytes())


def digest_of(tables: Mapping[str, ChunkTable]) -> str:
    """Hash the contents of some objects, given by their keys. The order in which chunks were written has no effect."""
    digest = hashlib.sha256()
    for key, table in sorted(tables.items()):
        rows = np.stack([table.positions, table.sizes, table.checksums], axis=1)
        digest.update(key.encode() + rows.astype("<u4").tobytes())
    return digest.hexdigest()[:16]
