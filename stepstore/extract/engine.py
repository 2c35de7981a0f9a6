"""What the decode loop asks of the code that runs the model and owns its key-value cache."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from stepstore.extract.generation import Generation
from stepstore.extract.tap import Captured, Tap


class Engine(ABC):
    """Holds a batch of generations, each cached up to the position that chooses its next token.

    Step 0 is therefore a decode step like any other, and reading a prompt records nothing.
    """

    can_refill: bool
    """Whether generations can join a batch that is under way."""

    def __init__(self, module: Any, tap: Tap) -> None:
        self._module, self._tap = module, tap
        self.active: list[Generation] = []
        """In the engine's own order, which `admit` and `drop_finished` may change."""

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._tap.attached():
            yield

    @abstractmethod
    def admit(self, generations: Sequence[Generation]) -> None:
        """Read these generations' prompts, and any tokens that they have already."""

    @abstractmethod
    def advance(self, counts: Sequence[int]) -> Captured:
        """Run the next positions of each active generation. Rows of the result follow `active`, then the step."""

    @abstractmethod
    def drop_finished(self) -> None: ...

    @abstractmethod
    def branch(self, parents: Sequence[int], children: Sequence[Generation]) -> None:
        """Replace the batch by continuations of some of its members."""
