"""Telling prefill from decoding in an extraction, and finding how long the device works in each."""

import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from stepstore.extraction.engines.packed import PackedEngine


def now():
    """Return the time, once the device has done all that is queued."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@dataclass
class Phases:
    """The seconds of an extraction. Decoding lasts until the job's end, so it includes the wait for the disk."""

    prefill: float = 0.0
    decoding: float = 0.0
    step_starts: list[float] = field(default_factory=list)


@contextmanager
def timed_phases():
    phases, starts, admit, advance = Phases(), [], PackedEngine.admit, PackedEngine.advance

    def timed_admit(engine, generations):
        starts.append(now())
        admit(engine, generations)
        phases.prefill += now() - starts[-1]

    def timed_advance(engine, counts):
        phases.step_starts.append(time.perf_counter())
        return advance(engine, counts)

    with mock.patch.multiple(PackedEngine, admit=timed_admit, advance=timed_advance):
        yield phases
    phases.decoding = now() - starts[0] - phases.prefill


def new_profile():
    """On a GPU the host is not watched, since that would slow it down."""
    return profile(activities=[ProfilerActivity.CUDA if torch.cuda.is_available() else ProfilerActivity.CPU])


def busy_seconds(profiler):
    """Return the time in which the device ran kernels. Copies to and from the host do not count."""
    events = [event for event in profiler.profiler.kineto_results.events() if event.device_type() == DeviceType.CUDA]
    is_transfer = ("Memcpy HtoD", "Memcpy DtoH")
    return sum(event.duration_ns() for event in events if not event.name().startswith(is_transfer)) / 1e9


class _EnoughSteps(Exception):  # noqa: N818 - This is not an error.
    pass


def profile_phases(extract, steps):
    """Run an extraction as far as a range of steps. Return the profiles of its first prefill and of those steps."""
    prefill, decoding = new_profile(), new_profile()
    admit, advance, n_steps = PackedEngine.admit, PackedEngine.advance, 0

    def profiled_admit(engine, generations):
        if n_steps:
            return admit(engine, generations)
        with prefill:
            admit(engine, generations)
            now()

    def profiled_advance(engine, counts):
        nonlocal n_steps
        if n_steps == steps.start:
            now()
            decoding.start()
        if n_steps == steps.stop:
            now()
            decoding.stop()
            raise _EnoughSteps
        n_steps += 1
        return advance(engine, counts)

    try:
        with mock.patch.multiple(PackedEngine, admit=profiled_admit, advance=profiled_advance):
            extract()
    except _EnoughSteps:
        return prefill, decoding
    raise SystemExit(f"The job ended before step {steps.stop}.")
