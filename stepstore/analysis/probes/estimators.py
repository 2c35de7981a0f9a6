"""Probes that are scikit-learn estimators, fitted on a layer's rows in memory."""

from typing import Any

import numpy as np
import pandas as pd

from stepstore.analysis.probes.samples import Sample
from stepstore.errors import StepstoreError


def logistic_regression() -> Any:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))


def is_classifier(estimator: Any) -> bool:
    from sklearn import base

    return bool(base.is_classifier(estimator))


def fit_estimator(estimator: Any, inputs: np.ndarray, target: np.ndarray, sample: Sample) -> tuple[Any, float]:
    """A fitted copy, and its accuracy or R² on the held-out rows."""
    from sklearn import base, metrics

    held_out, classifies = sample.held_out, base.is_classifier(estimator)
    if classifies:
        target = pd.Series(target).astype(str).to_numpy(object)
        if len(set(target[~held_out])) < 2:
            raise StepstoreError("The training rows are all of one class; add prompts, or pass --split row.")
    fitted = base.clone(estimator).fit(inputs[~held_out], target[~held_out])
    score = metrics.accuracy_score if classifies else metrics.r2_score
    return fitted, float(score(target[held_out], fitted.predict(inputs[held_out])))
