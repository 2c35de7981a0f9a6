"""Linear centred kernel alignment (CKA) of two sources, with an interval over prompts."""

from dataclasses import dataclass

import numpy as np

from stepstore.analysis.common.means import Mean
from stepstore.analysis.differences.aligning import Beside
from stepstore.reducing.loop import Reducer, map_rows, reduce_rows
from stepstore.selection.rows import TiledRows


@dataclass(frozen=True)
class _Scatter:
    """The mean of some rows [x, y], and the sums of the products of their deviations from it."""

    mean: np.ndarray
    xx: np.ndarray
    xy: np.ndarray
    yy: np.ndarray


class _Scattering(Reducer[_Scatter]):
    fewest_rows = 1024

    def __init__(self, source: Beside) -> None:
        x, y = source.first.width, source.second.width
        self._source, self._count, self._total = source, 0, np.zeros(source.width)
        self._xx, self._xy, self._yy = np.zeros((x, x)), np.zeros((x, y)), np.zeros((y, y))

    def update(self, places: slice, values: np.ndarray) -> None:
        if not self._count:  # Rows near their mean keep their precision when they are multiplied in float32.
            self._shift = values.mean(axis=0)
        values -= self._shift
        x, y = self._source.split(values)
        self._count += len(values)
        self._total += values.sum(axis=0, dtype=float)
        self._xx += x.T @ x
        self._xy += x.T @ y
        self._yy += y.T @ y

    def finish(self) -> _Scatter:
        mean = self._total / self._count
        x, y = self._source.split(np.sqrt(self._count) * mean[None])
        self._xx -= x.T @ x
        self._xy -= x.T @ y
        self._yy -= y.T @ y
        return _Scatter(self._shift + mean, self._xx, self._xy, self._yy)


def bytes_needed(source: Beside) -> int:
    return 12 * source.width**2


def cka_with_interval(source: Beside, rows: TiledRows, units: np.ndarray) -> np.ndarray:
    """Return the CKA and the ends of its 95% interval. `units` has each row's unit of evidence. This reads twice."""
    scatter = reduce_rows(_Scattering(source), source, rows)
    matrices = scatter.xx, scatter.xy, scatter.yy
    size_x, shared, size_y = sizes = [np.vdot(matrix, matrix) for matrix in matrices]
    if not all(size > 0 for size in sizes):  # One side is constant, as the embedding of a single token is.
        return np.full(3, np.nan)
    cka = min(1.0, shared / np.sqrt(size_x * size_y))
    xx, xy, yy = ((matrix / size).astype(np.float32) for matrix, size in zip(matrices, sizes, strict=True))

    def pull(_: slice, values: np.ndarray) -> np.ndarray:
        """Return the derivative of log CKA by the weight of each row."""
        x, y = source.split(values - scatter.mean.astype(np.float32))
        return np.asarray(_forms(x, xy, y) * 2 - _forms(x, xx, x) - _forms(y, yy, y))

    # To first order, the error of CKA is that of a mean of these values, one for each unit.
    by_unit = np.bincount(units, map_rows(pull, source, rows))
    below, above = Mean.of(cka * len(by_unit) * by_unit, np.arange(len(by_unit))).margins()
    return np.array([cka, cka - below, cka + above]).clip(0, 1)


def _forms(left: np.ndarray, matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ru,ru->r", left @ matrix, right))
