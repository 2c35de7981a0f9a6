"""Saving results as `.zarr` and `.h5` files, and reading them back.

Reading checks every chunk, since Zarr would silently give the fill value for a missing one.
"""

import hashlib
import json
import warnings
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from zarr.codecs import Crc32cCodec, ZstdCodec

from stepstore.errors import DamagedStoreError, StepstoreError, first_line
from stepstore.store.folders.locations import Location, open_folder
from stepstore.store.format import records
from stepstore.store.format.arrays import grid

ARRAY_KINDS = {".zarr": "zarr", ".h5": "h5netcdf"}
_CHUNK_PROMPTS = 256
_PIECE_BYTES = 256 << 20
_READ_ERRORS = (OSError, ValueError, RuntimeError)


def is_array_file(path: Location) -> bool:
    """Tell a saved result from a store or a run, whose folder may also have a name that ends in `.zarr`."""
    return Path(path).suffix.lower() in ARRAY_KINDS and records.kind_of(open_folder(path)) is None


def _coordinates_checksum(result: xr.Dataset) -> str:
    listed = sorted((str(name), values.to_numpy().tolist()) for name, values in result.coords.items())
    return hashlib.sha256(json.dumps(listed).encode()).hexdigest()


def write_arrays(result: xr.Dataset, path: Path) -> None:
    is_hdf5 = path.suffix.lower() == ".h5"
    texts = {name: values for name, values in result.variables.items() if values.dtype.kind in "OUT"}
    for name, values in texts.items():
        cleaned = [str(text).replace("\0", "\u2400" if is_hdf5 else "\0") for text in values.fillna("").to_numpy().flat]
        result = result.assign({name: (values.dims, np.array(cleaned, object).reshape(values.shape))})
    result = result.assign_attrs(coordinates_sha256=_coordinates_checksum(result))
    if is_hdf5:
        checked = {name: {"fletcher32": True} for name in result.data_vars if result[name].ndim and name not in texts}
        result.compute().to_netcdf(path, engine="h5netcdf", encoding=checked)
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Consolidated metadata is currently not part")
        _write_zarr(result, path)


def _write_zarr(result: xr.Dataset, path: Path) -> None:
    """Write a result a range of prompts at a time. This process writes, since Dask workers may not see its disk."""
    large = [name for name, values in result.data_vars.items() if values.chunks and "prompt" in values.dims]
    result = result.assign(result.drop_vars(large).compute().data_vars)
    template, sizes = result.copy(), {"prompt": _CHUNK_PROMPTS, "layer": 1 if "unit" in result.dims else -1}
    for name in large:
        values = result[name].variable
        template[name] = (
            values.dims,
            da.empty(values.shape, dtype=values.dtype, chunks=[sizes.get(str(d), -1) for d in values.dims]),
        )
    encoding: dict[Any, Any] = {name: {"compressors": [ZstdCodec(level=1), Crc32cCodec()]} for name in result.variables}
    template.to_zarr(path, encoding=encoding, zarr_format=3, compute=False, write_empty_chunks=True)
    if large:
        lazy, n_prompts = xr.Dataset({name: result[name].variable for name in large}), result.sizes["prompt"]
        size = max(1, _PIECE_BYTES * n_prompts // lazy.nbytes)
        for start in range(0, n_prompts, size):
            region = {"prompt": slice(start, min(start + size, n_prompts))}
            lazy.isel(region).compute().to_zarr(path, region=region, write_empty_chunks=True)


def open_arrays(path: Location) -> xr.Dataset:
    """Open a saved result lazily. Reading a damaged or missing chunk raises an error."""
    try:
        saved = xr.open_dataset(path, engine=ARRAY_KINDS[Path(path).suffix.lower()])
        saved = saved.assign_coords({name: saved[name].variable.compute() for name in saved.coords})
    except _READ_ERRORS as error:
        raise StepstoreError(f"Cannot read {path} ({first_line(error)}); check the path, or copy it again.") from error
    if "analysis" not in saved.attrs:
        raise StepstoreError(f"{path} holds no result of stepstore; give a file that --out wrote.")
    if saved.attrs.pop("coordinates_sha256", None) != _coordinates_checksum(saved):
        raise DamagedStoreError(f"The coordinates in {path} are missing or changed; copy it again.")
    checked = {}
    for name, values in saved.data_vars.items():
        reader = _CheckedArray(values.variable, f"{path}/{name}", Path(path, str(name)))
        chunks = values.encoding.get("chunks") or [_CHUNK_PROMPTS if dim == "prompt" else -1 for dim in values.dims]
        if values.ndim and values.dtype.kind in "fi":
            meta = np.empty((0,) * values.ndim, values.dtype)
            checked[name] = (values.dims, da.from_array(reader, tuple(chunks), name=False, meta=meta, fancy=False))
    return saved.assign(checked)


class _CheckedArray:
    """One array of a saved result, which reports any failure to read it as damage."""

    def __init__(self, values: xr.Variable, name: str, folder: Path) -> None:
        self._values, self._name = values, name
        self.shape, self.dtype, self.ndim = values.shape, values.dtype, values.ndim
        if folder.is_dir() and values.ndim:  # `write_arrays` writes every chunk, so a missing one is damage.
            for index in grid(values.shape, values.encoding["chunks"]):
                if not (chunk := folder.joinpath("c", *map(str, index))).exists():
                    raise DamagedStoreError(f"{chunk} is missing; copy it again.")

    def __getitem__(self, key: Any) -> np.ndarray:
        try:
            return self._values[key].to_numpy()
        except _READ_ERRORS as error:
            raise DamagedStoreError(
                f"A chunk of {self._name} is damaged ({first_line(error)}); copy it again."
            ) from error
