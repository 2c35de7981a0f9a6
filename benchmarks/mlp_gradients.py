"""The MLP trainer's written-out gradients against autograd. See docs/benchmarks.md."""

import numpy as np
import torch
from common import row, timed

from stepstore.analysis.probes.mlp_training import DROPOUT, Ensemble, Member, cpu_threads

ROWS, ROUNDS = 8000, 7
# For each job: the number of input sets, their width, the probes, and the batch size.
JOBS = {
    "6 probes of a layer of 576 units": (1, 576, [Member(0, 0, seed) for seed in range(6)], 32),
    "64 probes of one unit each": (64, 1, [Member(unit, 0, 0) for unit in range(64)], 64),
}


def autograd_epoch(ensemble, batch_size):
    hidden, output, bias = weights = [weight.requires_grad_() for weight in ensemble.weights]
    for inputs, target, mask in ensemble.minibatches(batch_size):
        active = torch.bmm(inputs, hidden).relu_() * mask
        predicted = torch.baddbmm(bias, output, active.mT, alpha=1 / (1 - DROPOUT))
        loss = torch.nn.functional.mse_loss(predicted, target, reduction="sum") / target.shape[2]
        gradients = torch.autograd.grad(loss, weights)
        with torch.no_grad():
            ensemble.take_step(gradients)


def random_ensemble(n_sets, width, members, n_rows=ROWS):
    random = torch.Generator().manual_seed(0)
    inputs, targets = torch.randn(n_sets, n_rows, width + 1, generator=random), torch.randn(1, n_rows, generator=random)
    return Ensemble(inputs, targets, members, np.arange(n_rows))


if __name__ == "__main__":
    row("Job", "Written out (s an epoch)", "Autograd", "Autograd's speed")
    for name, (*shape, batch_size) in JOBS.items():
        ours, theirs = [], []
        with cpu_threads(1):
            for _ in range(ROUNDS):
                with torch.inference_mode():
                    ours.append(timed(random_ensemble(*shape).run_epoch, batch_size)[1])
                theirs.append(timed(autograd_epoch, random_ensemble(*shape), batch_size)[1])
        row(name, np.median(ours), np.median(theirs), np.median(ours) / np.median(theirs))
