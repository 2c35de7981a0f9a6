"""Valid (prompt, step) rows of a run, and the one function through which analyses read them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.store.folders.requests import map_requests
from stepstore.store.format.group import Group, group_by
from stepstore.store.format.layout import tile_of


@dataclass(frozen=True)
class Rows:
    """Steps of a run, ordered by tile so that consecutive rows share their chunks."""

    prompt: np.ndarray
    step: np.ndarray
    tile: np.ndarray

    @classmethod
    def of(cls, run: Group, prompts: np.ndarray, n_steps: np.ndarray) -> "Rows":
        """All steps of some prompts, given each one's number of steps."""
        prompt = np.repeat(prompts, n_steps)
        step = np.arange(len(prompt)) - np.repeat(np.cumsum(n_steps) - n_steps, n_steps)
        rows = cls.at(run, prompt, step)
        return rows[np.argsort(rows.tile, kind="stable")]

    @classmethod
    def at(cls, run: Group, prompt: np.ndarray, step: np.ndarray) -> "Rows":
        """Some steps, in the order given. `batches` needs the order of `of`."""
        tile = tile_of(run.specs)
        return cls(prompt, step, prompt // tile.prompts * run.specs["token"].shape[1] + step // tile.steps)

    def __len__(self) -> int:
        return len(self.prompt)

    def __getitem__(self, index: slice | np.ndarray) -> "Rows":
        return Rows(self.prompt[index], self.step[index], self.tile[index])

    def batches(self, size: int) -> Iterator[slice]:
        """Slices of about `size` rows that split no tile."""
        start = 0
        while start < len(self):
            stop = int(np.searchsorted(self.tile, self.tile[min(start + size, len(self)) - 1], side="right"))
            yield slice(start, stop)
            start = stop


def read_rows(
    run: Group, name: str, rows: Rows, layer_index: int | None = None, columns: np.ndarray | None = None
) -> np.ndarray:
    """Read (row, unit) from an array, at one position along its layer dimension if it has one.

    Only the chunks that hold these rows are fetched. `columns` picks units, or tokens of `logits`.
    """
    spec = run.specs[name]
    block, tile_steps, width = spec.chunks[0], spec.chunks[1], spec.chunks[-1]
    layer = () if layer_index is None else (layer_index,)
    wanted = np.arange(spec.shape[-1]) if columns is None else columns
    out = np.empty((len(rows), len(wanted)), spec.dtype)
    cells = rows.prompt % block * tile_steps + rows.step % tile_steps
    parts = group_by(wanted // width)
    is_whole = columns is None and len(parts) == 1

    def copy(here: np.ndarray) -> None:
        tile = int(rows.prompt[here[0]]) // block, int(rows.step[here[0]]) // tile_steps
        for part, targets in parts.items():
            chunk = run.chunk(spec, (*tile, *layer, part)).reshape(-1, width)
            if is_whole and here[-1] - here[0] == len(here) - 1:
                chunk.take(cells[here], axis=0, out=out[here[0] : here[-1] + 1], mode="clip")
            else:
                out[np.ix_(here, targets)] = chunk[np.ix_(cells[here], wanted[targets] % width)]

    list(map_requests(run.folder, copy, group_by(rows.tile).values()))
    return out


def parse_steps(steps: str | slice) -> tuple[int, int | None]:
    """The first step and the one past the last, from `3`, `1:`, `:8`, `2:5` or a slice."""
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
