"""Presenting a run or a model's weights as a lazy xarray Dataset."""

import math
import uuid
from collections.abc import Iterable
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from stepstore.store.format.arrays import ArraySpec, Index
from stepstore.store.format.attributes import Json
from stepstore.store.format.layout import layer_dimension, own_name
from stepstore.store.reading.array_view import ArrayView

_TASK_BYTES = 32 << 20


def _task_shape(spec: ArraySpec) -> Index:
    """Choose what one Dask task reads: many chunks, to keep the graph small, but never more than one layer."""
    shape = list(spec.chunks)
    for axis in reversed(range(len(shape))):
        if not spec.dims[axis].endswith("layer"):
            room = max(1, _TASK_BYTES // (math.prod(shape) * spec.dtype.itemsize))
            shape[axis] = min(spec.shape[axis], shape[axis] * room)
    return tuple(shape)


class _DatasetWithDerivedSites(xr.Dataset):
    """A Dataset whose derived sites come out with the dimensions `layer` and `feature`.

    Inside the Dataset those dimensions are named for each site, since other arrays have other sizes along them.
    """

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        if not isinstance(key, str) or key == "edit":  # This stored array has a dimension `edit_layer` of its own.
            return found
        plain = {layer_dimension(key): "layer", f"{key}_feature": "feature"}
        return found.rename({own: name for own, name in plain.items() if own in found.dims or own in found.coords})


def lazy_dataset(views: Iterable[ArrayView], attrs: Json, *, has_derived_sites: bool = False) -> xr.Dataset:
    """Return a Dataset of these arrays. Only the coordinates are read now."""
    variables, coordinates = {}, {}
    for view in views:
        spec, name = view.spec, own_name(view.spec)
        if spec.dims == (name,):
            coordinates[name] = view[:]
        else:
            meta = np.empty((0,) * view.ndim, spec.dtype)
            values = da.from_array(view, _task_shape(spec), name=f"{name}-{uuid.uuid4().hex}", meta=meta, fancy=False)
            variables[name] = (spec.dims, values)
    return (_DatasetWithDerivedSites if has_derived_sites else xr.Dataset)(variables, coordinates, attrs=attrs)
