"""Starting or joining a dask.distributed cluster."""

import importlib
import logging
import os
import pickle
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

import cloudpickle
import dask
import distributed

from stepstore.arguments.checks import require_one_cluster
from stepstore.errors import StepstoreError, first_line
from stepstore.machine import capacity

_started: dict[int, str] = {}
"""The addresses of the local clusters that `preparing` has started, by their number of workers."""


class _ShareOfHost(distributed.WorkerPlugin):
    """Tells each local worker, a restarted one too, among how many the host's cores and memory are divided."""

    def __init__(self, n_workers: int) -> None:
        self._n_workers = n_workers

    def setup(self, worker: Any) -> None:
        capacity.divide_among(self._n_workers)


@contextmanager
def _address(workers: int | None, scheduler: str | None) -> Iterator[str | None]:
    """Yield the scheduler's address. For `workers`, start local processes that listen on the loopback address only."""
    require_one_cluster(workers, scheduler)
    if not workers or workers in _started:
        yield _started[workers] if workers else scheduler
        return
    # Dask sets its workers' variables, such as OMP_NUM_THREADS=1, in this process too.
    variables = {name: os.environ.get(name) for name in dask.config.get("distributed.nanny.pre-spawn-environ")}
    with distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=max(1, capacity.usable_cores() // workers),
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        memory_limit=0,  # Dask would mistake a loaded model for a memory leak, and kill its worker.
        silence_logs=logging.CRITICAL,
        plugins=[_ShareOfHost(workers)],
    ) as cluster:
        for name, value in variables.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        yield cluster.scheduler_address


def _client(address: str | None, *, set_as_default: bool) -> Any:
    try:
        return distributed.Client(address, timeout="10s", set_as_default=set_as_default)
    except (OSError, ValueError) as error:
        raise StepstoreError(f"No scheduler at {address} ({first_line(error)}); check the address.") from error


@contextmanager
def connect(workers: int | None, scheduler: str | None) -> Iterator[Any]:
    """Yield a client of `scheduler`, or of `workers` local processes."""
    with _address(workers, scheduler) as address, _client(address, set_as_default=True) as client:
        if not client.nthreads():
            warnings.warn(f"{scheduler} has no workers yet; waiting for one.", stacklevel=2)
        try:
            yield client
        except (CancelledError, distributed.comm.CommClosedError) as error:
            raise StepstoreError("The connection to the scheduler was lost; run the same command again.") from error
        except distributed.KilledWorker as error:
            raise StepstoreError(
                "Several workers died on the same task; give them more memory, then run the same command again."
            ) from error


@contextmanager
def preparing(workers: int | None, scheduler: str | None, module: str) -> Iterator[None]:
    """Let the workers import a module while this process does its own imports. `connect` then finds them ready."""

    def import_on_workers(client: Any) -> None:
        with suppress(Exception):  # The first task meets the same error, and reports it.
            client.run(_import, module)

    with _address(workers, scheduler) as address, _client(address, set_as_default=False) as client:
        threading.Thread(target=import_on_workers, args=(client,), daemon=True).start()
        if workers and address:
            _started[workers] = address
        try:
            yield
        finally:
            _started.clear()


def _import(module: str) -> None:
    importlib.import_module(module)


def submit_opaque(client: Any, call: Callable[[], object], **options: Any) -> Any:
    """Submit a call as bytes. The scheduler would otherwise unpickle it, and so have to import torch."""
    return client.submit(_run_opaque, cloudpickle.dumps(call), key=f"stepstore-{uuid.uuid4().hex}", **options)


_unpickling = threading.Lock()  # Unpickling imports libraries, which can fail if two threads do it at once.


def _run_opaque(pickled: bytes) -> object:
    with _unpickling:
        call = pickle.loads(pickled)
    return call()
