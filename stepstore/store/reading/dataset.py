"""A group as a lazy xarray Dataset."""

import math
import uuid
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from stepstore.store.format.arrays import ArraySpec, Index
from stepstore.store.format.group import Group
from stepstore.store.format.layout import is_tiled

_TASK_BYTES = 32 << 20


class ArrayView:
    """One stored array, indexed by integers, slices and lists. It knows which chunks lie past every end."""

    def __init__(self, group: Group, name: str, block_steps: np.ndarray | None = None) -> None:
        """`block_steps` is the longest generation of each block of a run, or -1 where it is not committed."""
        self._group, self._spec = group, group.specs[name]
        self._block_steps = None if group.is_fixed(self._spec) else block_steps
        self.shape, self.dtype, self.ndim = self._spec.shape, self._spec.dtype, len(self._spec.shape)

    def _exists(self, index: Index) -> bool:
        if self._block_steps is None:
            return True
        longest = int(self._block_steps[index[0]])
        return index[1] * self._spec.chunks[1] < longest if is_tiled(self._spec) else longest >= 0

    def __getitem__(self, key: Any) -> np.ndarray:
        picks = key if isinstance(key, tuple) else (key,)
        single = [isinstance(pick, int | np.integer) for pick in picks]
        wanted = [[pick] if alone else pick for pick, alone in zip(picks, single, strict=True)]
        values = self._group.read(self._spec.name, *wanted, exists=self._exists)
        return values.squeeze(tuple(np.flatnonzero(single)))


def _task_shape(spec: ArraySpec) -> Index:
    """Many chunks to a task keep the graph small. A task never spans layers."""
    shape = list(spec.chunks)
    for axis in reversed(range(len(shape))):
        if not spec.dims[axis].endswith("layer"):
            room = max(1, _TASK_BYTES // (math.prod(shape) * spec.dtype.itemsize))
            shape[axis] = min(spec.shape[axis], shape[axis] * room)
    return tuple(shape)


def lazy_dataset(group: Group, block_steps: np.ndarray | None = None) -> xr.Dataset:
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
