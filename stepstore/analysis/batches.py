"""Shuffled batches of rows in bounded memory, for training probes and sparse autoencoders of one's own."""

import importlib
import importlib.util
import sys
from collections.abc import Iterator

import numpy as np

from stepstore.errors import require_positive
from stepstore.store.format.group import positions_by_key
from stepstore.store.reading.rows import Rows
from stepstore.store.reading.run import RunLike, reader_of


class RowBatches:
    """Every step of one site and layer once, as dicts of `values` (row, unit), `prompt` and `step`.

    Tiles are read in random order, and the rows of about `buffer_bytes` of them are shuffled together. Give it to
    `DataLoader(batches, batch_size=None, num_workers=N)` and the workers share the tiles out. Each worker's last
    batch may be short. `set_epoch` changes the order. For a run at a URL, pass
    `multiprocessing_context="spawn"` too.
    """

    def __init__(
        self,
        run: RunLike,
        *,
        site: str,
        layer: int = 0,
        batch_size: int = 1024,
        steps: str | slice | None = None,
        buffer_bytes: int = 256 << 20,
        seed: int = 0,
    ) -> None:
        require_positive(batch_size=batch_size, buffer_bytes=buffer_bytes)
        reader = reader_of(run)
        found, layer = reader.pick_place(site, layer)
        self._source, self._width = reader.source(found, layer), found.array_width(reader.model, reader.layers)
        self._rows, self._batch_size, self._seed, self._epoch = reader.rows(steps), batch_size, seed, 0
        self._buffer_batches = max(1, buffer_bytes // (4 * self._width * batch_size))
        self._be_a_torch_dataset()

    @staticmethod
    def _be_a_torch_dataset() -> None:
        # DataLoader asks with isinstance, and inheriting would make torch a requirement of the analyses.
        if importlib.util.find_spec("torch"):
            importlib.import_module("torch.utils.data").IterableDataset.register(RowBatches)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._be_a_torch_dataset()

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def _read(self, rows: Rows) -> np.ndarray:
        """Read rows, padded with 0 as in the store where another layer of the model has more units."""
        values, missing = self._source.read(rows), self._width - self._source.width
        return np.pad(values, ((0, 0), (0, missing))) if missing else values

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        data = sys.modules.get("torch.utils.data")
        worker = data.get_worker_info() if data else None
        random = np.random.default_rng([self._seed, self._epoch])
        tiles = list(positions_by_key(self._rows.tile).values())
        turns = random.permutation(len(tiles))[slice(worker.id, None, worker.num_workers) if worker else slice(None)]
        order = np.concatenate([np.empty(0, int), *(tiles[turn] for turn in turns)])
        size = self._buffer_batches * self._batch_size
        for start in range(0, len(order), size):
            rows = self._rows[order[start : start + size]]
            values, shuffled = self._read(rows), random.permutation(len(rows))
            for offset in range(0, len(rows), self._batch_size):
                batch = shuffled[offset : offset + self._batch_size]
                yield {"values": values[batch], "prompt": rows.prompt[batch], "step": rows.step[batch]}
            del values  # before the next buffer is read
