"""Indexing one array of a run or of weights like a NumPy array."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from stepstore.selection.rows import Rows
from stepstore.store.format.arrays import ArraySpec, Index
from stepstore.store.format.group import Group, as_indices
from stepstore.store.format.layout import cells_covering, first_step, is_prefill, steps_written
from stepstore.store.reading.sources import RowSource


class ArrayView(ABC):
    """One array, indexed by integers, slices and lists."""

    def __init__(self, group: Group, spec: ArraySpec) -> None:
        self._group, self.spec = group, spec
        self.shape, self.dtype, self.ndim = spec.shape, spec.dtype, len(spec.shape)

    @abstractmethod
    def _read(self, wanted: list[Any]) -> np.ndarray:
        """Read all combinations of a slice or a list of indices for each leading dimension."""

    def __getitem__(self, key: Any) -> np.ndarray:
        picks = key if isinstance(key, tuple) else (key,)
        single = [isinstance(pick, int | np.integer) for pick in picks]
        wanted = [[pick] if alone else pick for pick, alone in zip(picks, single, strict=True)]
        return self._read(wanted).squeeze(tuple(np.flatnonzero(single)))


class StoredView(ArrayView):
    """A stored array. It skips chunks that were never written."""

    def __init__(self, group: Group, name: str, lengths: np.ndarray | None = None) -> None:
        """For a run, `lengths` has each prompt's number of steps in this array, or -1 if it has no commit."""
        super().__init__(group, group.specs[name])
        self._longest = None
        if lengths is not None and not group.is_fixed(self.spec):
            self._longest = np.maximum.reduceat(lengths, np.arange(0, len(lengths), self.spec.chunks[0]))

    def _exists(self, index: Index) -> bool:
        if self._longest is None:
            return True
        longest = int(self._longest[index[0]])
        return longest >= 0 and (
            self.ndim == 1 or index[1] in cells_covering(steps_written(self.spec, longest), self.spec.chunks[1])
        )

    def _read(self, wanted: list[Any]) -> np.ndarray:
        return self._group.read(self.spec.name, *wanted, exists=self._exists)


class DerivedView(ArrayView):
    """An array that a compact run does not store. Its rows come from sources."""

    def __init__(self, group: Group, spec: ArraySpec, lengths: np.ndarray, source_at: Callable[..., RowSource]) -> None:
        """`source_at` takes the position along the array's layer dimension, or nothing if it has none."""
        super().__init__(group, spec)
        self._lengths, self._source_at = lengths, source_at

    def _read(self, wanted: list[Any]) -> np.ndarray:
        prompts, steps, *layers, units = picks = as_indices(self.shape, wanted)
        out = self.spec.blank(tuple(map(len, picks)))
        steps, lengths = steps + first_step(self.spec), self._lengths[prompts, None]
        cells = np.nonzero(steps >= -lengths if is_prefill(self.spec) else steps < lengths)
        rows = Rows.at(self._group, prompts[cells[0]], steps[cells[1]])
        for place in np.ndindex(*map(len, layers)) if len(rows) and out.size else ():
            source = self._source_at(*(layer[i] for layer, i in zip(layers, place, strict=True)))
            out[*cells, *place] = source.read(rows, None if np.array_equal(units, range(source.width)) else units)
        return out
