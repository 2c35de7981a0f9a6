"""The mass-mean probe of Marks and Tegmark (2023), which gives each row the class whose mean is nearest."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy.sparse import coo_array

from stepstore.analysis.probes.base import Outcome, ProbeKind, Task
from stepstore.analysis.probes.held_out import HeldOutRows
from stepstore.analysis.probes.predictors import Network
from stepstore.analysis.probes.samples import Sample
from stepstore.analysis.probes.scoring import class_numbers
from stepstore.store.reading.sources import RowSource


class MassMeanProbe(ProbeKind):
    """A linear probe of a class that needs only the sum of each class in each fold, so any run fits in memory."""

    name = "mass-mean"
    classifies = True
    reads_all_rows_at_once = False

    def cross_validate(self, sources: Sequence[RowSource], sample: Sample, task: Task) -> list[Outcome]:
        (source,), classes = sources, sample.classes or []
        shape = 2, sample.n_folds + 1, len(classes)  # The true and the shuffled labels each have their sums.
        numbers = np.stack([class_numbers(each, classes) for each in (sample.target, sample.shuffled_target)])
        cells = np.ravel_multi_index((np.arange(2)[:, None], sample.fold + 1, numbers), shape)
        counts = np.bincount(cells.ravel(), minlength=np.prod(shape)).reshape(shape)
        rows, sums = HeldOutRows(source, sample), np.zeros((*shape, source.width))
        for batch, values in rows.read_all(1):
            members = cells[:, batch].ravel(), np.tile(np.arange(len(values)), 2)
            sums += (coo_array((np.ones(2 * len(values)), members), (counts.size, len(values))) @ values).reshape(
                sums.shape
            )

        def fit(labels: int, fold: int | None) -> Network:
            is_trained = np.arange(-1, sample.n_folds) != fold
            return _nearest_mean(sums[labels, is_trained].sum(axis=0), counts[labels, is_trained].sum(axis=0), classes)

        pairs = [(fit(0, number), fit(1, number)) for number in range(sample.n_folds)]
        outputs = rows.predict([partial(_both, pair) for pair in pairs])
        return [Outcome(outputs[:, 0], outputs[:, 1], fit(0, None) if len(pairs) > 1 else pairs[0][0])]


def _both(networks: Sequence[Network], values: np.ndarray) -> np.ndarray:
    values = values.astype(float)
    return np.stack([network(values) for network in networks], axis=1)


def _nearest_mean(sums: np.ndarray, counts: np.ndarray, classes: Sequence[str]) -> Network:
    """Return a network whose outputs fall with the squared distance from each class's mean.

    For two classes, the output is -0.5 and 0.5 at their means. `Probe.direction` is then the difference of those.
    """
    learnt = np.flatnonzero(counts)
    means = sums[learnt] / counts[learnt, None]
    centre = means.mean(axis=0)
    apart = means - centre
    spread = 4 * np.square(apart).sum(axis=1).mean() or 1
    matrix, bias = apart.T / spread, -(apart @ centre + np.square(apart).sum(axis=1) / 2) / spread
    layer = (np.diff(matrix), np.diff(bias)) if len(learnt) == 2 else (matrix, bias)
    return Network([layer], [classes[number] for number in learnt.tolist()], classes)
