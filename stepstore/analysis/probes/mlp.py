"""The MLP probes of Moon et al., on whole layers and on single units.

This file prepares the data. It imports `mlp_training` only on use, since that needs torch.
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask
import numpy as np

from stepstore.analysis.common.graphs import once
from stepstore.analysis.common.resources import task_resources
from stepstore.analysis.probes.base import FOLDS, Fit, ProbeKind, ProbeOptions, UnitScorer
from stepstore.analysis.probes.samples import Sample
from stepstore.errors import require_model_extra
from stepstore.store.reading.sources import RowSource

_LAYER_SCHEDULE = {"batch_size": 32, "patience": 10}
_UNIT_SCHEDULE = {"batch_size": 64, "patience": 5}
_GPU_BYTES = 2 << 30
_UNITS_AT_ONCE = {"cpu": 64, "cuda": 4096}


class MlpProbe(ProbeKind):
    """The probe of Moon et al.: an MLP with one hidden layer, trained with several seeds."""

    name = "mlp"
    default_holdout = 0.1
    detail = "r2_se"

    def __init__(self, options: ProbeOptions) -> None:
        _require_trainer(options.device)
        super().__init__(options)

    def divide_into_tasks(self, sources: Sequence[RowSource], n_rows: int) -> list[list[RowSource]]:
        """Give a CPU task one layer, whose probes then fit the processor's cache. Give a GPU task many layers."""
        if self.options.device == "cpu":
            return super().divide_into_tasks(sources, n_rows)
        tasks = []
        for width, alike in itertools.groupby(sources, lambda source: source.width):
            listed, size = list(alike), max(1, _GPU_BYTES // (4 * n_rows * width))
            tasks += [listed[start : start + size] for start in range(0, len(listed), size)]
        return tasks

    def score(self, sources: Sequence[RowSource], sample: Sample, n_tasks: int) -> np.ndarray:
        seeds = self.options.seeds
        r2, _ = _fit_layers(sources, sample, seeds, self.options.device, n_tasks)
        by_seed, shuffled = r2[:, :-1], r2[:, -1]
        error = by_seed.std(axis=1, ddof=1) / seeds**0.5 if seeds > 1 else np.full(len(r2), np.nan)
        return np.stack([by_seed.mean(axis=1), shuffled, error], axis=1)

    def fit(self, source: RowSource, sample: Sample) -> Fit:
        r2, weights = _fit_layers([source], sample, 1, self.options.device, 1)
        return Fit(r2[0, 0], weights)


class MlpUnitScorer(UnitScorer):
    """Scores each unit with an MLP of its own, as Moon et al. do."""

    name = "mlp"
    reads_all_rows_at_once = True

    def __init__(self, options: ProbeOptions) -> None:
        _require_trainer(options.device)
        super().__init__(options)

    def lazy_fold_errors(self, sources: Sequence[RowSource], sample: Sample) -> list[Any]:
        return [self._layer_errors(source, sample) for source in sources]

    def _layer_errors(self, source: RowSource, sample: Sample) -> Any:
        device, seeds = self.options.device, range(sample.seed, sample.seed + self.options.seeds)
        size, sample_node = _UNITS_AT_ONCE[device.partition(":")[0]], once(sample)
        inputs, starts = dask.delayed(_read_all)(once(source), sample_node), range(0, source.width, size)
        fit = partial(dask.delayed(_fit_units), sample=sample_node, device=device, n_tasks=len(starts) * len(seeds))
        pieces = [[fit(inputs[:, start : start + size], seed=seed) for start in starts] for seed in seeds]
        return dask.delayed(_sum_by_fold)(pieces, sample_node)


def _require_trainer(device: str) -> None:
    require_model_extra("--kind mlp")
    from stepstore.analysis.probes.mlp_training import check_device

    check_device(device)


def _read_all(source: RowSource, sample: Sample) -> np.ndarray:
    return source.read(sample.rows)


def _standardise(inputs: np.ndarray, held_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Standardise inputs in place, by the training rows' mean and standard deviation. Return those two."""
    is_training = ~held_out[:, None]
    mean = inputs.mean(axis=0, dtype=np.float64, where=is_training)
    inputs -= mean
    scale = np.sqrt(np.einsum("r,ru,ru->u", ~held_out, inputs, inputs, dtype=np.float64) / is_training.sum())
    scale[scale <= 1e-7 * np.abs(mean)] = np.inf  # This turns a constant unit into zeros.
    inputs /= scale
    return mean, scale


def _fit_layers(
    sources: Sequence[RowSource], sample: Sample, seeds: int, device: str, n_tasks: int
) -> tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
    """Train probes on whole layers.

    Return their R² by (source, seed), with the shuffled control as if it were one more seed. Also return the weights of
    the first probe, for raw activations.
    """
    from stepstore.analysis.probes.mlp_training import Member, cpu_threads, train

    width, held_out = sources[0].width, sample.held_out
    with task_resources(n_tasks, 6 * len(sources) * len(sample.rows) * width) as threads, cpu_threads(threads):
        inputs = np.ones((len(sources), len(sample.rows), width + 1), np.float32)
        for source, values in zip(sources, inputs, strict=True):
            for batch, rows in sample.batches(source):
                values[batch, :-1] = rows
        (mean, scale), *_ = [_standardise(values[:, :-1], held_out) for values in inputs]
        targets = np.stack([sample.target, sample.shuffled_target])
        kinds = [*((0, sample.seed + i) for i in range(seeds)), (1, sample.seed)]
        members = [Member(index, target, seed) for index in range(len(sources)) for target, seed in kinds]
        trained = train(inputs, targets, held_out, members, device=device, **_LAYER_SCHEDULE)
    variances = targets[:, held_out].var(axis=1)[[member.target for member in members]]
    r2 = 1 - trained.squared_errors.mean(axis=1, dtype=np.float64) / variances
    hidden, output = trained.hidden[0, :-1] / scale[:, None], trained.output[0]
    layers = [(hidden, trained.hidden[0, -1] - mean @ hidden), (output[:-1, None], output[-1:])]
    return r2.reshape(len(sources), -1), layers


def _fit_units(inputs: np.ndarray, sample: Sample, seed: int, device: str, n_tasks: int) -> np.ndarray:
    """Train one probe for each column of (row, unit) inputs. Return their (unit, held-out row) squared errors."""
    from stepstore.analysis.probes.mlp_training import Member, cpu_threads, train

    with task_resources(n_tasks, 8 * inputs.nbytes) as threads, cpu_threads(threads):
        inputs = inputs.copy()
        _standardise(inputs, sample.held_out)
        with_ones = np.ascontiguousarray(np.stack([inputs.T, np.ones_like(inputs.T)], axis=2))
        members = [Member(unit, 0, seed) for unit in range(inputs.shape[1])]
        trained = train(with_ones, sample.target[None], sample.held_out, members, device=device, **_UNIT_SCHEDULE)
    return trained.squared_errors


def _sum_by_fold(pieces: list[list[np.ndarray]], sample: Sample) -> np.ndarray:
    """Average the held-out errors over seeds, and sum them into the folds of `UnitScorer.lazy_fold_errors`."""
    target = sample.target[sample.held_out]
    errors = np.vstack([np.mean([np.vstack(seed) for seed in pieces], axis=0), (target - target.mean()) ** 2])
    fold = sample.split_key[sample.held_out] % FOLDS
    return np.asarray(errors @ (fold[:, None] == np.unique(fold)))
