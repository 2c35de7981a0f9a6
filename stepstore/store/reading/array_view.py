"""Reading part of one stored array, without asking for chunks that were never written."""

from typing import Any

import numpy as np

from stepstore.store.format.arrays import Index
from stepstore.store.format.group import Group
from stepstore.store.format.layout import is_tiled


class ArrayView:
    """One stored array, indexed by integers, slices and lists. It skips chunks that were never written."""

    def __init__(self, group: Group, name: str, block_steps: np.ndarray | None = None) -> None:
        """For a run, `block_steps` has the length of each block's longest generation, or -1 if it has no commit."""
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
