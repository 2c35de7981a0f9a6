"""Presenting a run or a model's weights as a lazy xarray Dataset."""

import math
import uuid
from collections.abc import Iterable

import dask.array as da
import numpy as np
import xarray as xr

from stepstore.store.format.arrays import ArraySpec, Index
from stepstore.store.format.attributes import Json
from stepstore.store.format.layout import own_name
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


def lazy_dataset(views: Iterable[ArrayView], attrs: Json) -> xr.Dataset:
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
    return xr.Dataset(variables, coordinates, attrs=attrs)
