"""Giving up torch's threads while other programs use their cores.

torch divides each operation evenly among its threads, and those that finish first spin. So one thread that has to share
its core stalls all the others, thousands of times in each forward pass.
"""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from stepstore.machine.capacity import CoreUsage

_SECONDS_BETWEEN_LOOKS = 0.25  # The system counts busy time in hundredths of a second.
_TOLERATED_LOAD = 0.35  # A busy program that competes with one of our threads still gets half a core.


@contextmanager
def on_free_cores(module: nn.Module) -> Iterator[None]:
    """Run each forward pass on as many of torch's threads as there are free cores, for the length of a `with`."""
    most = torch.get_num_threads()
    if most == 1 or os.environ.get("OMP_DYNAMIC", "").lower() == "false":
        yield
        return
    last = CoreUsage.now()

    def adjust(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last.time >= _SECONDS_BETWEEN_LOOKS:
            earlier, last = last, CoreUsage.now()
            taken = math.ceil(last.load_of_others_since(earlier) - _TOLERATED_LOAD)
            _use_threads(max(1, min(most, last.n_cores - taken)))

    try:
        with module.register_forward_pre_hook(adjust):
            yield
    finally:
        _use_threads(most)


def _use_threads(count: int) -> None:
    if count != torch.get_num_threads():  # Setting the number also empties oneDNN's cache of kernels.
        torch.set_num_threads(count)
