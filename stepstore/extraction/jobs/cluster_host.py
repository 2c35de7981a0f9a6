"""Running a job's functions on the workers of a Dask cluster, each of which loads the model once."""

import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

import distributed
import torch

from stepstore.errors import StepstoreError
from stepstore.extraction.engines.runner import Model
from stepstore.extraction.jobs.assignment import Assignment
from stepstore.extraction.jobs.worker import generate_assignment
from stepstore.extraction.options import Compute, ModelSpec
from stepstore.extraction.source import ModelSource
from stepstore.machine.cluster import connect, submit_opaque
from stepstore.messages.progress import Advance
from stepstore.store.format.bands import band_size

P = ParamSpec("P")
R = TypeVar("R")
# A batch runs empty at the end of each task, so tasks should be long. A worker that joins late should still find work.
_MOST_BATCHES_IN_TASK = 8
_SECONDS_BETWEEN_REPORTS = 0.5
_PATIENCE_WITH_LOADING = 10  # The job waits this many seconds for workers that load slowly.


@contextmanager
def open_cluster(spec: ModelSpec, compute: Compute) -> Iterator["ClusterHost"]:
    with connect(compute.workers, compute.scheduler) as client:
        job = _Job(uuid.uuid4().hex, spec, has_local_workers=bool(compute.workers))
        try:
            yield ClusterHost(client, job)
        finally:
            with suppress(OSError):
                client.run(_end_job, job.id, on_error="ignore")


class ClusterHost:
    """A host that runs everything as Dask tasks."""

    def __init__(self, client: Any, job: "_Job") -> None:
        self._client, self._job = client, job
        # All workers load the model at once. Each would otherwise begin only when a call reached it.
        self._loading = [
            submit_opaque(client, partial(job.call, _do_nothing), workers=[worker], allow_other_workers=True)
            for worker in client.nthreads()
        ]

    def call(self, function: Callable[Concatenate[Model, P], R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = submit_opaque(self._client, partial(self._job.call, function, *args, **kwargs)).result()
        return result

    def generate(self, assignment: Assignment, advance: Advance, check_claims: Callable[[], object]) -> None:
        # Dask takes a worker that is still loading for busy, and would queue two tasks on another one.
        with suppress(TimeoutError):
            distributed.wait(self._loading, timeout=_PATIENCE_WITH_LOADING)
        bands, topic = deque(assignment.bands), f"stepstore-{uuid.uuid4().hex}"
        running: dict[Any, int] = {}
        reported: dict[str, int] = {}  # For each task's key, this has how many of its generations have ended.
        n_done = n_shown = 0
        self._client.subscribe_topic(topic, lambda event: reported.update(event[1]["ended"]))
        while bands or running:
            # Workers come and go, so they are counted anew. Dask reruns a lost worker's task.
            n_workers = max(1, len(self._client.nthreads()))
            while bands and len(running) < n_workers:
                size = _bands_in_task(assignment, len(bands), n_workers)
                piece = assignment.narrowed([bands.popleft() for _ in range(size)])
                future = submit_opaque(self._client, partial(self._job.generate, piece, topic))
                running[future] = len(piece.prompts) * len(piece.runs)
            with suppress(TimeoutError):
                distributed.wait(list(running), timeout=1, return_when="FIRST_COMPLETED")
            for future in [future for future in running if future.done()]:
                future.result()
                n_done += running.pop(future)
            # A task that is run again counts from zero, and the bar then waits for it.
            n_ended = max(n_shown, n_done + sum(reported.get(future.key, 0) for future in running))
            advance(n_ended - n_shown)
            n_shown = n_ended
            check_claims()
        self._client.unsubscribe_topic(topic)


def _do_nothing(_: Model) -> None:
    """Calling this makes a worker load the model."""


def _bands_in_task(assignment: Assignment, n_left: int, n_workers: int) -> int:
    """Tasks shrink towards the end of a job, so that all workers finish together, but not below one batch."""
    fair_share = math.ceil(len(assignment.bands) / n_workers)
    if assignment.compile:  # A graph serves one decode loop, so each worker gets all its share in one task.
        return min(fair_share, n_left)
    in_batch = max(1, assignment.batch_size // band_size(assignment.runs[0]))
    size = min(max(in_batch, math.ceil(n_left / n_workers)), _MOST_BATCHES_IN_TASK * in_batch)
    return min(size, fair_share, n_left)


_resident: dict[str, Model] = {}
_ended_jobs: set[str] = set()
# Dask runs a task on any of its threads. But torch's CUDA graphs work only on the thread that first compiled one, and
# each further thread would start its own team of OpenMP threads. With one thread, tasks also take turns.
_model_thread = ThreadPoolExecutor(1, thread_name_prefix="stepstore-model")


@dataclass(frozen=True)
class _Job:
    """What a worker needs to know of a job, and the calls that run there."""

    id: str
    """A worker keeps its model for one job only, since the model's folder may hold other weights by the next."""
    spec: ModelSpec
    has_local_workers: bool

    def call(self, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
        worker = distributed.get_worker()
        return _model_thread.submit(lambda: function(self._model(worker), *args, **kwargs)).result()

    def generate(self, assignment: Assignment, topic: str) -> None:
        link = _LinkToJob(distributed.get_worker(), topic)
        self.call(generate_assignment, assignment, link.advance, link.stop_if_abandoned)

    def _model(self, worker: Any) -> Model:
        if self.id in _ended_jobs:  # A call that was still queued must not leave a model behind.
            raise StepstoreError("The job has ended.")
        if self.id not in _resident:
            _resident.clear()
            torch.set_num_threads(worker.state.nthreads)
            spec = self.spec
            if self.has_local_workers and spec.device in (None, "cuda") and torch.cuda.is_available():
                spec = replace(spec, device=f"cuda:{int(str(worker.name)) % torch.cuda.device_count()}")
            _resident[self.id] = ModelSource(spec).model
        return _resident[self.id]


class _LinkToJob:
    """Connects a running task with the job that submitted it. It must be created on the task's own thread."""

    def __init__(self, worker: Any, topic: str) -> None:
        self._worker, self._topic, self._key = worker, topic, worker.get_current_task()
        self._n_ended, self._reported_at = 0, 0.0

    def advance(self, n_ended: int) -> None:
        self._n_ended += n_ended
        if n_ended and time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS:
            self._worker.log_event(self._topic, {"ended": {self._key: self._n_ended}})
            self._reported_at = time.monotonic()

    def stop_if_abandoned(self) -> None:
        """Dask cannot stop a running task, which would go on writing after the job has given up its claim."""
        task = self._worker.state.tasks.get(self._key)
        if task is None or task.state == "cancelled":
            raise StepstoreError("The job was stopped; run the same command again to resume.")


def _end_job(job_id: str) -> None:
    _ended_jobs.add(job_id)
    _model_thread.submit(_resident.pop, job_id, None)
