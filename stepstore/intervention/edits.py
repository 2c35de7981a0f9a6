"""The edits that users write, checked against a model and turned into operations of the decode loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import dask
import numpy as np

from stepstore.analysis.probes.directions import Direction, lazy_mean
from stepstore.analysis.targets import Target
from stepstore.errors import StepstoreError
from stepstore.extraction.jobs.plan import Condition
from stepstore.extraction.operations import NEVER, PROMPT_START, Operation, Positions
from stepstore.sites import ModelSizes, Site, resolve_layers, site_named
from stepstore.store.format.attributes import Json, ModelIdentity
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.rows import Rows, parse_steps
from stepstore.store.reading.run import RunLike, reader_of
from stepstore.store.reading.sources import RowSource

_NAMED_STEPS = {"generated": (1, NEVER), "prompt": (PROMPT_START, 1), "all": (PROMPT_START, NEVER)}


@dataclass(frozen=True)
class Scope:
    """What edits are about to be applied to."""

    model: ModelSizes
    fingerprint: Callable[[], str]
    """Returns the model's fingerprint. That can be slow, so it is called only for an edit that has one too."""
    run: RunReader | None = None
    n_prompts: int | None = None

    @classmethod
    def of(cls, model: ModelIdentity, run: RunReader | None = None, n_prompts: int | None = None) -> "Scope":
        return cls(model, lambda: model.fingerprint, run, n_prompts)

    def check_fingerprint(self, fingerprint: str | None, what: str) -> None:
        if fingerprint is not None and fingerprint != self.fingerprint():
            raise StepstoreError(f"The {what} comes from another model's weights; compute it from a run of this model.")

    def locate(self, site_name: str, layer: int) -> tuple[Site, int, int]:
        """Return the site, the layer's number counted from 0, and the site's width in that layer."""
        site = site_named(site_name)
        layer = resolve_layers(layer, self.model.n_layers)[0] if site.has_layers else 0
        if not (width := site.width(self.model, layer)):
            raise StepstoreError(f"Layer {layer} has no {site.name}, being a mixture of experts; edit mlp_out.")
        return site, layer, width


@dataclass(frozen=True)
class Edit(ABC):
    """The base of `Scale`, `Zero`, `Mean`, `Patch`, `Add` and `Project`. Edits of one place apply in their order."""

    steps: str | slice = field(default="generated", kw_only=True)
    """`generated` (step 1 on), `prompt` (all its positions, so step 0 too), `all`, or a range such as `"0:"`."""

    @abstractmethod
    def _resolve(self, scope: Scope) -> Iterator[tuple[Json, Operation]]:
        """For each place that it changes: what the run records about it, and the operation."""

    def _at(self, site: Site, layer: int, kind: Any, operand: Any, **details: Any) -> tuple[Json, Operation]:
        named = _NAMED_STEPS.get(self.steps) if isinstance(self.steps, str) else None
        start, stop = named or parse_steps(self.steps)
        steps = {"start": None if start == PROMPT_START else start, "stop": None if stop == NEVER else stop}
        record = {"kind": type(self).__name__.lower(), "site": site.name, "layer": layer, **steps, **details}
        return record, Operation(site, layer, kind, operand, start, stop or NEVER)


def _check_finite(what: str, value: float) -> float:
    if not math.isfinite(value) or abs(value) > float(np.finfo(np.float32).max):
        raise StepstoreError(f"The {what} is {value}; give a finite number that float32 can hold.")
    return float(value)


@dataclass(frozen=True)
class _OnTargets(Edit):
    target: Target | Sequence[Target]

    def _places(self, scope: Scope) -> Iterator[tuple[Site, int, np.ndarray, Json]]:
        """Each target's site, layer, mask of units, and the units or heads as they were given."""
        targets = [self.target] if isinstance(self.target, Target) else self.target
        if not targets:
            raise StepstoreError("The edit has no target; give at least one.")
        for target in targets:
            scope.check_fingerprint(target.fingerprint, "ranking")
            site, layer, width = scope.locate(target.site, target.layer)
            what, chosen = ("unit", target.units) if target.heads is None else ("head", target.heads)
            count = width if target.heads is None else scope.model.n_heads[layer]
            indices = list(range(count)) if chosen is None else sorted({int(index) for index in chosen})
            if not indices or indices[0] < 0 or indices[-1] >= count:
                wrong = next((f"{what} {i}" for i in indices if not 0 <= i < count), f"{what} selected")
                raise StepstoreError(f"{target.site} of layer {layer} has no {wrong}; use 0 to {count - 1}.")
            mask = np.isin(np.arange(count), indices).repeat(width // count)
            yield site, layer, mask, {} if chosen is None else {f"{what}s": indices}


@dataclass(frozen=True)
class Scale(_OnTargets):
    """Multiply a target by a factor."""

    factor: float

    def _resolve(self, scope: Scope) -> Iterator[tuple[Json, Operation]]:
        factor = _check_finite("factor", self.factor)
        for site, layer, mask, chosen in self._places(scope):
            yield self._at(site, layer, "multiply", np.where(mask, factor, 1), **chosen, factor=factor)


@dataclass(frozen=True)
class Zero(_OnTargets):
    """Set a target to 0."""

    def _resolve(self, scope: Scope) -> Iterator[tuple[Json, Operation]]:
        for site, layer, mask, chosen in self._places(scope):
            yield self._at(site, layer, "replace", np.where(mask, 0, np.nan), **chosen)


@dataclass(frozen=True)
class Mean(_OnTargets):
    """Replace a target by its mean over all steps of a stored run: by default the run that is intervened on."""

    run: RunLike | None = None

    def _resolve(self, scope: Scope) -> Iterator[tuple[Json, Operation]]:
        run = scope.run if self.run is None else reader_of(self.run)
        if run is None:
            raise StepstoreError("Mean needs the run to average over; pass it as run=.")
        scope.check_fingerprint(run.model.fingerprint, "mean")
        for site, layer, mask, chosen in self._places(scope):
            (mean,) = dask.compute(lazy_mean(run.source(*run.pick_place(site.name, layer)), run.rows()))
            vector = mean[mask].astype(np.float32).tolist()
            yield self._at(site, layer, "replace", np.where(mask, mean, np.nan), **chosen, vector=vector)


@dataclass(frozen=True)
class Patch(_OnTargets):
    """Put in what another stored run had at the same prompt and step. Past that generation's end, change nothing.

    The other run may be of another model with the same shape, such as a fine-tuned one.
    """

    run: RunLike

    def _resolve(self, scope: Scope) -> Iterator[tuple[Json, Operation]]:
        run = reader_of(self.run)
        if scope.n_prompts not in (None, len(run.prompts)):
            raise StepstoreError(f"{run} has {len(run.prompts)} prompts, not {scope.n_prompts}; patch one for one.")
        if self.steps in ("prompt", "all"):
            raise StepstoreError("A run stores no prompt position but step 0; patch with --steps 0: or a later range.")
        for site, layer, mask, chosen in self._places(scope):
            source = run.source(*run.pick_place(site.name, layer))
            if source.width != len(mask):
                raise StepstoreError(
                    f"{site.name} of {run} has another width than this model's; patch from a like model."
                )
            origin = {"run": run.full_name, "prompts": run.settings.prompts}
            yield self._at(site, layer, "replace", partial(_stored_values, run, source, mask), **chosen, source=origin)


def _stored_values(run: RunReader, source: RowSource, mask: np.ndarray, at: Positions) -> np.ndarray:
    values = np.full((len(at.step), len(mask)), np.nan, np.float32)
    stored = at.step < run.n_steps[at.prompt]
    rows = Rows.at(run.group, run.prompts[at.prompt[stored]], at.step[stored])
    values[np.ix_(stored, mask)] = source.read(rows, np.flatnonzero(mask))
    return values


@dataclass(frozen=True)
class AlongDirection(Edit):
    direction: Direction

    def _place(self, scope: Scope) -> tuple[Site, int, np.ndarray]:
        vector = self.direction.vector
        scope.check_fingerprint(self.direction.fingerprint, "direction")
        site, layer, width = scope.locate(self.direction.site, self.direction.layer)
        if len(vector) != width:
            raise StepstoreError(
                f"The direction has {len(vector)} units and {site.name} has {width}; use this model's."
            )
        return site, layer, vector


@dataclass(frozen=True)
class Add(AlongDirection):
    """Add a multiple of a direction."""

    factor: float = 1.0

    def _resolve(self, scope: Scope) -> Iterator[tuple[Json, Operation]]:
        (site, layer, vector), factor = self._place(scope), _check_finite("factor", self.factor)
        yield self._at(site, layer, "add", factor * vector.astype(float), factor=factor, vector=vector.tolist())


@dataclass(frozen=True)
class Project(AlongDirection):
    """Remove the part that lies along a direction."""

    def _resolve(self, scope: Scope) -> Iterator[tuple[Json, Operation]]:
        site, layer, vector = self._place(scope)
        if not vector.any():
            raise StepstoreError("The direction is all zeros, so nothing lies along it; give another.")
        yield self._at(site, layer, "project", vector / np.linalg.norm(vector.astype(float)), vector=vector.tolist())


Edits = Edit | Sequence[Edit]


def resolve(name: str, edits: Edits, scope: Scope) -> Condition:
    resolved = [pair for edit in ([edits] if isinstance(edits, Edit) else edits) for pair in edit._resolve(scope)]
    return Condition(name, [record for record, _ in resolved], [operation for _, operation in resolved])
