"""Starting or joining a dask.distributed cluster."""

import logging
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from typing import Any

import distributed

from stepstore.errors import StepstoreError, first_line, require_one_cluster
from stepstore.machine import usable_cores


@contextmanager
def connect(workers: int | None, scheduler: str | None) -> Iterator[Any]:
    """Yield a client of `scheduler`, or of `workers` local processes that listen on the loopback address only."""
    require_one_cluster(workers, scheduler)
    with ExitStack() as stack:
        address: Any = scheduler
        if workers:
            address = stack.enter_context(
                distributed.LocalCluster(
                    n_workers=workers,
                    threads_per_worker=max(1, usable_cores() // workers),
                    host="127.0.0.1",
                    dashboard_address=None,
                    scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
                    memory_limit=0,  # Dask would mistake a loaded model for a memory leak, and kill its worker.
                    silence_logs=logging.CRITICAL,
                )
            )
        try:
            client = stack.enter_context(distributed.Client(address, timeout="10s"))
        except (OSError, ValueError) as error:
            raise StepstoreError(f"No scheduler at {scheduler} ({first_line(error)}); check the address.") from error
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
