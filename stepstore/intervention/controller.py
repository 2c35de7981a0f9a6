"""A length controller: one direction, added more strongly as a text nears its target number of words."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import partial

import numpy as np

from stepstore.analysis.probes.directions import Direction
from stepstore.analysis.results.json_files import loading_json, save_json
from stepstore.errors import StepstoreError
from stepstore.extraction.operations import Operation, Positions
from stepstore.intervention.edits import Add, AlongDirection, Scope
from stepstore.store.folders.locations import Location
from stepstore.store.format.attributes import Json

_MOST_PUSHES = 2.0


@dataclass(frozen=True, eq=False)
class Controller:
    """Get one from `calibrate` or `Controller.load`."""

    direction: Direction
    """From steps far from a generation's end towards those just before it."""
    push: float
    """The multiple of the direction that is added when the text has its target length."""
    lead: float
    """How many words before the target the strength starts to rise."""
    hold: float
    """The multiple that is subtracted until then, which keeps a text going."""
    opening: Direction | None = None
    """Added at step 0 alone, towards texts that come to the point within their first words."""
    calibration: Json = field(default_factory=dict)
    """How it did on the held-out prompts."""

    def __post_init__(self) -> None:
        if not np.isfinite([self.push, self.lead, self.hold]).all() or self.lead <= 0:
            raise StepstoreError("A controller needs finite gains and a lead above 0; calibrate it again.")

    def strength(self, words_left: np.ndarray) -> np.ndarray:
        """The multiple of the direction, given the target minus the words written."""
        rising = self.push - (self.push + self.hold) * words_left / self.lead
        return np.clip(rising, -self.hold, _MOST_PUSHES * self.push)

    def save(self, path: Location) -> None:
        save_json(path, "controller", asdict(self))

    @classmethod
    def load(cls, path: Location) -> "Controller":
        with loading_json(path, "controller") as fields:
            opening = fields.pop("opening", None)
            return cls(Direction(**fields.pop("direction")), opening=opening and Direction(**opening), **fields)


@dataclass(frozen=True)
class Steer(AlongDirection):
    controller: Controller
    targets: np.ndarray
    """Words, for each prompt."""
    column: str = ""

    def _resolve(self, scope: Scope) -> Iterator[tuple[Json, Operation]]:
        site, layer, vector = self._place(scope)
        gains = {name: float(getattr(self.controller, name)) for name in ("push", "lead", "hold")}
        operand = partial(_steering, self.controller, self.targets)
        yield self._at(site, layer, "add", operand, **gains, target=self.column, vector=vector.tolist())
        if self.controller.opening is not None:
            yield from Add(self.controller.opening, steps="0")._resolve(scope)


def _steering(controller: Controller, targets: np.ndarray, at: Positions) -> np.ndarray:
    words_left = targets[at.prompt] - at.words_before()
    return np.outer(controller.strength(words_left), controller.direction.vector)
