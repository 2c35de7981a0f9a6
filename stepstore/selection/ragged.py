"""Values by prompt and step, held without the padding that a (prompt, step) array would have."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Ragged:
    """A value for each step of some generations. Its size follows the steps that exist, and not the token limit."""

    values: np.ndarray
    """The steps of the first generation, then those of the second, and so on."""
    n_steps: np.ndarray
    first_steps: np.ndarray | None = None
    """The step of each generation's first value. By default that is step 0."""

    @classmethod
    def join(cls, generations: Iterable[np.ndarray], dtype: Any) -> "Ragged":
        listed = list(generations)
        return cls(np.concatenate(listed, dtype=dtype, casting="unsafe"), np.array([len(each) for each in listed], int))

    @classmethod
    def empty(cls, starts: np.ndarray, stops: np.ndarray, dtype: Any) -> "Ragged":
        return cls(np.empty((stops - starts).sum(), dtype), stops - starts, starts)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.n_steps, dtype=np.int64) - self.n_steps

    def __getitem__(self, generation: int) -> np.ndarray:
        return self.values[self.starts[generation] : self.starts[generation] + self.n_steps[generation]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[generation] for generation in range(len(self.n_steps)))

    def _counted_from_first(self, generations: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return steps if self.first_steps is None else steps - self.first_steps[generations]

    def places(self, generations: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return where some (generation, step) pairs are in `values`."""
        return np.asarray(self.starts[generations] + self._counted_from_first(generations, steps))

    def locate(self, generations: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return which cells of a (generation, step) grid exist, and where those are in `values`."""
        counted = self._counted_from_first(generations[:, None], steps)
        exists = (counted >= 0) & (counted < self.n_steps[generations, None])
        return exists, (self.starts[generations, None] + counted)[exists]

    @property
    def steps(self) -> np.ndarray:
        """The step of each value."""
        offsets = self.starts if self.first_steps is None else self.starts - self.first_steps
        return np.arange(len(self.values)) - np.repeat(offsets, self.n_steps)

    def grid(self, generations: np.ndarray, steps: np.ndarray, fill: Any) -> np.ndarray:
        """Return a (generation, step) array, with `fill` where a generation has no value."""
        exists, places = self.locate(generations, steps)
        out = np.full(exists.shape, fill, self.values.dtype)
        out[exists] = self.values[places]
        return out
