"""Rows, which are the (prompt, step) pairs of a run that hold a generated token."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.store.format.group import Group
from stepstore.store.format.layout import tile_of


@dataclass(frozen=True)
class Rows:
    """A list of (prompt, step) pairs. They are usually sorted by tile, so that neighbours lie in the same chunks."""

    prompt: np.ndarray
    step: np.ndarray
    tile: np.ndarray
    """For each row, a number that identifies its tile."""

    @classmethod
    def of(cls, run: Group, prompts: np.ndarray, start: int, stops: np.ndarray) -> "Rows":
        """Return the rows of some prompts, sorted by tile. They go from step `start` to before each prompt's stop."""
        counts = np.maximum(stops.astype(np.int64) - start, 0)
        prompt = np.repeat(prompts, counts)
        step = start + np.arange(len(prompt)) - np.repeat(np.cumsum(counts) - counts, counts)
        rows = cls.at(run, prompt, step)
        return rows[np.argsort(rows.tile, kind="stable")]

    @classmethod
    def at(cls, run: Group, prompt: np.ndarray, step: np.ndarray) -> "Rows":
        """Return the given rows, in the order given."""
        tile = tile_of(run.specs)
        return cls(prompt, step, prompt // tile.prompts * run.specs["token"].shape[1] + step // tile.steps)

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


def parse_steps(steps: str | slice) -> tuple[int, int | None]:
    """Parse `3`, `1:`, `:8`, `2:5` or a slice. Return the first step, and the one after the last or None."""
    try:
        if isinstance(steps, str):
            first, is_range, last = steps.partition(":")
            stop = (int(last) if last.strip() else None) if is_range else int(first) + 1
            steps = slice(int(first.strip() or 0), stop)
        start = steps.start or 0
        if start >= 0 and steps.step in (None, 1) and (steps.stop is None or steps.stop > start):
            return start, steps.stop
    except ValueError:
        pass
    raise StepstoreError(f"{steps!r} is no range of steps; write it as 3, 1: or 2:5, counting from 0.")
