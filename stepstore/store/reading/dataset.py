"""Presenting a run or a model's weights as a lazy xarray Dataset."""

import math
import uuid

import dask.array as da
import numpy as np
import xarray as xr

from stepstore.store.format.arrays import ArraySpec, Index
from stepstore.store.format.group import Group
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


def lazy_dataset(group: Group, block_steps: np.ndarray | None = None) -> xr.Dataset:
    """Return all arrays of a group. Only the coordinates are read now. `block_steps` is as for `ArrayView`."""
    variables, coordinates = {}, {}
    for name, spec in group.specs.items():
        view = ArrayView(group, name, block_steps)
        if spec.dims == (name,):
            coordinates[name] = view[:]
        else:
            meta = np.empty((0,) * view.ndim, spec.dtype)
            values = da.from_array(view, _task_shape(spec), name=f"{name}-{uuid.uuid4().hex}", meta=meta, fancy=False)
            variables[name] = (spec.dims, values)
    return xr.Dataset(variables, coordinates, attrs=group.attrs)
