"""Rows, which are the (prompt, step) pairs of a run that have values."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stepstore.store.format.group import Group
from stepstore.store.format.layout import in_prefill, tile_of


@dataclass(frozen=True)
class Rows:
    """A list of (prompt, step) pairs. They are usually sorted by tile, so that neighbours lie in the same chunks."""

    prompt: np.ndarray
    step: np.ndarray
    tile: np.ndarray
    """For each row, a number that identifies its tile."""

    @classmethod
    def of(cls, run: Group, prompts: np.ndarray, starts: np.ndarray | int, stops: np.ndarray) -> "Rows":
        """Return the rows of some prompts, sorted by tile. They go from each one's start to before its stop."""
        counts = np.maximum(stops.astype(np.int64) - starts, 0)
        prompt = np.repeat(prompts, counts)
        step = np.arange(len(prompt)) - np.repeat(np.cumsum(counts) - counts - starts, counts)
        rows = cls.at(run, prompt, step)
        return rows[np.argsort(rows.tile, kind="stable")]

    @classmethod
    def at(cls, run: Group, prompt: np.ndarray, step: np.ndarray) -> "Rows":
        """Return the given rows, in the order given."""
        tile = tile_of(run.specs)
        numbers = prompt // tile.prompts * run.specs["token"].shape[1] + step // tile.steps
        if step.min(initial=0) < 0:  # The tiles of the prefill get negative numbers, and so come first.
            tile, (n_prompts, n_steps) = tile_of(run.specs, prefill=True), run.specs[in_prefill("token")].shape
            early = (prompt // tile.prompts - n_prompts) * n_steps + (step + n_steps) // tile.steps
            numbers = np.where(step < 0, early, numbers)
        return cls(prompt, step, numbers)

    def __len__(self) -> int:
        return len(self.prompt)

    def __getitem__(self, index: slice | np.ndarray) -> "Rows":
        return Rows(self.prompt[index], self.step[index], self.tile[index])

    def batches(self, size: int) -> Iterator[slice]:
        """Yield slices of about `size` rows that never split a tile. The rows must be sorted by tile."""
        start = 0
        while start < len(self):
            stop = int(np.searchsorted(self.tile, self.tile[min(start + size, len(self)) - 1], side="right"))
            yield slice(start, stop)
            start = stop
