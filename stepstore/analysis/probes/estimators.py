"""Probes that are scikit-learn estimators, fitted on a layer's rows in memory.

scikit-learn takes a second to import, so it is imported only when such a probe is asked for.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stepstore.analysis.common.resources import task_resources
from stepstore.analysis.probes.base import Fit, ProbeKind, ProbeOptions
from stepstore.analysis.probes.samples import Sample
from stepstore.errors import StepstoreError
from stepstore.store.reading.sources import RowSource


class EstimatorProbe(ProbeKind):
    """Any scikit-learn regressor or classifier."""

    def __init__(self, options: ProbeOptions, estimator: Any) -> None:
        from sklearn.base import is_classifier

        super().__init__(options)
        self._estimator, self.classifies = estimator, bool(is_classifier(estimator))
        self.name = getattr(self, "name", type(estimator).__name__)

    def score(self, sources: Sequence[RowSource], sample: Sample, n_tasks: int) -> np.ndarray:
        (source,) = sources
        with task_resources(n_tasks, 16 * len(sample.rows) * source.width):
            inputs = source.read(sample.rows)
            scores = [self._fit_copy(inputs, y, sample.held_out)[1] for y in (sample.target, sample.shuffled_target)]
        return np.array([[*scores, np.nan]])

    def fit(self, source: RowSource, sample: Sample) -> Fit:
        raise StepstoreError(f"A {self.name} cannot be saved as plain weights; use one of the named kinds of probe.")

    def _fit_copy(self, inputs: np.ndarray, target: np.ndarray, held_out: np.ndarray) -> tuple[Any, float]:
        """Return a fitted copy of the estimator, and its accuracy or R² on the held-out rows."""
        from sklearn import base, metrics

        if self.classifies and len(set(target[~held_out])) < 2:
            raise StepstoreError("The training rows are all of one class; add prompts of the others.")
        fitted = base.clone(self._estimator).fit(inputs[~held_out], target[~held_out])
        score = metrics.accuracy_score if self.classifies else metrics.r2_score
        return fitted, float(score(target[held_out], fitted.predict(inputs[held_out])))


class LogisticProbe(EstimatorProbe):
    """A linear probe of a class: logistic regression on standardised units."""

    name = "logistic"

    def __init__(self, options: ProbeOptions) -> None:
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        super().__init__(options, make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)))

    def fit(self, source: RowSource, sample: Sample) -> Fit:
        (scaler, model), score = self._fit_copy(source.read(sample.rows), sample.target, sample.held_out)
        # The scaling is folded into the weights, so that they apply to raw activations.
        matrix = model.coef_.T / scaler.scale_[:, None]
        return Fit(score, [(matrix, model.intercept_ - scaler.mean_ @ matrix)], model.classes_.tolist())
