"""Ridge regression that reads the rows only once.

The pass accumulates the sums of products of all columns, in float64. The fit, the choice of the penalty and the score
all follow from those sums, so memory depends on the width and not on the number of rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from stepstore.analysis.common.resources import task_resources
from stepstore.analysis.probes.base import Fit, ProbeKind
from stepstore.analysis.probes.samples import Sample
from stepstore.store.reading.sources import RowSource

ALPHAS = np.logspace(-2, 8, 21)
_VALIDATION_FRACTION = 0.2
_FITTING, _VALIDATION, _HELD_OUT = range(3)
# At its peak a fit holds this many square matrices: the sums, a standardised copy, and LAPACK's workspace.
_MATRICES_HELD = 7


class RidgeProbe(ProbeKind):
    """A linear probe of a number. It reads the rows in batches, so a run of any length fits in memory."""

    name = "ridge"
    detail = "alpha"
    reads_all_rows_at_once = False

    def score(self, sources: Sequence[RowSource], sample: Sample, n_tasks: int) -> np.ndarray:
        (source,) = sources
        with task_resources(n_tasks, _MATRICES_HELD * 8 * source.width**2):
            fit = fit_ridge(source, sample, self.options.alpha)
        return np.array([[*fit.r2, fit.alpha[0]]])

    def fit(self, source: RowSource, sample: Sample) -> Fit:
        fit = fit_ridge(source, sample, self.options.alpha)
        return Fit(fit.r2[0], [(fit.weight[:, :1], fit.intercept[:1])])


@dataclass(frozen=True)
class RidgeFit:
    """Two fits on the same inputs. Every field has one entry for the target, and one for its shuffled control."""

    r2: np.ndarray
    alpha: np.ndarray
    weight: np.ndarray
    """A (unit, 2) array of weights for raw activations."""
    intercept: np.ndarray


def fit_ridge(source: RowSource, sample: Sample, alpha: float | None) -> RidgeFit:
    """Fit on standardised inputs. Without `alpha`, the penalty is chosen on a fifth of the training set."""
    (fitting, validation, held_out), shift = _gather_sums(source, sample)
    width = source.width
    alphas = _choose_alphas(fitting, validation, width) if alpha is None else np.full(2, float(alpha))
    fitting += validation
    del validation
    mean, scale, gram, moments = _standardised(fitting, width)
    weight = np.empty((width, 2))
    for column, penalty in enumerate(alphas):
        penalised = gram.copy()
        penalised[np.diag_indices(width)] += penalty
        weight[:, column] = _solve(penalised, moments[:, column]) / scale
    intercept = mean[width:] - mean[:width] @ weight
    errors = np.array([_squared_errors(held_out, weight[:, [c]], intercept[[c]], width + c)[0] for c in range(2)])
    totals = held_out.diagonal()[width:-1] - held_out[-1, width:-1] ** 2 / held_out[-1, -1]
    r2 = 1 - errors / np.where(totals > 0, totals, np.nan)
    return RidgeFit(r2, alphas, weight, intercept + shift[width:] - shift[:width] @ weight)


def _solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    # NumPy's Cholesky factorisation releases the GIL, so other tasks can run. The solves that follow are quick.
    return np.asarray(scipy.linalg.cho_solve((np.linalg.cholesky(matrix).T, False), right, check_finite=False))


def _gather_sums(source: RowSource, sample: Sample) -> tuple[list[np.ndarray], np.ndarray]:
    """Accumulate `table.T @ table`, whose table has as columns the inputs, the target, the shuffled target, and 1.

    Return that matrix for the fitting, validation and held-out rows, and the shift that was subtracted from the
    columns.
    """
    n_training = sample.split_key.max() + 1 - sample.n_held_out_keys
    first_fitting = sample.n_held_out_keys + max(1, round(_VALIDATION_FRACTION * n_training))
    roles = np.where(sample.held_out, _HELD_OUT, np.where(sample.split_key < first_fitting, _VALIDATION, _FITTING))
    targets = np.stack([sample.target, sample.shuffled_target], axis=1)
    size = source.width + 3
    sums, shift = [np.zeros((size, size)) for _ in range(3)], None
    for batch, inputs in sample.batches(source):
        if shift is None:  # Subtracting a rough mean keeps the sums precise, however far the values are from 0.
            shift = np.concatenate([inputs.mean(axis=0, dtype=np.float64), targets.mean(axis=0)])
        for role, total in enumerate(sums):
            rows = np.flatnonzero(roles[batch] == role)
            table = np.ones((len(rows), size))
            np.subtract(inputs[rows], shift[:-2], out=table[:, :-3])
            table[:, -3:-1] = targets[batch][rows] - shift[-2:]
            total += table.T @ table
    return sums, np.asarray(shift)


def _standardised(sums: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """From the sums, derive the means, the inputs' scales, and the standardised X'X and X'y."""
    count = sums[-1, -1]
    mean = sums[-1, :-1] / count
    centred = np.outer(-count * mean[:width], mean)
    centred += sums[:width, :-1]
    variance = centred.diagonal() / count
    is_constant = variance <= 1e-12 * sums.diagonal()[:width] / count
    scale = np.sqrt(np.where(is_constant, np.inf, variance))
    centred /= scale[:, None]
    centred[:, :width] /= scale
    return mean, scale, centred[:, :width], centred[:, width:]


def _choose_alphas(fitting: np.ndarray, validation: np.ndarray, width: int) -> np.ndarray:
    """Return the penalty with the lowest validation error, for the target and for its shuffled control."""
    mean, scale, gram, moments = _standardised(fitting, width)
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    best = []
    for column, rotated in enumerate(moments.T @ eigenvectors):
        weights = eigenvectors @ (rotated[:, None] / (eigenvalues[:, None].clip(0) + ALPHAS)) / scale[:, None]
        intercepts = mean[width + column] - mean[:width] @ weights
        best.append(ALPHAS[_squared_errors(validation, weights, intercepts, width + column).argmin()])
    return np.array(best)


def _squared_errors(sums: np.ndarray, weights: np.ndarray, intercepts: np.ndarray, target: int) -> np.ndarray:
    """Return the sum of squared errors of each weight vector, computed from the accumulated sums."""
    residual = np.zeros((len(sums), weights.shape[1]))
    residual[: len(weights)], residual[target], residual[-1] = weights, -1, intercepts
    return np.asarray(np.einsum("ia,ia->a", residual, sums @ residual))
