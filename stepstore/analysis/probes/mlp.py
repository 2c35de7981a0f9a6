"""Setting up the paper's MLP probes, on whole layers and on single units. Only `mlp_training` imports torch."""

from collections.abc import Sequence

import numpy as np

from stepstore.analysis.common.resources import task_resources
from stepstore.analysis.probes.samples import Features, Sample
from stepstore.errors import require_model_extra

_LAYER_SCHEDULE = {"batch_size": 32, "patience": 10}
_UNIT_SCHEDULE = {"batch_size": 64, "patience": 5}


def require_trainer(device: str) -> None:
    require_model_extra("--kind mlp")
    from stepstore.analysis.probes.mlp_training import check_device

    check_device(device)


def _standardise(inputs: np.ndarray, held_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In place, by the training rows. Returns their mean and scale."""
    is_training = ~held_out[:, None]
    mean = inputs.mean(axis=0, dtype=np.float64, where=is_training)
    inputs -= mean
    scale = np.sqrt(np.einsum("r,ru,ru->u", ~held_out, inputs, inputs, dtype=np.float64) / is_training.sum())
    scale[scale <= 1e-7 * np.abs(mean)] = np.inf  # a constant unit tells nothing
    inputs /= scale
    return mean, scale


def fit_layers(
    sources: Sequence[Features], sample: Sample, seeds: int, device: str, n_tasks: int
) -> tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
    """R² as (source, seed), with the shuffled control as one more seed; and the first probe's layers for raw inputs."""
    from stepstore.analysis.probes.mlp_training import Member, cpu_threads, train

    width, held_out = sources[0].width, sample.held_out
    with task_resources(n_tasks, 6 * len(sources) * len(sample.rows) * width) as threads, cpu_threads(threads):
        inputs = np.ones((len(sources), len(sample.rows), width + 1), np.float32)
        for source, values in zip(sources, inputs, strict=True):
            for batch, rows in source.batches(sample):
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


def fit_units(inputs: np.ndarray, sample: Sample, seed: int, device: str, n_tasks: int) -> np.ndarray:
    """(row, unit) -> (unit, held-out row) squared errors of one probe for each unit."""
    from stepstore.analysis.probes.mlp_training import Member, cpu_threads, train

    with task_resources(n_tasks, 8 * inputs.nbytes) as threads, cpu_threads(threads):
        inputs = inputs.copy()
        _standardise(inputs, sample.held_out)
        with_ones = np.ascontiguousarray(np.stack([inputs.T, np.ones_like(inputs.T)], axis=2))
        members = [Member(unit, 0, seed) for unit in range(inputs.shape[1])]
        trained = train(with_ones, sample.target[None], sample.held_out, members, device=device, **_UNIT_SCHEDULE)
    return trained.squared_errors
