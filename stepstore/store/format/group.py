"""Reading a Zarr group. Every read is checked against the checksums that the writer listed."""

import itertools
import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.store.folders.base import Folder
from stepstore.store.folders.requests import map_requests
from stepstore.store.format import arrays, records
from stepstore.store.format.arrays import ArraySpec, Index
from stepstore.store.format.attributes import Json, RecordType, from_json
from stepstore.store.format.records import damaged


class Group:
    """The Zarr group of a run or of a model's weights. It holds only metadata, so it is cheap to send to workers.

    Its arrays are of two kinds. Fixed arrays, such as the prompts, are written when the group is created, and their
    checksums are in its attributes. The others are written block by block, and their checksums are in the commits.
    """

    def __init__(self, folder: Folder, metadata: Json) -> None:
        self.folder, self.metadata = folder, metadata
        try:
            self.attrs: Json = dict(metadata["attributes"])
            self.fixed_objects: Json = self.attrs.pop("objects")
            members = metadata["consolidated_metadata"]["metadata"]
            self.specs = {
                name: ArraySpec.from_metadata(name, member)
                for name, member in members.items()
                # Child groups, which a later release may add, are ignored.
                if member["node_type"] == "array" and "/" not in name
            }
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(folder, records.METADATA, f"is not what stepstore wrote ({error})") from error
        self._fixed_names = {key.partition("/")[0] for key in self.fixed_objects}
        self.commit = lru_cache(maxsize=128)(self._read_commit)

    def __reduce__(self) -> tuple[Any, ...]:
        return Group, (self.folder, self.metadata)

    def attributes_as(self, record: type[RecordType]) -> RecordType:
        """Return the group's attributes as one of the records in `attributes.py`."""
        try:
            return from_json(record, self.attrs)
        except (TypeError, ValueError) as error:
            raise damaged(self.folder, records.METADATA, f"is not what stepstore wrote ({error})") from error

    def is_fixed(self, spec: ArraySpec) -> bool:
        """Tell whether an array was written when the group was created, and not block by block."""
        return spec.name in self._fixed_names

    def _read_commit(self, block: int) -> Json:
        commit = records.read_record(self.folder, records.commit_key(block))
        if commit is None:
            raise damaged(self.folder, records.commit_key(block), "is missing")
        return commit

    def _listing(self, spec: ArraySpec, index: Index) -> Json:
        """Return the size and the chunks' checksums that the writer listed for one object."""
        objects = self.fixed_objects if self.is_fixed(spec) else self.commit(index[0])["objects"]
        listing: Json | None = objects.get(spec.key(index))
        if listing is None:
            raise damaged(self.folder, spec.key(index), "is not in its block's commit")
        return listing

    def _checked(self, key: str, data: bytes | None, size: int, checksum: int | None = None) -> bytes:
        if data is None:
            raise damaged(self.folder, key, "is missing")
        if len(data) < size:
            raise damaged(self.folder, key, "is cut short")
        if len(data) > size or not arrays.is_sealed(data):
            raise damaged(self.folder, key, "fails its checksum")
        if checksum not in (None, arrays.checksum(data)):
            raise damaged(self.folder, key, "was changed after its commit")
        return data

    def _sealed_chunk(self, spec: ArraySpec, index: Index, position: int, get: Callable[..., bytes | None]) -> bytes:
        """Fetch and check the chunk at a position in an object. `get` returns a byte range of that object."""
        key, listing = spec.key(index), self._listing(spec, index)
        size, checksums = listing["size"], listing["crc32c"]
        if not spec.shards:
            return self._checked(key, get(None), size, checksums[0])
        index_bytes = arrays.shard_index_bytes(len(checksums))
        start, stop = arrays.chunk_range(self._checked(key, get((size - index_bytes, size)), index_bytes), position)
        return self._checked(key, get((start, stop)), stop - start, checksums[position])

    def chunk(self, spec: ArraySpec, chunk_index: Index) -> np.ndarray:
        """Read, check and decode one chunk, fetching no other part of its shard."""
        index, inner = zip(*map(divmod, chunk_index, spec.chunks_per_object), strict=True)
        position = 0
        for within, count in zip(inner, spec.chunks_per_object, strict=True):
            position = position * count + within
        return spec.decode_chunk(self._sealed_chunk(spec, index, position, partial(self.folder.get, spec.key(index))))

    def whole_object(self, spec: ArraySpec, index: Index) -> list[bytes]:
        """Read one object in a single request, and return its chunks, checked but still encoded."""
        data = self.folder.get(spec.key(index))
        if data is not None and len(data) > self._listing(spec, index)["size"]:
            raise damaged(self.folder, spec.key(index), "was changed after its commit")

        def get(byte_range: tuple[int, int] | None) -> bytes | None:
            return data[slice(*byte_range)] if data and byte_range else data

        return [self._sealed_chunk(spec, index, i, get) for i in range(math.prod(spec.chunks_per_object))]

    def read(self, name: str, *wanted: Any, exists: Callable[[Index], bool] | None = None) -> np.ndarray:
        """Read part of an array.

        `wanted` has a slice or a list of indices for each leading dimension, and each selects independently of the
        others. `exists` tells which chunks were written. The others get the fill value, without a request.
        """
        spec = self.specs[name]
        picks = [
            np.arange(*pick.indices(size)) if isinstance(pick, slice) else np.asarray(pick)
            for size, pick in zip(spec.shape, itertools.chain(wanted, itertools.repeat(slice(None))), strict=False)
        ]
        out = spec.blank(tuple(map(len, picks)))
        axes = [positions_by_key(pick // size) for pick, size in zip(picks, spec.chunks, strict=True)]

        def copy(index: Index) -> None:
            targets = [axis[i] for axis, i in zip(axes, index, strict=True)]
            sources = [pick[target] % size for pick, target, size in zip(picks, targets, spec.chunks, strict=True)]
            out[_outer(targets)] = self.chunk(spec, index)[_outer(sources)]

        list(map_requests(self.folder, copy, filter(exists, itertools.product(*axes))))
        return out


def positions_by_key(keys: np.ndarray) -> dict[int, np.ndarray]:
    """Map each distinct key to the positions at which it occurs."""
    order = np.argsort(keys, kind="stable")
    distinct, starts = np.unique(keys[order], return_index=True)
    return dict(zip(distinct.tolist(), np.split(order, starts[1:]), strict=False))


def _outer(picks: list[np.ndarray]) -> tuple[Any, ...]:
    """Turn a list of indices for each dimension into a NumPy index that selects all their combinations."""
    # Slices copy many times faster than index arrays, and NumPy needs ix_ only for two or more of those.
    indices = [slice(pick[0], pick[-1] + 1) if (np.diff(pick) == 1).all() else pick for pick in picks]
    return tuple(indices) if sum(not isinstance(index, slice) for index in indices) < 2 else np.ix_(*picks)


def open_group(folder: Folder) -> Group:
    """Open the run or the weights in a folder."""
    metadata = records.read_group_metadata(folder)
    if metadata is None:
        raise StepstoreError(f"No stepstore data at {folder}; give STORE/MODEL/RUN.")
    return Group(folder, metadata)
