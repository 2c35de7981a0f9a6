"""Saving a result as a `.zarr` or `.h5` file, a piece at a time and without the padding past its generations."""

import hashlib
import json
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask.array as da
import h5netcdf
import numpy as np
import xarray as xr
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from stepstore.analysis.common.step_grid import FIRST_STEPS, ends_of, fill_of, on_grid
from stepstore.store.folders.hdf5_file import create_variable, guarded_file, without_nul

ARRAY_KINDS = {".zarr": "zarr", ".h5": "h5netcdf"}
CHUNK_PROMPTS = 256
_CHUNK_BYTES, _PIECE_BYTES = 16 << 20, 256 << 20
Write = Callable[[str, tuple[slice, ...], np.ndarray], None]


def coordinates_checksum(result: xr.Dataset) -> str:
    """Hash a result's coordinates. If only some steps are written, hash which, and skip the large coordinates."""
    written = result.attrs.get("steps_written")
    kept = result.drop_vars(on_grid(result)) if written else result
    listed = sorted((str(name), values.to_numpy().tolist()) for name, values in kept.coords.items())
    return hashlib.sha256(json.dumps([listed, written] if written else listed).encode()).hexdigest()


def write_arrays(result: xr.Dataset, path: Path) -> None:
    """Write a result. This process does the writing, since Dask workers may not see its disk."""
    is_hdf5 = path.suffix.lower() == ".h5"
    result = _with_plain_texts(result, is_hdf5=is_hdf5)
    lazy = [str(name) for name, values in result.data_vars.items() if values.chunks and "prompt" in values.dims]
    large = [name for name in dict.fromkeys([*lazy, *on_grid(result)]) if result[name].dtype.kind in "fib"]
    if not all(result[name].size for name in large):
        large = []
    sizes = _chunk_sizes([result.variables[name] for name in large])
    longest = _longest_of_each(sizes["prompt"], result) if large else []
    result = result.assign(result.drop_vars(large).compute().data_vars)
    result.attrs.pop("steps_written", None)
    if on_grid(result) and all(name in large for name in on_grid(result)):
        result.attrs["steps_written"] = json.dumps({"prompts": sizes["prompt"], "steps": longest})
    result.attrs["variable_order"] = json.dumps(list(result.data_vars))  # Zarr lists them alphabetically.
    result.attrs["coordinates_sha256"] = coordinates_checksum(result)

    chunks = {name: tuple(min(n, sizes.get(str(d), n)) for d, n in result[name].sizes.items()) for name in large}
    values = xr.Dataset({name: result.variables[name] for name in large})
    with (_writing_hdf5 if is_hdf5 else _writing_zarr)(result, path, chunks) as write:
        for region in _regions(values, sizes["prompt"], sizes["step"], longest):
            for name, piece in values.isel(region, missing_dims="ignore").compute().items():
                write(str(name), tuple(region.get(str(dim), slice(None)) for dim in piece.dims), piece.to_numpy())


def _with_plain_texts(result: xr.Dataset, *, is_hdf5: bool) -> xr.Dataset:
    result = result.copy()
    for name, values in dict(result.variables).items():
        if values.dtype.kind in "OUT":
            texts = np.array(list(map(str, values.fillna("").to_numpy().flat)), object).reshape(values.shape)
            texts, attrs = without_nul(texts) if is_hdf5 else (texts, {})
            result = result.assign({name: (values.dims, texts, attrs)})
    return result


def _cell_bytes(values: xr.Variable) -> int:
    """Return the bytes that a variable has for one step of one prompt."""
    return values.dtype.itemsize * math.prod(n for dim, n in values.sizes.items() if dim not in ("prompt", "step"))


def _chunk_sizes(variables: list[xr.Variable]) -> dict[str, int]:
    """Return the prompts and steps of a chunk. It has fewer steps than usual only if each step is very large."""
    n_steps = max(1, min(FIRST_STEPS, _PIECE_BYTES // 4 // max(map(_cell_bytes, variables), default=1)))
    widest = max((_cell_bytes(each) * min(n_steps, each.sizes.get("step", 1)) for each in variables), default=1)
    return {"prompt": max(1, min(CHUNK_PROMPTS, _CHUNK_BYTES // widest)), "step": n_steps}


def _longest_of_each(n_prompts: int, result: xr.Dataset) -> list[int]:
    return list(np.maximum.reduceat(ends_of(result), range(0, result.sizes["prompt"], n_prompts)).tolist())


def _regions(values: xr.Dataset, size: int, chunk_steps: int, longest: list[int]) -> Iterator[dict[str, slice]]:
    """Yield regions that fit in memory and divide no chunk. `longest` has the steps of each `size` prompts."""
    most_cells, first = _PIECE_BYTES // max(1, sum(_cell_bytes(each.variable) for each in values.values())), 0
    while first < len(longest):
        # A region takes in more prompts for as long as they fit, when all are padded to the longest.
        n_steps = np.maximum.accumulate(np.maximum(longest[first:], 1))
        count = max(1, int(np.count_nonzero(n_steps * size * np.arange(1, len(n_steps) + 1) <= most_cells)))
        end = int(n_steps[count - 1])
        # One chunk of prompts may be too large by itself. It is then divided along its steps.
        stride = end if count > 1 else chunk_steps * max(1, most_cells // (size * chunk_steps))
        for start in range(0, end, stride):
            prompts = slice(first * size, min((first + count) * size, values.sizes["prompt"]))
            yield {"prompt": prompts, "step": slice(start, min(start + stride, end))}
        first += count


@contextmanager
def _writing_zarr(result: xr.Dataset, path: Path, chunks: dict[str, tuple[int, ...]]) -> Iterator[Write]:
    """Write all but the variables in `chunks`, and yield a function that writes regions of those."""
    template = result.drop_encoding()
    encoding: dict[Any, Any] = {name: {"compressors": [ZstdCodec(level=1), Crc32cCodec()]} for name in result.variables}
    for name, shape in chunks.items():
        like = result.variables[name]
        template[name] = like.dims, da.empty(like.shape, dtype=like.dtype, chunks=-1), like.attrs
        encoding[name] |= {"chunks": shape, "fill_value": fill_of(like.dtype)}
        if "unit" in like.dims:  # Such a result is large enough that one layer should be readable alone.
            inner = tuple(1 if dim == "layer" else n for dim, n in zip(like.dims, shape, strict=True))
            encoding[name] |= {"chunks": inner, "shards": shape}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Consolidated metadata is currently not part")
        template.to_zarr(path, encoding=encoding, zarr_format=3, compute=False, write_empty_chunks=True)
    arrays = {name: zarr.open_array(path / name).with_config({"write_empty_chunks": True}) for name in chunks}
    yield lambda name, region, values: arrays[name].set_basic_selection(region, values)


@contextmanager
def _writing_hdf5(result: xr.Dataset, path: Path, chunks: dict[str, tuple[int, ...]]) -> Iterator[Write]:
    """Do as `_writing_zarr` does."""
    small = result.drop_vars(chunks).drop_encoding()
    checked = {name: {"fletcher32": True} for name, each in small.items() if each.ndim and each.dtype.kind != "O"}
    with guarded_file(path) as guard:
        small.to_netcdf(guard, engine="h5netcdf", encoding=checked)
        guard.check()
        with h5netcdf.File(guard, "a") as file:
            for name, shape in chunks.items():
                like = result.variables[name]
                file.dimensions.update({dim: n for dim, n in like.sizes.items() if dim not in file.dimensions})
                create_variable(file, name, like.dims, like.dtype, fill_of(like.dtype), chunks=shape).attrs.update(
                    like.attrs
                )
            if listed := [str(name) for name in result.coords if name not in result.dims]:
                file.attrs["coordinates"] = " ".join(name for name in listed if " " not in name)

            def write(name: str, region: tuple[slice, ...], values: np.ndarray) -> None:
                file[name][region] = values
                guard.check()

            yield write
