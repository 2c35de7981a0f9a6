"""The one protocol through which analyses read activations: rows go in, and their values come out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from stepstore.store.folders.requests import map_requests
from stepstore.store.format.group import Group, positions_by_key
from stepstore.store.reading.rows import Rows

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

    def read(self, rows: Rows, units: np.ndarray | None = None) -> np.ndarray:
        spec = self.group.specs[self.name]
        tile_prompts, tile_steps, chunk_width = spec.chunks[0], spec.chunks[1], spec.chunks[-1]
        layer = () if self.layer_index is None else (self.layer_index,)
        wanted = np.arange(self.width) if units is None else units
        out = np.empty((len(rows), len(wanted)), spec.dtype)
        row_in_chunk = rows.prompt % tile_prompts * tile_steps + rows.step % tile_steps
        # Only the logits have several chunks side by side along their last dimension.
        columns_by_chunk = positions_by_key(wanted // chunk_width)
        is_one_chunk_wide = units is None and len(columns_by_chunk) == 1

        def copy_tile(here: np.ndarray) -> None:
            tile = int(rows.prompt[here[0]]) // tile_prompts, int(rows.step[here[0]]) // tile_steps
            for index, columns in columns_by_chunk.items():
                chunk = self.group.chunk(spec, (*tile, *layer, index)).reshape(-1, chunk_width)
                if is_one_chunk_wide and here[-1] - here[0] == len(here) - 1:
                    # Whole neighbouring rows can be copied straight into place, which is much faster.
                    target = out[here[0] : here[-1] + 1]
                    chunk[:, : self.width].take(row_in_chunk[here], axis=0, out=target, mode="clip")
                else:
                    out[np.ix_(here, columns)] = chunk[np.ix_(row_in_chunk[here], wanted[columns] % chunk_width)]

        list(map_requests(self.group.folder, copy_tile, positions_by_key(rows.tile).values()))
        return out
