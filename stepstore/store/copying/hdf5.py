"""Writing runs and their weights as one HDF5 file, with named dimensions that xarray understands."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np

from stepstore.progress import Advance
from stepstore.store.copying.data_card import data_card
from stepstore.store.copying.subset import Subset
from stepstore.store.format import arrays, catalog
from stepstore.store.format.arrays import ArraySpec
from stepstore.store.format.attributes import Json
from stepstore.store.format.group import Group
from stepstore.store.format.layout import is_tiled
from stepstore.store.writing.run_writer import fixed_contents


def write_hdf5(path: Path, subsets: Sequence[Subset], advance: Advance) -> None:
    with h5netcdf.File(path, "w") as file:
        file.attrs["data_card"] = data_card(subsets, None, hdf5=True)
        for subset in subsets:
            folder = subset.run.group.folder
            if folder.parent.name not in file.groups:
                _write_weights(file.create_group(f"{folder.parent.name}/{catalog.WEIGHTS}"), subset.run.weights)
            _write_run(file[folder.parent.name].create_group(folder.name), subset, advance)


def _declare(target: Any, specs: Iterable[ArraySpec], attrs: Json) -> None:
    """Create the attributes, dimensions and empty variables of an HDF5 group."""
    target.attrs.update({key: value if isinstance(value, str) else json.dumps(value) for key, value in attrs.items()})
    for spec in specs:
        for dim, size in zip(spec.dims, spec.shape, strict=True):
            if dim not in target.dimensions:
                target.dimensions[dim] = size
        if spec.data_type == "string":
            target.create_variable(spec.name, spec.dims, h5py.string_dtype())
            continue
        # xarray would turn integers that have a fill value into floats.
        fill = np.nan if spec.dtype.kind == "f" else None
        options = {"compression": "gzip", "compression_opts": 1, "shuffle": True, "fletcher32": True}
        chunks = tuple(map(min, spec.chunks, spec.shape))
        dtype = np.int8 if spec.dtype == bool else spec.dtype
        variable = target.create_variable(spec.name, spec.dims, dtype, fillvalue=fill, chunks=chunks, **options)
        if spec.dtype == bool:
            variable.attrs["dtype"] = "bool"


def _storable(values: np.ndarray) -> np.ndarray:
    """Replace each NUL in text by its printable symbol, U+2400, since HDF5 strings cannot hold one."""
    return np.array([text.replace("\0", "\u2400") for text in values], object) if values.dtype == object else values


def _leading_slices(spec: ArraySpec) -> list[slice]:
    size = spec.object_shape[0]
    return [slice(i * size, min((i + 1) * size, spec.shape[0])) for (i,) in arrays.grid(spec.shape[:1], [size])]


def _write_weights(target: Any, weights: Group) -> None:
    _declare(target, weights.specs.values(), weights.attrs)
    for name, spec in weights.specs.items():
        for rows in _leading_slices(spec):
            target[name][rows] = _storable(weights.read(name, rows))


def _write_run(target: Any, subset: Subset, advance: Advance) -> None:
    layout = subset.layout
    fixed, by_block = fixed_contents(layout, subset.inputs), [*layout.tiled_specs(), *layout.small_specs()]
    _declare(target, [*(spec for spec, _ in fixed), *by_block], subset.attrs)
    for spec, source in fixed:
        for part in _leading_slices(spec):
            target[spec.name][part] = _storable(source(part) if callable(source) else source[part])
    for start, block in subset.blocks():
        prompts = slice(start, start + len(block.run.prompts))
        for spec in by_block:
            if not is_tiled(spec):
                target[spec.name][prompts] = _storable(block.run.read(spec.name))
            elif spec.dtype.kind != "f":
                target[spec.name][prompts] = spec.fill
        for rows, values in block.tiles():
            first, last = int(rows.step.min()), int(rows.step.max())
            for spec in filter(is_tiled, by_block):
                tile = spec.blank((len(block.run.prompts), last + 1 - first, *spec.shape[2:]))
                tile[np.searchsorted(block.run.prompts, rows.prompt), rows.step - first] = values[spec.name]
                target[spec.name][prompts, first : last + 1] = tile
        advance(len(block.run.prompts))
