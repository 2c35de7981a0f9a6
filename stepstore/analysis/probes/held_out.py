"""Predicting held-out rows after a fit that has read all rows in batches."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from stepstore.analysis.probes.samples import IN_MEMORY_BYTES, Sample
from stepstore.store.format.arrays import positions_by_key
from stepstore.store.reading.sources import RowSource, read_in_batches


class HeldOutRows:
    """Reads a source for a fit, and keeps the held-out rows for the predictions that follow it.

    Those that do not fit in memory are read a second time.
    """

    def __init__(self, source: RowSource, sample: Sample) -> None:
        self._source, self._sample, self._kept = source, sample, list[np.ndarray]()

    def read_all(self, fewest_rows: int = 1024) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield what `Sample.batches` does."""
        held_out, room = self._sample.held_out, IN_MEMORY_BYTES
        for batch, values in self._sample.batches(self._source, fewest_rows):
            if (room := room - values[0].nbytes * int(held_out[batch].sum())) >= 0:
                self._kept.append(values if held_out[batch].all() else values[held_out[batch]])
            yield batch, values

    def predict(self, by_fold: Sequence[Callable[[np.ndarray], np.ndarray]]) -> np.ndarray:
        """Return for each held-out row what the function of its fold gives."""
        sample, outputs = self._sample, []
        rest = sample.rows[sample.held_out][sum(map(len, self._kept)) :]
        folds, again = sample.fold[sample.held_out], (values for _, values in read_in_batches(self._source, rest))
        for values in filter(len, itertools.chain(self._kept, again)):
            own, folds = positions_by_key(folds[: len(values)]), folds[len(values) :]
            parts = np.concatenate([by_fold[number](values[here]) for number, here in own.items()])
            outputs.append(parts[np.argsort(np.concatenate(list(own.values())))])
        return np.concatenate(outputs)
