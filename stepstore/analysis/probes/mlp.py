"""The MLP probes of Moon et al., on whole layers and on single units.

This file prepares the data. It imports `mlp_training` only on use, since that needs torch.
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask
import numpy as np

from stepstore.analysis.probes.base import FOLDS, Outcome, ProbeKind, ProbeOptions, Task, UnitScorer, by_fold
from stepstore.analysis.probes.estimators import standardise
from stepstore.analysis.probes.predictors import Network
from stepstore.analysis.probes.samples import Sample
from stepstore.arguments.checks import require_model_extra
from stepstore.reducing.loop import Copy, feed
from stepstore.reducing.resources import task_resources
from stepstore.reducing.tasks import once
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

    def divide_into_tasks(self, sources: Sequence[RowSource], sample: Sample) -> list[list[RowSource]]:
        """Give a CPU task one layer, whose probes then fit the processor's cache. Give a GPU task many layers."""
        if self.options.device == "cpu":
            return super().divide_into_tasks(sources, sample)
        tasks = []
        for width, alike in itertools.groupby(sources, lambda source: source.width):
            listed, size = list(alike), max(1, _GPU_BYTES // (4 * len(sample.rows) * width))
            tasks += [listed[start : start + size] for start in range(0, len(listed), size)]
        return tasks

    def cross_validate(self, sources: Sequence[RowSource], sample: Sample, task: Task) -> list[Outcome]:
        """Training needs held-out rows to know when to stop, so the probe that is kept is always the first fold's."""
        folds = [
            _fit_layers(sources, sample, sample.fold == each, self.options, task) for each in range(sample.n_folds)
        ]
        outcomes, truth = [], sample.target[sample.held_out, None]
        for index, (_, probe) in enumerate(folds[0]):
            by_seed, shuffled = np.split(by_fold(sample, [fold[index][0] for fold in folds]), [-1], axis=1)
            r2 = 1 - np.square(by_seed - truth).mean(axis=0) / truth.var()
            outcomes.append(
                Outcome(by_seed, shuffled, probe, r2.std(ddof=1) / len(r2) ** 0.5 if len(r2) > 1 else np.nan)
            )
        return outcomes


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
    require_model_extra("`kind='mlp'`")
    from stepstore.analysis.probes.mlp_training import check_device

    check_device(device)


def _read_all(source: RowSource, sample: Sample) -> np.ndarray:
    return source.read(sample.rows)


def _fit_layers(
    sources: Sequence[RowSource], sample: Sample, held_out: np.ndarray, options: ProbeOptions, task: Task
) -> list[tuple[np.ndarray, Network]]:
    """Train probes on whole layers.

    Return for each source its (held-out row, seed) predictions, with the shuffled control as if it were one more seed,
    and its first seed's probe.
    """
    from stepstore.analysis.probes.mlp_training import Member, cpu_threads, train

    width, results = sources[0].width, []
    with task_resources(task.n_tasks, 6 * len(sources) * len(sample.rows) * width) as threads, cpu_threads(threads):
        inputs = np.ones((len(sources), len(sample.rows), width + 1), np.float32)
        feed([Copy(values[:, :-1]) for values in inputs], sources, sample.rows)
        scalings = [standardise(values[:, :-1], ~held_out) for values in inputs]
        targets = np.stack([sample.target, sample.shuffled_target])
        kinds = [*((0, sample.seed + i) for i in range(options.seeds)), (1, sample.seed)]
        members = [Member(index, target, seed) for index in range(len(sources)) for target, seed in kinds]
        trained = train(inputs, targets, held_out, members, device=options.device, **_LAYER_SCHEDULE)
        for index, (mean, scale) in enumerate(scalings):
            own, tested = slice(index * len(kinds), (index + 1) * len(kinds)), inputs[index, held_out]
            layers = [
                ((hidden[:-1], hidden[-1]), (output[:-1, None], output[-1:]))
                for hidden, output in zip(trained.hidden[own], trained.output[own], strict=True)
            ]
            (matrix, bias), last = layers[0]
            raw = Network([(matrix / scale[:, None], bias - mean / scale @ matrix), last])
            results.append((np.hstack([Network(each)(tested[:, :-1]) for each in layers]), raw))
    return results


def _fit_units(inputs: np.ndarray, sample: Sample, seed: int, device: str, n_tasks: int) -> np.ndarray:
    """Train one probe for each column of (row, unit) inputs. Return their (unit, held-out row) squared errors."""
    from stepstore.analysis.probes.mlp_training import Member, cpu_threads, train

    with task_resources(n_tasks, 8 * inputs.nbytes) as threads, cpu_threads(threads):
        inputs = inputs.copy()
        standardise(inputs, ~sample.held_out)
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
