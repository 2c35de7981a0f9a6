"""The mass-mean probe of Marks and Tegmark (2023), which gives each row the class whose mean is nearest."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from stepstore.analysis.probes.base import Outcome, ProbeKind, Task
from stepstore.analysis.probes.held_out import HeldOutRows
from stepstore.analysis.probes.predictors import Network
from stepstore.analysis.probes.samples import Sample
from stepstore.analysis.probes.scoring import class_numbers
from stepstore.reducing.loop import Joint, feed
from stepstore.reducing.tasks import neighbours
from stepstore.reducing.totals import Totals
from stepstore.store.reading.sources import RowSource


class MassMeanProbe(ProbeKind):
    """A linear probe of a class that needs only the sum of each class in each fold, so any run fits in memory."""

    name = "mass-mean"
    classifies = True
    reads_all_rows_at_once = False

    def divide_into_tasks(self, sources: Sequence[RowSource], sample: Sample) -> list[list[RowSource]]:
        return neighbours(sources, HeldOutRows.bytes_needed(max(source.width for source in sources), sample))

    def cross_validate(self, sources: Sequence[RowSource], sample: Sample, task: Task) -> list[Outcome]:
        classes = sample.classes or []
        shape = sample.n_folds + 1, len(classes)  # The rows that are only trained on come before the folds.
        cells = [
            np.ravel_multi_index((sample.fold + 1, class_numbers(labels, classes)), shape)
            for labels in (sample.target, sample.shuffled_target)
        ]
        counts = np.stack([np.bincount(each, minlength=math.prod(shape)).reshape(shape) for each in cells])
        totals = [Joint(*(Totals("sum", each, math.prod(shape), source.width) for each in cells)) for source in sources]
        held_out = [HeldOutRows(source, sample) for source in sources]
        feed(list(map(Joint, totals, held_out)), sources, sample.rows)
        sums = (np.reshape(each.finish(), (*counts.shape, -1)) for each in totals)
        return [_outcome(own, counts, rows, sample) for own, rows in zip(sums, held_out, strict=True)]


def _outcome(sums: np.ndarray, counts: np.ndarray, rows: HeldOutRows, sample: Sample) -> Outcome:
    """Fit and test the probes. The sums and counts are by true or shuffled labels, by fold and by class."""

    def fit(labels: int, fold: int | None) -> Network:
        is_trained = np.arange(-1, sample.n_folds) != fold
        trained = sums[labels, is_trained].sum(axis=0), counts[labels, is_trained].sum(axis=0)
        return _nearest_mean(*trained, sample.classes or [])

    pairs = [(fit(0, number), fit(1, number)) for number in range(sample.n_folds)]
    outputs = rows.predict([partial(_both, pair) for pair in pairs])
    return Outcome(outputs[:, 0], outputs[:, 1], fit(0, None) if len(pairs) > 1 else pairs[0][0])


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
