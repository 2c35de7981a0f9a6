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

from stepstore.analysis.common.step_bounds import computed_stretches, own_steps
from stepstore.analysis.common.step_grid import BOUNDS, CHUNK_PROMPTS, CHUNK_STEPS, fill_of, on_grid
from stepstore.selection.rows import span_of
from stepstore.store.folders.hdf5_file import create_variable, guarded_file, without_nul

ARRAY_KINDS = {".zarr": "zarr", ".h5": "h5netcdf"}
_CHUNK_BYTES, _PIECE_BYTES = 16 << 20, 256 << 20
Write = Callable[[str, tuple[slice, ...], np.ndarray], None]
_Chunks = dict[str, tuple[int, ...]]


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
    result = result.assign(result.drop_vars(large).compute().data_vars)
    result.attrs.pop("steps_written", None)
    result.attrs["variable_order"] = json.dumps(list(result.data_vars))  # Zarr lists them alphabetically.
    chunks = {name: tuple(min(n, sizes.get(str(d), n)) for d, n in result[name].sizes.items()) for name in large}
    values = xr.Dataset({name: result.variables[name] for name in large})
    can_skip_padding = bool(on_grid(result)) and set(on_grid(result)) <= set(large)
    if can_skip_padding:
        labels = [name for name in ("step", *BOUNDS) if name in result.coords and name not in large]
        values = values.assign_coords({name: result[name].variable for name in labels})

    last_attrs: dict[str, str] = {}
    with (_writing_hdf5 if is_hdf5 else _writing_zarr)(result, path, chunks, last_attrs) as write:
        written = _write_values(values, sizes["prompt"], sizes["step"], write) if large else []
        if can_skip_padding:
            extents = {"steps": [each.stop for each in written], "starts": [each.start for each in written]}
            last_attrs["steps_written"] = json.dumps({"prompts": sizes["prompt"], **extents})
        last_attrs["coordinates_sha256"] = coordinates_checksum(result.assign_attrs(last_attrs))


def _write_values(values: xr.Dataset, chunk_prompts: int, chunk_steps: int, write: Write) -> list[range]:
    """Write a piece at a time, and return for each chunk of prompts the steps that were written."""
    values = values if "step" in values.dims else values.assign_coords(step=[0])
    most_cells = _PIECE_BYTES // max(1, sum(_cell_bytes(each.variable) for each in values.values()))
    written = []
    for prompts in _regions(values, chunk_prompts, most_cells):
        most_steps = chunk_steps * max(1, most_cells // (len(prompts) * chunk_steps))
        own, stretches = slice(prompts.start, prompts.stop), []
        for stretch, piece in computed_stretches(values.isel(prompt=own), most_steps, chunk_steps):
            region = {"prompt": own, "step": slice(stretch.start, stretch.stop)}
            for name, each in piece.items():
                write(str(name), tuple(region.get(str(dim), slice(None)) for dim in each.dims), each.to_numpy())
            stretches.append(stretch)
        steps = range(min(each.start for each in stretches), max(each.stop for each in stretches))
        written += [steps for _ in prompts[::chunk_prompts]]
    return written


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
    n_steps = max(1, min(CHUNK_STEPS, _PIECE_BYTES // 4 // max(map(_cell_bytes, variables), default=1)))
    widest = max((_cell_bytes(each) * min(n_steps, each.sizes.get("step", 1)) for each in variables), default=1)
    return {"prompt": max(1, min(CHUNK_PROMPTS, _CHUNK_BYTES // widest)), "step": n_steps}


def _regions(values: xr.Dataset, chunk_prompts: int, most_cells: int) -> Iterator[range]:
    """Yield whole chunks of prompts to compute together: as many as fit in memory, and as are of similar length."""
    starts, stops = own_steps(values)
    first = needed = 0
    for start in range(0, len(starts), chunk_prompts):
        stop = min(start + chunk_prompts, len(starts))
        own = (stop - start) * max(CHUNK_STEPS, len(span_of(starts[start:stop], stops[start:stop])))
        padded = (stop - first) * len(span_of(starts[first:stop], stops[first:stop]))
        if start and padded > min(most_cells, 1.5 * (needed + own)):
            yield range(first, start)
            first, needed = start, 0
        needed += own
    yield range(first, len(starts))


@contextmanager
def _writing_zarr(result: xr.Dataset, path: Path, chunks: _Chunks, last_attrs: dict[str, str]) -> Iterator[Write]:
    """Write all but the variables in `chunks`, and yield a function that writes regions of those.

    The attributes that are in `last_attrs` by then are written at the end.
    """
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
    zarr.open_group(path, mode="r+").update_attributes(last_attrs)


@contextmanager
def _writing_hdf5(result: xr.Dataset, path: Path, chunks: _Chunks, last_attrs: dict[str, str]) -> Iterator[Write]:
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
            file.attrs.update(last_attrs)
