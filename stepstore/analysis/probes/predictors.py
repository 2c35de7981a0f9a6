"""Fitted probes as functions of activations, in the one form in which all kinds are scored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from stepstore.store.reading.row_function import LinearLayers

Predictor = Callable[[np.ndarray], np.ndarray]
"""Maps (row, unit) activations to outputs.

For a number, the outputs have a column of predictions for each seed. For classes, they are those of `class_outputs`.
"""


def class_outputs(
    predicted: np.ndarray, scores: np.ndarray, learnt: Sequence[str], classes: Sequence[str]
) -> np.ndarray:
    """Return the number of each row's predicted class, and then a score for each class, by which AUROC ranks rows.

    `predicted` and the columns of `scores` refer to `learnt`, which may be fewer than `classes`.
    """
    places, out = [list(classes).index(name) for name in learnt], np.full((len(scores), 1 + len(classes)), -np.inf)
    out[:, 0], out[:, np.add(places, 1)] = np.take(places, predicted), scores
    return out


@dataclass(frozen=True)
class Network:
    """A `Predictor` of linear layers with ReLUs between them, as `Probe` keeps it."""

    weights: LinearLayers
    learnt: Sequence[str] | None = None
    """The classes of its outputs. Of two it has only one output, which is above 0 for the second."""
    classes: Sequence[str] | None = None
    """All classes, if the training rows lacked some."""

    def last_layer(self, values: np.ndarray) -> np.ndarray:
        for depth, (matrix, bias) in enumerate(self.weights):
            values = (np.maximum(values, 0) if depth else values) @ matrix + bias
        return values

    def __call__(self, values: np.ndarray) -> np.ndarray:
        outputs = self.last_layer(values)
        if self.learnt is None:
            return outputs
        scores = np.hstack([-outputs, outputs]) if len(self.learnt) == 2 else log_softmax(outputs, axis=1)
        return class_outputs(scores.argmax(axis=1), scores, self.learnt, self.classes or self.learnt)
