"""The edits that users write. Each is checked against a model, and turned into operations of the decode loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from stepstore.indices import as_indices
from stepstore.messages import warn
from stepstore.sites import ModelSizes, Site, resolve_layer, site_named
from stepstore.steps import PARTS, Steps, parse_steps
from stepstore.store.format.attributes import Json, ModelIdentity
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.rows import Rows
from stepstore.store.reading.run import RunLike, reader_of
from stepstore.store.reading.sources import RowSource

_NAMED_STEPS = {"generated": (1, NEVER), "prompt": (PROMPT_START, 1), "all": (PROMPT_START, NEVER)}


@dataclass(frozen=True)
class Scope:
    """The model that edits are about to be applied to, and the run and prompts if there are any."""

    model: ModelSizes
    fingerprint: Callable[[], str]
    """A function that returns the model's fingerprint. It can be slow, so it is called only to check an edit's."""
    run: RunReader | None = None
    order: np.ndarray | None = None
    """For each prompt of the new run, its place in the list that the user gave."""

    @classmethod
    def of(cls, model: ModelIdentity, run: RunReader | None = None, order: np.ndarray | None = None) -> "Scope":
        return cls(model, lambda: model.fingerprint, run, order)

    def locate(self, site_name: str, layer: int) -> tuple[Site, int, int]:
        """Return the site, the layer's number counted from 0, and the site's width in that layer."""
        site = site_named(site_name)
        if layer and not site.has_layers:
            warn(f"{site.name} has no layers, so the layer {layer} has no effect.")
        layer = resolve_layer(layer, self.model.n_layers) if site.has_layers else 0
        if not (width := site.width(self.model, layer)):
            raise StepstoreError(f"{site.name} needs {site.lacked_by}; edit mlp_out in layer {layer}.")
        return site, layer, width


@dataclass(frozen=True)
class Edit(ABC):
    """A change to activations during generation. This is the base class of all edits.

    Give edits to `intervene`, `sweep` or `editing`. Those at the same site and layer apply in the order given.
    """

    steps: Steps = field(default="generated", kw_only=True)
    """When the edit applies: `generated`, `prompt`, `all`, `reasoning`, `answer`, or a range such as `"0:"`.

    `generated` means from step 1 on. `prompt` means every prompt position, which includes step 0.
    """
    any_model: bool = field(default=False, kw_only=True)
    """Whether to accept a direction, ranking or mean that was found in another model of the same shape."""

    def _check_origin(self, scope: Scope, fingerprint: str | None, what: str) -> None:
        if fingerprint is not None and not self.any_model and fingerprint != scope.fingerprint():
            raise StepstoreError(
                f"The {what} comes from another model's weights; compute it from a run of this model, or pass "
                "--any-model to the edit."
            )

    @abstractmethod
    def _resolve(self, scope: Scope) -> Iterator[tuple[Json, Operation]]:
        """Yield for each edited place what the run's attributes will record about it, and the operation to apply."""

    def _at(self, site: Site, layer: int, kind: Any, operand: Any, **details: Any) -> tuple[Json, Operation]:
        """Build one pair of a record and an operation for `_resolve`. The `details` go into the record."""
        named = _NAMED_STEPS.get(self.steps) if isinstance(self.steps, str) else None
        part = str(self.steps) if self.steps in PARTS else None
        start, stop = named or parse_steps("0:" if part else self.steps)
        steps: Json = {"start": None if start == PROMPT_START else start, "stop": None if stop == NEVER else stop}
        steps |= {"part": part} if part else {}
        record = {"kind": type(self).__name__.lower(), "site": site.name, "layer": layer, **steps, **details}
        return record, Operation(site, layer, kind, operand, start, stop or NEVER, part)


def _listed(given: Any, kind: type) -> list[Any]:
    """Accept one thing of a kind, or several."""
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if wrong := [type(each) for each in listed if not isinstance(each, kind)]:
        raise StepstoreError(f"A {wrong[0].__name__} is given in place of an ss.{kind.__name__}; give one of those.")
    return listed


def _check_finite(what: str, value: float) -> float:
    if np.ndim(value) or not math.isfinite(value) or abs(value) > float(np.finfo(np.float32).max):
        raise StepstoreError(f"The {what} is {value}; give one finite number that float32 can hold.")
    return float(value)


@dataclass(frozen=True)
class _OnTargets(Edit):
    """An edit of whole sites, units or heads."""

    target: Target | Sequence[Target]
    """What to edit: one target, or several."""

    def _places(self, scope: Scope) -> Iterator[tuple[Site, int, np.ndarray, Json]]:
        """Check each target. Yield its site, its layer, a mask of its units, and its units or heads for the record."""
        targets = _listed(self.target, Target)
        if not targets:
            raise StepstoreError("The edit has no target; give at least one.")
        for target in targets:
            self._check_origin(scope, target.fingerprint, "ranking")
            site, layer, width = scope.locate(target.site, target.layer)
            what, chosen = ("unit", target.units) if target.heads is None else ("head", target.heads)
            count = width if target.heads is None else scope.model.n_heads[layer]
            indices = (
                list(range(count))
                if chosen is None
                else sorted(set(as_indices(chosen, f"{what}s", range(count)).tolist()))
            )
            if not indices or indices[0] < 0 or indices[-1] >= count:
                wrong = next((f"{what} {i}" for i in indices if not 0 <= i < count), f"{what} selected")
                raise StepstoreError(f"{target.site} of layer {layer} has no {wrong}; use 0 to {count - 1}.")
            mask = np.isin(np.arange(count), indices).repeat(width // count)
            yield site, layer, mask, {} if chosen is None else {f"{what}s": indices}


@dataclass(frozen=True)
class Scale(_OnTargets):
    """Multiply activations by a factor.

    Examples:
        >>> halve = ss.Scale(ss.Target("mlp_out", 1), 0.5, steps="0:")
        >>> ss.intervene(run, halve, name="halved", model=model).attrs["edits"]
        [{'kind': 'scale', 'site': 'mlp_out', 'layer': 1, 'start': 0, 'stop': None, 'factor': 0.5}]
    """

    factor: float
    """The number to multiply by."""

    def _resolve(self, scope: Scope) -> Iterator[tuple[Json, Operation]]:
        factor = _check_finite("factor", self.factor)
        for site, layer, mask, chosen in self._places(scope):
            yield self._at(site, layer, "multiply", np.where(mask, factor, 1), **chosen, factor=factor)


@dataclass(frozen=True)
class Zero(_OnTargets):
    """Set activations to 0.

    Examples:
        >>> two_heads = ss.Zero(ss.Target("head_out", 1, heads=[0, 2]))
        >>> ss.intervene(run.select([0]), two_heads, name="ablated", model=model).attrs["edits"][0]["heads"]
        [0, 2]
    """

    def _resolve(self, scope: Scope) -> Iterator[tuple[Json, Operation]]:
        for site, layer, mask, chosen in self._places(scope):
            # In a replacement, NaN keeps a unit's own value.
            yield self._at(site, layer, "replace", np.where(mask, 0, np.nan), **chosen)


@dataclass(frozen=True)
class Mean(_OnTargets):
    """Replace activations by their mean over all steps of a stored run.

    Examples:
        >>> ablated = ss.intervene(run, ss.Mean(ss.Target("mlp_out", 1, units=[4, 7])), name="ablated", model=model)
        >>> len(ablated.attrs["edits"][0]["vector"])
        2
    """

    run: RunLike | None = None
    """The run to average over. The default is the run that is being intervened on."""

    def _resolve(self, scope: Scope) -> Iterator[tuple[Json, Operation]]:
        run = scope.run if self.run is None else reader_of(self.run)
        if run is None:
            raise StepstoreError("Mean needs the run to average over; pass it as run=.")
        self._check_origin(scope, run.model.fingerprint, "mean")
        for site, layer, mask, chosen in self._places(scope):
            (mean,) = dask.compute(lazy_mean(run.source(*run.pick_place(site.name, layer)), run.rows()))
            vector = mean[mask].astype(np.float32).tolist()
            yield self._at(site, layer, "replace", np.where(mask, mean, np.nan), **chosen, vector=vector)


@dataclass(frozen=True)
class Patch(_OnTargets):
    """Replace activations by those that another stored run had at the same prompt and step.

    Past the end of that run's generation, nothing is changed. Selected prompts are paired in the order given.

    Examples:
        >>> five, ten = run.select([0]), run.select([1])
        >>> edit = ss.Patch(ss.Target("resid_post", -1), ten, steps="0")
        >>> patched = ss.intervene(five, edit, name="patched", model=model)
        >>> int(patched["token"][0, 0]) == int(ten["token"][0, 0])
        True
    """

    run: RunLike
    """The run to take the values from. It may be of another model with the same shape, such as a fine-tuned one."""

    def _resolve(self, scope: Scope) -> Iterator[tuple[Json, Operation]]:
        run = reader_of(self.run)
        if scope.order is not None and len(scope.order) != len(run.as_given):
            raise StepstoreError(f"{run} has {len(run.as_given)} prompts, not {len(scope.order)}; patch one for one.")
        donors = run.as_given if scope.order is None else run.as_given[scope.order]
        is_as_stored = np.array_equal(donors, range(len(run.committed)))
        if self.steps in ("prompt", "all"):
            raise StepstoreError("A run stores no prompt position but step 0; patch with --steps 0: or a later range.")
        for site, layer, mask, chosen in self._places(scope):
            source = run.source(*run.pick_place(site.name, layer))
            if source.width != len(mask):
                raise StepstoreError(
                    f"{site.name} of {run} has another width than this model's; patch from a like model."
                )
            origin: Json = {"run": run.full_name, "prompts": run.settings.prompts}
            origin |= {} if is_as_stored else {"selection": donors.tolist()}
            values = partial(_stored_values, run, donors, source, mask)
            record, operation = self._at(site, layer, "replace", values, **chosen, source=origin)
            if operation.start >= run.n_steps.max():
                warn(f"No text of {run} has a step {operation.start} to patch from; try --steps 0:.")
            yield record, operation


def _stored_values(
    run: RunReader, donors: np.ndarray, source: RowSource, mask: np.ndarray, at: Positions
) -> np.ndarray:
    """Read the replacements for some positions. They are NaN, which means "keep", where there is none."""
    values = np.full((len(at.step), len(mask)), np.nan, np.float32)
    stored = at.step < run.n_steps[np.searchsorted(run.prompts, donors[at.prompt])]
    rows = Rows.at(run.group, donors[at.prompt[stored]], at.step[stored])
    values[np.ix_(stored, mask)] = source.read(rows, np.flatnonzero(mask))
    return values


@dataclass(frozen=True)
class AlongDirection(Edit):
    """The base class of the edits that take a `Direction`."""

    direction: Direction
    """The direction, which also says at which site and layer the edit acts."""

    def _place(self, scope: Scope) -> tuple[Site, int, np.ndarray]:
        if not isinstance(self.direction, Direction):
            raise StepstoreError(
                "The edit needs an ss.Direction; make one from your vector, or call probe.direction()."
            )
        vector = self.direction.vector
        self._check_origin(scope, self.direction.fingerprint, "direction")
        site, layer, width = scope.locate(self.direction.site, self.direction.layer)
        if len(vector) != width:
            raise StepstoreError(
                f"The direction has {len(vector)} units and {site.name} has {width}; use this model's."
            )
        return site, layer, vector


@dataclass(frozen=True)
class Add(AlongDirection):
    """Add a multiple of a direction to the activations.

    Examples:
        >>> later = ss.difference_of_means(run, site="resid_post", layer=1, of=["step>=8"], minus=["step<4"])
        >>> ss.intervene(run.select([0]), ss.Add(later, 2.0), name="steered", model=model).attrs["edits"][0]["factor"]
        2.0
    """

    factor: float = 1.0
    """The multiple of the direction's vector."""

    def _resolve(self, scope: Scope) -> Iterator[tuple[Json, Operation]]:
        (site, layer, vector), factor = self._place(scope), _check_finite("factor", self.factor)
        if not vector.any():
            warn("The direction is all zeros, so adding it has no effect.")
        yield self._at(site, layer, "add", factor * vector.astype(float), factor=factor, vector=vector.tolist())


@dataclass(frozen=True)
class Project(AlongDirection):
    """Remove the part of the activations that lies along a direction.

    Examples:
        >>> direction = ss.fit_probe(run, site="resid_post", layer=1).direction()
        >>> ss.intervene(run.select([0]), ss.Project(direction), name="erased", model=model).attrs["edits"][0]["kind"]
        'project'
    """

    def _resolve(self, scope: Scope) -> Iterator[tuple[Json, Operation]]:
        site, layer, vector = self._place(scope)
        if not vector.any():
            raise StepstoreError("The direction is all zeros, so nothing lies along it; give another.")
        yield self._at(site, layer, "project", vector / np.linalg.norm(vector.astype(float)), vector=vector.tolist())


Edits = Edit | Sequence[Edit]


def resolve(name: str, edits: Edits, scope: Scope) -> Condition:
    """Check edits against a model, and return them as the condition with this name."""
    resolved = [pair for edit in _listed(edits, Edit) for pair in edit._resolve(scope)]
    return Condition(name, [record for record, _ in resolved], [operation for _, operation in resolved])
