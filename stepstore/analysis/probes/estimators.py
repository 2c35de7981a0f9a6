"""Probes that are scikit-learn estimators, fitted on a layer's rows in memory.

scikit-learn takes a second to import, so it is imported only when such a probe is asked for.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from stepstore.analysis.probes.base import Outcome, ProbeKind, ProbeOptions, Task, by_fold
from stepstore.analysis.probes.predictors import Network, Predictor, class_outputs
from stepstore.analysis.probes.samples import IN_MEMORY_BYTES, Sample
from stepstore.errors import StepstoreError
from stepstore.reducing.resources import task_resources
from stepstore.store.reading.reduced_sources import held_width, leanest_reader
from stepstore.store.reading.sources import RowSource

ALPHAS = np.logspace(-2, 8, 21)
"""The ridge penalties that are tried."""
_MOST_ITERATIONS = 200


class _InMemoryProbe(ProbeKind):
    def cross_validate(self, sources: Sequence[RowSource], sample: Sample, task: Task) -> list[Outcome]:
        (source,) = sources
        # The sparse solvers are less exact, so they are used only where the dense rows would not fit.
        is_lean = self.takes_sparse and 4 * len(sample.rows) * source.width > IN_MEMORY_BYTES
        with task_resources(task.n_tasks, 16 * len(sample.rows) * (held_width(source) if is_lean else source.width)):
            inputs = (leanest_reader(source) if is_lean else source.read)(sample.rows)
            outputs, probe, detail = self._predict_folds(inputs, sample.target, sample, task.keeps_probe)
            shuffled = self._predict_folds(inputs, sample.shuffled_target, sample, False)[0] if task.shuffles else None
        return [Outcome(outputs, shuffled, probe, detail)]

    def _predict_folds(
        self, inputs: np.ndarray, target: np.ndarray, sample: Sample, keeps_probe: bool
    ) -> tuple[np.ndarray, Predictor, float]:
        detail, outputs = self._choose_detail(inputs, target, sample), []
        for number in range(sample.n_folds):
            probe = self._fit(inputs[sample.fold != number], target[sample.fold != number], sample.classes, detail)
            outputs.append(probe(inputs[sample.fold == number]))
        if keeps_probe and sample.n_folds > 1:
            probe = self._fit(inputs.copy(), target, sample.classes, detail)
        return by_fold(sample, outputs), probe, detail

    def _choose_detail(self, inputs: np.ndarray, target: np.ndarray, sample: Sample) -> float:
        return np.nan

    @abstractmethod
    def _fit(self, inputs: np.ndarray, target: np.ndarray, classes: Sequence[str] | None, detail: float) -> Predictor:
        """Fit one probe. It may overwrite the inputs."""


class EstimatorProbe(_InMemoryProbe):
    """Any scikit-learn regressor or classifier."""

    def __init__(self, options: ProbeOptions, estimator: Any) -> None:
        from sklearn.base import is_classifier

        if isinstance(estimator, type) or not hasattr(estimator, "fit"):
            raise StepstoreError(f"{estimator!r} is no kind of probe; give a name, or a scikit-learn estimator object.")
        super().__init__(options)
        self._estimator = estimator
        self.classifies = bool(is_classifier(estimator))
        self.name = type(estimator).__name__

    def _fit(self, inputs: np.ndarray, target: np.ndarray, classes: Sequence[str] | None, detail: float) -> Predictor:
        from sklearn.base import clone

        return partial(_estimate, clone(self._estimator).fit(inputs, target), classes)


def _estimate(fitted: Any, classes: Sequence[str] | None, values: np.ndarray) -> np.ndarray:
    if classes is None:
        return np.asarray(fitted.predict(values), float).reshape(len(values), 1)
    learnt = fitted.classes_
    predicted = np.searchsorted(learnt, fitted.predict(values))
    if hasattr(fitted, "predict_proba"):
        scores = fitted.predict_proba(values)
    elif hasattr(fitted, "decision_function"):
        scores = fitted.decision_function(values)
        scores = np.stack([-scores, scores], axis=1) if scores.ndim == 1 else scores
    else:
        scores = np.eye(len(learnt))[predicted]
    return class_outputs(predicted, scores, learnt, classes)


def standardise(inputs: np.ndarray, is_training: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Standardise inputs in place, by the training rows' mean and standard deviation. Return those two."""
    is_training = np.ones(len(inputs), bool) if is_training is None else is_training
    mean = inputs.mean(axis=0, dtype=np.float64, where=is_training[:, None])
    inputs -= mean
    scale = np.sqrt(np.einsum("r,ru,ru->u", is_training, inputs, inputs, dtype=np.float64) / is_training.sum())
    scale[scale <= 1e-7 * np.abs(mean)] = np.inf  # This turns a constant unit into zeros.
    inputs /= scale
    return mean, scale


def _scaled(inputs: Any) -> tuple[Any, np.ndarray]:
    """Divide sparse inputs by their standard deviations. Centring would fill them, and the intercept does that."""
    from sklearn.utils.sparsefuncs import mean_variance_axis

    inputs = inputs.astype(float)
    mean, variance = mean_variance_axis(inputs, axis=0)
    scale = np.sqrt(variance)
    scale[scale <= 1e-7 * np.abs(mean)] = np.inf
    inputs.data /= scale[inputs.indices]
    return inputs, scale


def _ridge(alpha: Any, inputs: Any) -> Any:
    from sklearn.linear_model import Ridge

    if isinstance(inputs, np.ndarray):
        return Ridge(alpha, copy_X=False)
    return Ridge(alpha, copy_X=False, solver="lsqr", tol=1e-6, max_iter=_MOST_ITERATIONS)


def _fit_linear(estimator: Any, inputs: Any, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit on standardised inputs, and return the matrix and the bias that apply to raw activations."""
    if isinstance(inputs, np.ndarray):
        mean, scale = standardise(inputs)
    else:
        (inputs, scale), mean = _scaled(inputs), np.zeros(inputs.shape[1])
    matrix = np.atleast_2d(estimator.fit(inputs, target).coef_).T / scale[:, None]
    return matrix, np.atleast_1d(estimator.intercept_) - mean @ matrix


class LogisticProbe(_InMemoryProbe):
    """A linear probe of a class: logistic regression on standardised units."""

    name = "logistic"
    takes_sparse = True
    classifies = True

    def _fit(self, inputs: np.ndarray, target: np.ndarray, classes: Sequence[str] | None, detail: float) -> Predictor:
        from sklearn.linear_model import LogisticRegression

        if len(learnt := sorted(set(target))) == 1:  # Shuffling may leave a rare class out of the training rows.
            return Network([(np.zeros((inputs.shape[1], 1)), np.zeros(1))], learnt, classes)
        return Network([_fit_linear(LogisticRegression(max_iter=1000), inputs, target)], learnt, classes)


class WideRidgeProbe(_InMemoryProbe):
    """Ridge regression on so many units that the sums of their products would not fit in memory."""

    name = "ridge"
    detail = "alpha"
    takes_sparse = True

    def _choose_detail(self, inputs: np.ndarray, target: np.ndarray, sample: Sample) -> float:
        if self.options.alpha is not None:
            return self.options.alpha
        checked = sample.validation()
        fitted = (sample.fold != 0) & ~checked
        matrix, bias = _fit_linear(_ridge(ALPHAS, inputs), inputs[fitted], np.tile(target[fitted, None], len(ALPHAS)))
        return float(ALPHAS[np.square(inputs[checked] @ matrix + bias - target[checked, None]).sum(axis=0).argmin()])

    def _fit(self, inputs: np.ndarray, target: np.ndarray, classes: Sequence[str] | None, detail: float) -> Predictor:
        return Network([_fit_linear(_ridge(detail, inputs), inputs, target)])
