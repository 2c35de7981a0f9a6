"""Where the model runs: in this process, or once on each worker of a Dask cluster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from stepstore.errors import StepstoreError
from stepstore.extraction.engines.runner import Model
from stepstore.extraction.jobs.assignment import Assignment
from stepstore.extraction.jobs.worker import generate_assignment
from stepstore.extraction.options import Compute
from stepstore.extraction.source import ModelSource
from stepstore.messages.progress import Advance

P = ParamSpec("P")
R = TypeVar("R")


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


@contextmanager
def open_host(source: ModelSource, compute: Compute) -> Iterator[Host]:
    """Load the model in this process, or connect to the cluster that `compute` asks for."""
    if not compute.workers and not compute.scheduler:
        yield _ThisProcess(source.model)
        return
    if source.spec is None or not source.has_own_tokenizer:
        raise StepstoreError("Workers load the model and tokenizer themselves; give its id, folder or ModelSpec.")
    # Importing dask.distributed takes a second, which a job without workers need not pay.
    from stepstore.extraction.jobs.cluster_host import open_cluster

    with open_cluster(source.spec, compute) as host:
        yield host
