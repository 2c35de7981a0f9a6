"""Training many small MLP probes at once, as batched matrix products."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from stepstore.arguments.checks import require_device
from stepstore.reducing.resources import WhileAnyTaskRuns

HIDDEN, DROPOUT, LEARNING_RATE, MAX_EPOCHS = 100, 0.1, 1e-3, 1000


@dataclass(frozen=True)
class Member:
    """One probe of an ensemble: the indices of its inputs and its target, and the seed of all its randomness."""

    inputs: int
    target: int
    seed: int


@dataclass
class Trained:
    """Each member as it was after its best epoch. The weights are for standardised inputs."""

    squared_errors: np.ndarray
    """A (member, held-out row) array."""
    hidden: np.ndarray
    """The first layer's (member, unit + 1, hidden) weights, with the bias last."""
    output: np.ndarray
    """The second layer's (member, hidden + 1) weights, with the bias last."""


def check_device(device: str) -> None:
    require_device(device, torch.cuda.device_count())


@contextmanager
def _restoring_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(before)


_restore_threads_afterwards = WhileAnyTaskRuns(_restoring_threads)


@contextmanager
def cpu_threads(threads: int) -> Iterator[None]:
    """Set torch's number of threads for the length of a `with` statement."""
    with _restore_threads_afterwards(threads):
        torch.set_num_threads(threads)
        # Adam's averages for a dead unit decay into denormal numbers, on which arithmetic is a hundred times slower.
        torch.set_flush_denormal(True)
        try:
            yield
        finally:
            torch.set_flush_denormal(False)


def _initial(members: Sequence[Member], width: int) -> list[Tensor]:
    """Draw each member's initial weights from the distribution that torch.nn.Linear uses."""
    layers: list[Tensor] = []
    for shape, fan_in in (((width + 1, HIDDEN), width), ((1, HIDDEN), HIDDEN), ((1, 1), HIDDEN)):
        drawn = [np.random.default_rng([m.seed, len(layers)]).uniform(-1, 1, shape) / fan_in**0.5 for m in members]
        layers.append(torch.tensor(np.stack(drawn), dtype=torch.float32))
    return layers


def train(
    inputs: np.ndarray,
    targets: np.ndarray,
    held_out: np.ndarray,
    members: Sequence[Member],
    *,
    batch_size: int,
    patience: int,
    device: str,
) -> Trained:
    """Train every member until its held-out error has not improved for `patience` epochs.

    `inputs` is (set, row, unit + 1), standardised and with a last column of ones. `targets` is (target, row).
    """
    with torch.inference_mode():
        x, y = torch.from_numpy(inputs).to(device), torch.tensor(targets, dtype=torch.float32, device=device)
        ensemble = Ensemble(x, y, members, np.flatnonzero(~held_out))
        x_held, y_held = x[:, held_out], y[:, held_out]
        best = Trained(
            np.full((len(members), held_out.sum()), np.inf, np.float32),
            np.zeros(ensemble.weights[0].shape, np.float32),
            np.zeros((len(members), HIDDEN + 1), np.float32),
        )
        waited = np.zeros(len(members), int)
        for _ in range(MAX_EPOCHS):
            ensemble.run_epoch(batch_size)
            errors, running = ensemble.squared_errors(x_held, y_held), ensemble.running
            is_better = errors.mean(axis=1) < best.squared_errors[running].mean(axis=1)
            hidden, output, bias = (weight.cpu().numpy()[is_better] for weight in ensemble.weights)
            better = running[is_better]
            best.squared_errors[better], best.hidden[better] = errors[is_better], hidden
            best.output[better] = np.concatenate([output, bias], axis=2)[:, 0]
            waited[running] = np.where(is_better, 0, waited[running] + 1)
            if not ensemble.keep(waited[running] < patience):
                break
    return best


class Ensemble:
    """The members that are still training, with their weights and Adam's state stacked into tensors."""

    def __init__(self, x: Tensor, y: Tensor, members: Sequence[Member], training_rows: np.ndarray) -> None:
        self._x, self._y, self._members, self._rows = x, y, members, training_rows
        self._randoms = {member.seed: np.random.default_rng([member.seed, 3]) for member in members}
        self.running = np.arange(len(members))
        self.weights = [weight.to(x.device) for weight in _initial(members, x.shape[2] - 1)]
        self._means, self._squares = ([torch.zeros_like(weight) for weight in self.weights] for _ in range(2))
        self._steps = [torch.zeros((), device=x.device) for _ in self.weights]

    def _indices(self, field: str) -> Tensor:
        return torch.tensor([getattr(self._members[i], field) for i in self.running.tolist()], device=self._x.device)

    def keep(self, kept: np.ndarray) -> bool:
        """Drop the members that have stopped, and tell whether any are left."""
        if not kept.all():
            self.running = self.running[kept]
            for tensors in (self.weights, self._means, self._squares):
                tensors[:] = [tensor[kept] for tensor in tensors]
        return bool(kept.any())

    def _shuffle(self) -> tuple[Tensor, Tensor]:
        """Draw this epoch's (member, row) order and (member, row, hidden) dropout mask.

        If all members have the same seed, the member dimension has length 1 and is broadcast.
        """
        seeds = [self._members[i].seed for i in self.running.tolist()]
        drawn = {}
        for seed in dict.fromkeys(seeds):
            random = self._randoms[seed]
            # Each raw draw has 64 bits, which give the 16-bit random numbers of four hidden units.
            noise = random.bit_generator.random_raw(len(self._rows) * HIDDEN // 4).view(np.uint16)
            drawn[seed] = random.permutation(self._rows), noise.reshape(-1, HIDDEN) >= round(DROPOUT * 2**16)
        order, kept = zip(*(drawn[seed] for seed in (seeds if len(drawn) > 1 else drawn)), strict=True)
        return torch.from_numpy(np.stack(order)).to(self._x.device), torch.from_numpy(np.stack(kept)).to(self._x.device)

    def minibatches(self, batch_size: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield one epoch of (member, row, unit) inputs, (member, 1, row) targets and dropout masks."""
        order, kept = self._shuffle()
        n_members, (_, n_rows, width) = len(self.running), self._x.shape
        rows, x = self._indices("inputs")[:, None] * n_rows + order, self._x.view(-1, width)
        y = self._y.view(-1)[self._indices("target")[:, None] * n_rows + order][:, None]
        for index, target, mask in zip(
            rows.split(batch_size, 1), y.split(batch_size, 2), kept.split(batch_size, 1), strict=True
        ):
            yield x.index_select(0, index.reshape(-1)).view(n_members, -1, width), target, mask.float()

    def run_epoch(self, batch_size: int) -> None:
        """Train on the mean squared error. The gradients are written out, since autograd is too slow at this size.

        benchmarks/mlp_gradients.py measures the difference, and a test checks that both give the same weights.
        """
        hidden, output, bias = self.weights
        gradients = hidden_gradient, output_gradient, bias_gradient = [torch.empty_like(each) for each in self.weights]
        dropout_gain = 1 / (1 - DROPOUT)
        for inputs, target, mask in self.minibatches(batch_size):
            active = torch.bmm(inputs, hidden).relu_().mul_(mask)
            error = torch.baddbmm(bias - target, output, active.mT, alpha=dropout_gain)
            # From here on, `error` is scaled in place into the gradient of the loss at each stage.
            torch.sum(error.mul_(2 / error.shape[2]), 2, keepdim=True, out=bias_gradient)
            torch.bmm(error.mul_(dropout_gain), active, out=output_gradient)
            # The sign of `active` is the ReLU's derivative times the dropout mask.
            torch.bmm(inputs.mul_(error.mT).mT, active.sign_().mul_(output), out=hidden_gradient)
            self.take_step(gradients)

    def take_step(self, gradients: Sequence[Tensor]) -> None:
        # This is the function behind torch.optim.Adam. That class costs more than these small updates do.
        adam(
            self.weights, list(gradients), self._means, self._squares, [], self._steps, fused=True,
            lr=LEARNING_RATE, beta1=0.9, beta2=0.999, weight_decay=0.0, eps=1e-8, amsgrad=False, maximize=False,
        )  # fmt: skip

    def squared_errors(self, x: Tensor, y: Tensor) -> np.ndarray:
        """Return each running member's squared error on each of the given rows, without dropout."""
        hidden, output, bias = self.weights
        sets = self._indices("inputs")
        predictions = [
            torch.baddbmm(bias, output, torch.bmm(rows[sets], hidden).relu_().mT)[:, 0] for rows in x.split(256, 1)
        ]
        return (torch.cat(predictions, 1) - y[self._indices("target")]).square().cpu().numpy()
