"""The one protocol through which analyses read activations: rows go in, and their values come out."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from stepstore.selection.rows import Rows
from stepstore.store.format.arrays import Index, positions_by_key
from stepstore.store.format.group import Group
from stepstore.store.format.layout import first_step, in_prefill

BATCH_BYTES = 16 << 20
"""About how many bytes of values an analysis reads at a time."""


class RowSource(Protocol):
    """Gives a vector for any row of a run, such as the activations of one site in one layer.

    A source may read its values from the store or derive them. An analysis does not know which. Sources are sent to
    Dask workers, so they must be small and picklable. `RunReader.source` returns the source of a site.
    """

    @property
    def width(self) -> int:
        """The number of units in each vector."""

    def read(self, rows: Rows, units: np.ndarray | None = None) -> np.ndarray:
        """Return a new (row, unit) array with these units, or with all of them."""


def read_in_batches(
    source: RowSource, rows: Rows, units: np.ndarray | None = None, *, fewest_rows: int = 1
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield slices of `rows` together with their values, so that only about `BATCH_BYTES` are held at a time."""
    width = source.width if units is None else len(units)
    for batch in rows.batches(max(fewest_rows, BATCH_BYTES // (4 * width))):
        yield batch, source.read(rows[batch], units)


@dataclass(frozen=True)
class StoredSource:
    """Reads one layer of a stored array. It fetches only the chunks that hold the rows asked for."""

    group: Group
    name: str
    layer_index: int | None
    """The position along the array's layer dimension, or None if it has no such dimension."""
    width: int
    """How many leading units to read. The array is wider if another layer has more units."""

    @property
    def stored(self) -> list["StoredSource"]:
        """The stored sources that this one reads. A derived source has them too, so that they can be fetched ahead."""
        return [self]

    def divided(self, rows: Rows) -> Iterator[tuple[slice | np.ndarray, "StoredSource", Rows]]:
        """Divide rows between this array and its prompt positions.

        For each of the two that has any, yield their places in `rows`, its source, and the rows as it numbers them.
        """
        is_early = rows.step < 0
        for name, is_here in ((self.name, ~is_early), (in_prefill(self.name), is_early)):
            if is_here.any():
                here = slice(None) if is_here.all() else np.flatnonzero(is_here)
                own = rows[here]
                yield here, replace(self, name=name), replace(own, step=own.step - first_step(self.group.specs[name]))

    def chunks_of(self, rows: Rows, units: np.ndarray | None = None) -> dict[Index, np.ndarray]:
        """Return the indices of the chunks that hold rows from `divided`, each with the positions of its rows."""
        tile_prompts, tile_steps, *_, chunk_width = self.group.specs[self.name].chunks
        layer = () if self.layer_index is None else (self.layer_index,)
        # Only the logits have several chunks side by side along their last dimension.
        columns = range(-(-self.width // chunk_width)) if units is None else np.unique(units // chunk_width).tolist()
        return {
            (int(rows.prompt[here[0]]) // tile_prompts, int(rows.step[here[0]]) // tile_steps, *layer, column): here
            for here in positions_by_key(rows.tile).values()
            for column in columns
        }

    def read(self, rows: Rows, units: np.ndarray | None = None) -> np.ndarray:
        parts = list(self.divided(rows))
        if len(parts) == 1:
            return parts[0][1]._read(parts[0][2], units)
        out = np.empty((len(rows), self.width if units is None else len(units)), self.group.specs[self.name].dtype)
        for here, source, own in parts:
            out[here] = source._read(own, units)
        return out

    def _read(self, rows: Rows, units: np.ndarray | None) -> np.ndarray:
        spec, rows_by_chunk = self.group.specs[self.name], self.chunks_of(rows, units)
        tile_prompts, tile_steps, *_, chunk_width = spec.chunks
        out = np.empty((len(rows), self.width if units is None else len(units)), spec.dtype)
        row_in_chunk = rows.prompt % tile_prompts * tile_steps + rows.step % tile_steps
        columns_by_chunk = {} if units is None else positions_by_key(units // chunk_width)
        for index, chunk in self.group.chunks(spec, rows_by_chunk):
            here, chunk, first = rows_by_chunk[index], chunk.reshape(-1, chunk_width), index[-1] * chunk_width
            if units is not None:
                columns = columns_by_chunk[index[-1]]
                out[np.ix_(here, columns)] = chunk[np.ix_(row_in_chunk[here], units[columns] - first)]
            elif self.width == chunk_width and here[-1] - here[0] == len(here) - 1:
                # Whole neighbouring rows can be copied straight into place, which is much faster.
                chunk.take(row_in_chunk[here], axis=0, out=out[here[0] : here[-1] + 1], mode="clip")
            else:
                out[here, first : first + chunk_width] = chunk[row_in_chunk[here], : self.width - first]
        return out
