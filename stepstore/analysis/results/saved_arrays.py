"""Opening a result that was saved as a `.zarr` or `.h5` file, on a disk or at a URL.

Reading checks every chunk, since Zarr would silently give the fill value for a missing one.
"""

import asyncio
import io
import json
import re
from pathlib import PurePosixPath
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.storage import MemoryStore

from stepstore.analysis.common.step_grid import LazyArray, fill_of, on_grid, step_bounds, with_ends
from stepstore.analysis.results.array_files import ARRAY_KINDS, CHUNK_PROMPTS, coordinates_checksum
from stepstore.errors import DamagedStoreError, StepstoreError, first_line
from stepstore.messages.wording import either
from stepstore.store.folders.base import Folder
from stepstore.store.folders.hdf5_file import NUL_ATTRIBUTE
from stepstore.store.folders.locations import Location, open_folder
from stepstore.store.folders.zipped import SeekableObject
from stepstore.store.format import records
from stepstore.store.format.arrays import positions_by_key
from stepstore.store.format.group import as_slice, outer_index

_READ_ERRORS = (OSError, ValueError, RuntimeError, KeyError)


def _engine(folder: Folder) -> str | None:
    return ARRAY_KINDS.get(PurePosixPath(folder.name).suffix.lower())


def is_array_file(path: Location) -> bool:
    """Tell a saved result from a store or a run, whose folder may also have a name that ends in `.zarr`."""
    folder = open_folder(path)
    return _engine(folder) is not None and records.kind_of(folder) is None


class _StrictStore(MemoryStore):
    """Lets Zarr read from a folder, and raises for a missing chunk. The base class only supplies what is unused."""

    def __init__(self, folder: Folder) -> None:
        super().__init__(read_only=True)
        self._folder = folder

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        data = await asyncio.to_thread(self._get, key, byte_range)
        if data is None and re.search(r"/c(/\d+)*$", key):
            raise DamagedStoreError(f"{self._folder}/{key} is missing; copy it again.")
        return None if data is None else prototype.buffer.from_bytes(data)

    def _get(self, key: str, wanted: Any) -> bytes | None:
        if isinstance(wanted, SuffixByteRequest) and (size := self._folder.size(key)):
            return self._folder.get(key, (max(0, size - wanted.suffix), size))
        return self._folder.get(key, (wanted.start, wanted.end) if isinstance(wanted, RangeByteRequest) else None)


def _open(folder: Folder) -> xr.Dataset:
    if _engine(folder) == "zarr":
        if folder.size(records.METADATA) is None:
            raise FileNotFoundError(f"it has no {records.METADATA}")
        return xr.open_dataset(_StrictStore(folder), engine="zarr", consolidated=True, zarr_format=3, cache=False)  # type: ignore[arg-type]
    if (size := folder.parent.size(folder.name)) is None:
        raise FileNotFoundError("there is no such file")
    # Given a path, HDF5 would lock the file, and so fail on a file system without locks.
    file: Any = _PortableFile(folder, size)
    return xr.open_dataset(file, engine="h5netcdf", cache=False)


class _PortableFile(io.BufferedReader):
    """A file in any folder. Unlike other open files, it can be sent to Dask workers."""

    def __init__(self, file: Folder, size: int) -> None:
        super().__init__(SeekableObject(file.parent, file.name, size), 1 << 18)
        self._arguments = file, size

    def __reduce__(self) -> tuple[Any, ...]:
        return _PortableFile, self._arguments


def open_arrays(path: Location) -> xr.Dataset:
    """Open a saved result lazily. Reading a damaged or missing chunk raises an error."""
    lost = DamagedStoreError(f"The coordinates in {path} are missing or changed; copy it again.")
    try:
        saved = _open(open_folder(path))
        lazy = on_grid(saved) if "steps_written" in saved.attrs else []
        saved = saved.assign_coords({name: saved[name].variable.compute() for name in saved.coords if name not in lazy})
    except DamagedStoreError as error:
        raise lost from error
    except _READ_ERRORS as error:
        raise StepstoreError(f"Cannot read {path} ({first_line(error)}); check the path, or copy it again.") from error
    if "analysis" not in saved.attrs:
        raise StepstoreError(f"{path} holds no result of stepstore; give a file that {either('--out', 'save')} wrote.")
    if saved.attrs.pop("coordinates_sha256", None) != coordinates_checksum(saved):
        raise lost
    for name, values in dict(saved.variables).items():
        if stand_in := values.attrs.get(NUL_ATTRIBUTE):
            texts = np.array([text.replace(stand_in, "\0") for text in values.to_numpy().ravel().tolist()], object)
            saved = saved.assign({name: (values.dims, texts.reshape(values.shape))})
    order = json.loads(saved.attrs.pop("variable_order", "[]"))
    saved = saved.drop_vars(order).assign({name: saved[name].variable for name in order})
    written = json.loads(saved.attrs.pop("steps_written", "null"))
    ends = np.repeat(written["steps"], written["prompts"])[: saved.sizes["prompt"]] if written else None
    for name, values in dict(saved.variables).items():
        if name in lazy or (name in saved.data_vars and values.ndim and values.dtype.kind in "fi"):
            array = LazyArray(
                values.shape, values.dtype, _Checked(values, f"{path}/{name}", ends if name in lazy else None)
            )
            if name in saved.coords:
                saved.coords[name] = array.as_variable(values.dims)
            else:
                meta = np.empty((0,) * values.ndim, values.dtype)
                saved[name] = (
                    values.dims,
                    da.from_array(array, _task_shape(values, written), name=False, meta=meta, fancy=False),
                )
    return saved if ends is None else with_ends(saved, ends)


def _task_shape(values: xr.Variable, written: dict[str, Any] | None) -> tuple[Any, ...]:
    if not written:
        return tuple(values.encoding.get("chunks") or [CHUNK_PROMPTS if dim == "prompt" else -1 for dim in values.dims])
    if "position" in values.dims:  # A step of attention weights can be as large as a whole chunk of anything else.
        return tuple(values.encoding["preferred_chunks"][dim] for dim in values.dims)
    steps = np.diff(step_bounds(max(written["steps"]), values.sizes.get("step", 0))).tolist()
    return tuple({"prompt": written["prompts"], "step": tuple(steps)}.get(str(dim), -1) for dim in values.dims)


class _Checked:
    """Reads one array of a saved result, and reports any failure as damage. It asks for no step past `ends`."""

    def __init__(self, values: xr.Variable, name: str, ends: np.ndarray | None) -> None:
        self._values, self._name, self._ends = values, name, ends

    def __call__(self, *picks: np.ndarray) -> np.ndarray:
        out = np.full(tuple(map(len, picks)), fill_of(self._values.dtype), self._values.dtype)
        wanted = dict(zip(self._values.dims, picks, strict=True))
        everything = {dim: np.arange(len(pick)) for dim, pick in wanted.items()}
        regions = [everything]
        if self._ends is not None:
            by_end = positions_by_key(self._ends[wanted["prompt"]]).items()
            regions = [
                everything | {"prompt": here, "step": np.flatnonzero(wanted["step"] < end)} for end, here in by_end
            ]
        for region in (region for region in regions if all(map(len, region.values()))):
            try:
                values = self._values[tuple(as_slice(wanted[dim][here]) for dim, here in region.items())].to_numpy()
            except _READ_ERRORS as error:
                message = f"A chunk of {self._name} is damaged ({first_line(error)}); copy it again."
                raise DamagedStoreError(message) from error
            out[outer_index(list(region.values()))] = values
        return out
