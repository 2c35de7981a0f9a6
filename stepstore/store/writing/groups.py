"""Writing a Zarr group and the objects of its arrays."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from stepstore.store.folders.base import Folder
from stepstore.store.format import arrays, records
from stepstore.store.format.arrays import ArraySpec, Index
from stepstore.store.format.attributes import Json

ArrayContents = np.ndarray | Callable[[slice], np.ndarray]
"""An array's values, or a function that returns a slice of its first dimension if the whole is too large to hold."""


def put_object(folder: Folder, spec: ArraySpec, index: Index, chunks: Iterable[bytes]) -> Json:
    """Write one object from its encoded chunks, as they arrive. Return its entry for a commit."""
    sizes, checksums = [], []

    def parts() -> Iterator[bytes]:
        for chunk in chunks:
            sizes.append(len(chunk))
            checksums.append(arrays.checksum(chunk))
            yield chunk
        if spec.shards:
            yield arrays.shard_index(sizes)

    folder.put(spec.key(index), parts())
    size = sum(sizes) + (arrays.shard_index_bytes(len(sizes)) if spec.shards else 0)
    return {spec.key(index): {"size": size, "crc32c": checksums}}


def encode_from(source: ArrayContents, spec: ArraySpec, index: Index) -> list[bytes]:
    """Encode the chunks of one object of an array."""
    first, *rest = arrays.region(index, spec.object_shape)
    return spec.encode_object((source(first) if callable(source) else source[first])[:, *rest])


def create_group(
    folder: Folder, kind: str, attrs: Json, contents: Sequence[tuple[ArraySpec, ArrayContents | None]]
) -> None:
    """Write a group's arrays, and then the zarr.json that makes it exist.

    An array whose contents are None gets only its metadata. Its values are written later, block by block.
    """

    def write(job: tuple[ArraySpec, ArrayContents, Index]) -> Json:
        spec, source, index = job
        return put_object(folder, spec, index, encode_from(source, spec, index))

    if folder.size(records.METADATA) is None:
        _clear_earlier_attempt(folder)
    members = {spec.name: spec.metadata() for spec, _ in contents}
    for name, metadata in members.items():
        folder.put(f"{name}/{records.METADATA}", [records.dump(metadata)])
    jobs = [
        (spec, source, index)
        for spec, source in contents
        if source is not None
        for index in arrays.grid(spec.shape, spec.object_shape)
    ]
    with ThreadPoolExecutor(4) as pool:
        objects = {key: entry for written in pool.map(write, jobs) for key, entry in written.items()}
    folder.sync([*objects, *(f"{name}/{records.METADATA}" for name in members)])
    records.write_last(folder, records.METADATA, records.group_metadata(kind, {**attrs, "objects": objects}, members))


def _clear_earlier_attempt(folder: Folder) -> None:
    for key in folder.walk():
        if re.fullmatch(r"[^/]+/(zarr\.json|c(/\d+)+)", key):
            folder.delete(key)
