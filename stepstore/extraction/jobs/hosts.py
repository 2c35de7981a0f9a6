"""Where the model runs: in this process, or once on each worker of a Dask cluster."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import distributed
import torch

from stepstore import machine
from stepstore.cluster import connect
from stepstore.errors import StepstoreError
from stepstore.extraction.engines.runner import Model
from stepstore.extraction.jobs.assignment import Assignment
from stepstore.extraction.jobs.worker import generate_assignment
from stepstore.extraction.options import Compute, ModelSpec
from stepstore.extraction.source import ModelSource
from stepstore.progress import Advance
from stepstore.store.format.bands import band_size

P = ParamSpec("P")
R = TypeVar("R")
_BATCHES_PER_TASK = 4
_BATCHES_PER_COMPILED_TASK = 256  # Each task compiles anew, so compiled tasks are much larger.


class Host(Protocol):
    """Has the loaded model, and runs the functions of `worker.py` with it."""

    def call(self, function: Callable[Concatenate[Model, P], R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def generate(self, assignment: Assignment, advance: Advance, check_claims: Callable[[], object]) -> None: ...


class _ThisProcess:
    """A host that runs everything in the calling process."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def call(self, function: Callable[Concatenate[Model, P], R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return function(self._model, *args, **kwargs)

    def generate(self, assignment: Assignment, advance: Advance, check_claims: Callable[[], object]) -> None:
        generate_assignment(self._model, assignment, advance, check_claims)


class _Cluster:
    """A host that runs everything as Dask tasks. Each worker loads the model once, and keeps it between tasks."""

    def __init__(self, client: Any, spec: ModelSpec, local_workers: int) -> None:
        self._client, self._spec, self._local_workers = client, spec, local_workers

    def _submit(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._client.submit(_Task(self._spec, self._local_workers, function, args, kwargs).run, pure=False)

    def call(self, function: Callable[Concatenate[Model, P], R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self._submit(function, *args, **kwargs).result()
        return result

    def generate(self, assignment: Assignment, advance: Advance, check_claims: Callable[[], object]) -> None:
        bands = deque(assignment.bands)
        n_batches = _BATCHES_PER_COMPILED_TASK if assignment.compile else _BATCHES_PER_TASK
        per_task = max(1, n_batches * assignment.batch_size // band_size(assignment.runs[0]))
        running: dict[Any, int] = {}
        while bands or running:
            # Each worker gets one task. Workers come and go, so they are counted anew. Dask reruns a lost worker's
            # task.
            n_workers = max(1, len(self._client.nthreads()))
            while bands and len(running) < n_workers:
                size = min(per_task, math.ceil(len(bands) / n_workers))
                piece = assignment.narrowed([bands.popleft() for _ in range(size)])
                future = self._submit(generate_assignment, piece, check_claims=_stop_if_abandoned)
                running[future] = len(piece.prompts) * len(piece.runs)
            with suppress(TimeoutError):
                distributed.wait(list(running), timeout=1, return_when="FIRST_COMPLETED")
            for future in [future for future in running if future.done()]:
                future.result()
                advance(running.pop(future))
            check_claims()


_resident: dict[ModelSpec, Model] = {}
_one_task_at_a_time = threading.Lock()


class _Task:
    """A call that needs the worker's model. It is one opaque object, so that Dask does not search its arguments."""

    def __init__(
        self, spec: ModelSpec, local_workers: int, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        """`local_workers` is how many workers we started on this host, or 0 on the user's own cluster."""
        self._spec, self._local_workers = spec, local_workers
        self._function, self._args, self._kwargs = function, args, kwargs

    def run(self) -> Any:
        worker, spec = distributed.get_worker(), self._spec
        torch.set_num_threads(worker.state.nthreads)
        machine.divide_among(self._local_workers or 1)
        if self._local_workers and spec.device in (None, "cuda") and torch.cuda.is_available():
            spec = replace(spec, device=f"cuda:{int(str(worker.name)) % torch.cuda.device_count()}")
        with _one_task_at_a_time:
            if self._spec not in _resident:
                _resident.clear()
                _resident[self._spec] = ModelSource(spec).model
            return self._function(_resident[self._spec], *self._args, **self._kwargs)


def _stop_if_abandoned() -> None:
    """Raise if this task's job has been stopped.

    Dask cannot stop a running task, which would otherwise go on writing after the job has given up its claim.
    """
    worker = distributed.get_worker()
    task = worker.state.tasks.get(worker.get_current_task())
    if task is None or task.state == "cancelled":
        raise StepstoreError("The job was stopped; run the same command again to resume.")


def _release_model() -> None:
    _resident.clear()


@contextmanager
def open_host(source: ModelSource, compute: Compute) -> Iterator[Host]:
    """Load the model in this process, or connect to the cluster that `compute` asks for."""
    if not compute.workers and not compute.scheduler:
        yield _ThisProcess(source.model)
        return
    if source.spec is None or not source.has_own_tokenizer:
        raise StepstoreError("Workers load the model and tokenizer themselves; give its id, folder or ModelSpec.")
    with connect(compute.workers, compute.scheduler) as client:
        try:
            yield _Cluster(client, source.spec, compute.workers or 0)
        finally:
            # Workers forget the model, since its folder may hold other weights by the next job.
            with suppress(OSError):
                client.run(_release_model, on_error="ignore")
