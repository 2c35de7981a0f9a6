"""The interfaces that each kind of probe implements for `probe`, `fit_probe` and `units`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepstore.analysis.probes.samples import Sample, draw_sample
from stepstore.errors import StepstoreError, require_positive
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.sources import RowSource

FOLDS = 20
"""Units are compared on at most this many folds of the rows."""


@dataclass(frozen=True, kw_only=True)
class ProbeOptions:
    """The options of `probe` that concern the fitting. Each kind uses those that apply to it."""

    alpha: float | None = None
    seeds: int = 1
    device: str = "cpu"

    def __post_init__(self) -> None:
        require_positive(seeds=self.seeds)
        if self.alpha is not None and not 0 < self.alpha < np.inf:
            raise StepstoreError(f"--alpha is {self.alpha}; give a positive number.")


@dataclass(frozen=True)
class Fit:
    """One fitted probe, in the form that `Probe` keeps."""

    score: float
    weights: Sequence[tuple[np.ndarray, np.ndarray]]
    classes: Sequence[str] | None = None


class ProbeKind(ABC):
    """A way to predict a target from activations. To add one, subclass this and list it in `kinds.py`."""

    name: str
    default_holdout = 0.2
    classifies = False
    """Whether the target is a class, which is scored by accuracy. A number is scored by R²."""
    detail: str | None = None
    """The name of the result variable for the third column of `score`, if the kind reports one."""
    reads_all_rows_at_once = True
    """Whether it holds all rows of a layer in memory. If so, the rows are subsampled when they would not fit."""

    def __init__(self, options: ProbeOptions) -> None:
        self.options = options

    @property
    def metric(self) -> str:
        return "accuracy" if self.classifies else "r2"

    def sample(self, run: RunReader, target: str, width: int, holdout: float | None, **options: Any) -> Sample:
        """Choose and split the rows for probes of at most `width` units. The options go to `draw_sample`."""
        holdout = self.default_holdout if holdout is None else holdout
        sample = draw_sample(run, target, holdout=holdout, classes=self.classifies, **options)
        return sample.limited_to_memory(width) if self.reads_all_rows_at_once else sample

    def divide_into_tasks(self, sources: Sequence[RowSource], n_rows: int) -> list[list[RowSource]]:
        """Return the sources that each Dask task will score, in their order. By default each gets its own task."""
        return [[source] for source in sources]

    @abstractmethod
    def score(self, sources: Sequence[RowSource], sample: Sample, n_tasks: int) -> np.ndarray:
        """Return a (source, 3) array: the held-out score, the score with shuffled labels, and the `detail`.

        `n_tasks` is how many such calls compete for the machine's cores.
        """

    @abstractmethod
    def fit(self, source: RowSource, sample: Sample) -> Fit:
        """Fit one probe, and return its weights for raw activations."""


class UnitScorer(ABC):
    """A way to predict a target from each unit alone. To add one, subclass this and list it in `kinds.py`."""

    name: str
    scores_held_out = True
    """Whether it scores only the held-out rows. Otherwise it cross-validates over all of them."""
    reads_all_rows_at_once = False
    """Whether it holds all rows of a layer in memory. If so, the rows are subsampled when they would not fit."""

    def __init__(self, options: ProbeOptions) -> None:
        self.options = options

    @abstractmethod
    def lazy_fold_errors(self, sources: Sequence[RowSource], sample: Sample) -> list[Any]:
        """Return a Dask task for each source, which gives (unit + 1, fold) sums of squared errors on unseen rows.

        The last row holds the errors of predicting the mean, against which R² is measured.
        """
