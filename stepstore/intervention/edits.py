"""The edits that users write. Each is checked against a model, and turned into operations of the decode loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import dask
import numpy as np

from stepstore.analysis.common.first_position import note_first_position
from stepstore.analysis.probes.directions import Direction, require_length
from stepstore.analysis.targets import Target
from stepstore.arguments.indices import as_indices
from stepstore.errors import StepstoreError
from stepstore.extraction.jobs.plan import Condition
from stepstore.extraction.operations import Function, Operation
from stepstore.intervention.scope import Scope
from stepstore.messages.notes import warn
from stepstore.reducing.totals import lazy_mean
from stepstore.selection.rows import Bounds
from stepstore.selection.selecting import not_recorded
from stepstore.selection.steps import ALL, NEVER, PROMPT_START, StepRange, Steps, parse_steps
from stepstore.store.format.attributes import Json
from stepstore.store.format.sites import Site
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import RunLike, reader_of

Resolved = tuple[Json, Operation]
"""An edit of one place: what the run's attributes record about it, and the operation to apply."""


@dataclass(frozen=True)
class Edit(ABC):
    """A change to activations during generation. This is the base class of all edits.

    Give edits to `intervene`, `sweep` or `editing`. Those at the same site and layer apply in the order given.
    """

    steps: Steps = field(default="generated", kw_only=True)
    """When the edit applies: `generated`, `prompt`, `all`, `reasoning`, `answer`, a range, or `"@COLUMN"`.

    `generated` means from step 1 on. `prompt` means every prompt position, which includes step 0. In a range such as
    `"-5:"`, negative steps are the positions before that. `"@COLUMN"` is the last token of that column's text in the
    prompt. `all-but-first` and `prompt-but-first` leave out a prompt's first position. In `replay` and `scan`,
    `last` and conditions on any column of steps, such as `"remaining<3"` or a label's `"flagged=true"`, work too.
    """
    any_model: bool = field(default=False, kw_only=True)
    """Whether to accept a direction, ranking or mean that was found in another model of the same shape."""

    def _check_origin(self, scope: Scope, fingerprint: str | None, what: str) -> None:
        if fingerprint is not None and not self.any_model and fingerprint != scope.fingerprint():
            raise StepstoreError(
                f"The {what} comes from another model's weights; compute it from a run of this model, or pass "
                "`any_model=True` to the edit."
            )

    @abstractmethod
    def _resolve(self, scope: Scope) -> Iterator[Resolved]:
        """Check the edit, and yield it for each site and layer that it acts on."""

    @property
    def _range(self) -> StepRange:
        """The range within which the edit's steps lie."""
        return parse_steps(self.steps).within or ALL

    def _own_bounds(self, scope: Scope) -> Bounds | None:
        """Return each prompt's steps, unless `_range` alone says which they are."""
        choice, wanted = parse_steps(self.steps), self._range
        if not choice.is_range:
            return scope.select(choice).bounds
        if not (wanted.column or wanted.skips_first):
            return None
        if scope.column_steps is None or scope.n_input is None:
            raise StepstoreError(f"editing() sees no prompts, so it cannot find {choice}; give a range of steps.")
        if wanted.column:
            return scope.column_steps(wanted.column), scope.column_steps(wanted.column) + 1
        return 2 - scope.n_input, np.full(len(scope.n_input), wanted.stop)

    def _starts(self, scope: Scope) -> np.ndarray:
        """Return the step at which the edit begins, once for all prompts or for each."""
        bounds = self._own_bounds(scope)
        return np.array([self._range.start]) if bounds is None else bounds[0]

    def _at(self, scope: Scope, site: Site, layer: int, kind: Any, operand: Any, **details: Any) -> Resolved:
        """Build one pair of a record and an operation for `_resolve`. The `details` go into the record."""
        choice, wanted, bounds = parse_steps(self.steps), self._range, self._own_bounds(scope)
        start, stop = wanted.start, wanted.stop
        steps: Json = {"start": None if start == PROMPT_START else start, "stop": None if stop == NEVER else stop}
        only = None
        if choice.is_range:
            steps |= {name: value for name, value in asdict(wanted).items() if value and name not in steps}
        else:
            selection = scope.select(choice)
            steps |= {"steps": choice.text, "rows": selection.digest()}
            only = selection.has if selection.has_gaps else None
        record = {"kind": type(self).__name__.lower(), "site": site.name, "layer": layer, **steps, **details}
        return record, Operation(site, layer, kind, operand, start, stop, choice.part, bounds, only)


def listed_as(given: Any, kind: type) -> list[Any]:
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
class OnTargets(Edit):
    """An edit of whole sites, units or heads."""

    target: Target | Sequence[Target]
    """What to edit: one target, or several."""

    def _places(self, scope: Scope) -> Iterator[tuple[Site, int, np.ndarray, Json]]:
        """Check each target. Yield its site, its layer, a mask of its units, and its units or heads for the record."""
        targets = listed_as(self.target, Target)
        if not targets:
            raise StepstoreError("The edit has no target; give at least one.")
        for target in targets:
            self._check_origin(scope, target.fingerprint, "ranking")
            site, layer, width = scope.locate(target.site, target.layer)
            what, chosen = ("unit", target.units) if target.heads is None else ("head", target.heads)
            count = width if target.heads is None else site.count_heads(scope.model, layer)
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
class Scale(OnTargets):
    """Multiply activations by a factor.

    Examples:
        >>> halve = ss.Scale(ss.Target("mlp_out", 1), 0.5, steps="0:")
        >>> ss.intervene(run, halve, name="halved", model=model).attrs["edits"]
        [{'kind': 'scale', 'site': 'mlp_out', 'layer': 1, 'start': 0, 'stop': None, 'factor': 0.5}]
    """

    factor: float
    """The number to multiply by."""

    def _resolve(self, scope: Scope) -> Iterator[Resolved]:
        factor = _check_finite("factor", self.factor)
        for site, layer, mask, chosen in self._places(scope):
            yield self._at(scope, site, layer, "multiply", np.where(mask, factor, 1), **chosen, factor=factor)


@dataclass(frozen=True)
class Zero(OnTargets):
    """Set activations to 0.

    Examples:
        >>> two_heads = ss.Zero(ss.Target("head_out", 1, heads=[0, 2]))
        >>> ss.intervene(run.select([0]), two_heads, name="ablated", model=model).attrs["edits"][0]["heads"]
        [0, 2]
    """

    def _resolve(self, scope: Scope) -> Iterator[Resolved]:
        for site, layer, mask, chosen in self._places(scope):
            # In a replacement, NaN keeps a unit's own value.
            yield self._at(scope, site, layer, "replace", np.where(mask, 0, np.nan), **chosen)


@dataclass(frozen=True)
class Mean(OnTargets):
    """Replace activations by their mean over all steps of a stored run.

    If the edit begins in the prompt, the prompt positions that the run recorded from there on count too.

    Examples:
        >>> ablated = ss.intervene(run, ss.Mean(ss.Target("mlp_out", 1, units=[4, 7])), name="ablated", model=model)
        >>> len(ablated.attrs["edits"][0]["vector"])
        2
    """

    run: RunLike | None = None
    """The run to average over. The default is the run that is being intervened on."""

    def _resolve(self, scope: Scope) -> Iterator[Resolved]:
        run = scope.run if self.run is None else reader_of(self.run)
        if run is None:
            raise StepstoreError("Mean needs the run to average over; pass it as `run=`.")
        self._check_origin(scope, run.model.fingerprint, "mean")
        for site, layer, mask, chosen in self._places(scope):
            selection = run.select(slice(self._first_averaged(scope, run, site), None), site.name)
            if self._range.skips_first:
                selection = selection.within(2 - run.table.read("n_input"), NEVER)
            rows, source = run.sources.tiling.ordered(selection.rows()), run.sources.pick(site.name, layer)
            note_first_position(run.table, source, rows)
            (mean,) = dask.compute(lazy_mean(source, rows))
            vector = mean[mask].astype(np.float32).tolist()
            yield self._at(scope, site, layer, "replace", np.where(mask, mean, np.nan), **chosen, vector=vector)

    def _first_averaged(self, scope: Scope, run: RunReader, site: Site) -> int:
        start, depth = min(0, int(self._starts(scope).min())), run.sources.depth(site.name)
        if (earliest := max(start, 1 - int(run.table.read("n_input").max()))) < -depth:
            if self._range.start != PROMPT_START or self._range.column:
                raise not_recorded(run, earliest)
            warn(
                f"{run} recorded no step before {-depth}, so the mean lacks those; extract with "
                "`Recording(prompt_steps='all')`."
            )
        return max(start, -depth)


@dataclass(frozen=True)
class Apply(OnTargets):
    """Replace activations by what your own function makes of them.

    The function is first tried on a few made-up rows. The store records its name and a fingerprint, and never its code.
    Workers get it by cloudpickle.

    Examples:
        >>> clipped = ss.Apply(ss.Target("mlp_out", 1), lambda x: x.clamp(-1, 1), name="clip", steps="all")
        >>> ss.intervene(run.select([0]), clipped, name="clipped", model=model).attrs["edits"][0]["name"]
        'clip'
    """

    fn: Callable[[Any], Any]
    """Maps a (row, unit) torch tensor to another of the same shape.

    It gets a float32 copy of the target's units on the model's device, or if it is a module or a module's method, in
    that module's precision. If it fails on tensors, it gets NumPy arrays. The rows are tokens of any prompts and steps,
    so a function that mixes them, or that draws random numbers, is refused.
    """
    name: str | None = None
    """What the run calls the function. The default is its own name."""

    def _resolve(self, scope: Scope) -> Iterator[Resolved]:
        if not callable(self.fn):
            raise StepstoreError(f"Apply got a {type(self.fn).__name__} in place of a function; give one of tensors.")
        name = str(self.name or getattr(self.fn, "__name__", type(self.fn).__name__))
        for site, layer, mask, chosen in self._places(scope):
            function = scope.tried(self.fn, name, int(mask.sum()))
            details = {**chosen, "name": name, "function": function.fingerprint}
            yield self._at(scope, site, layer, "apply", Function(function, mask), **details)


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

    @property
    def _recorded(self) -> Json:
        """What the run's attributes say about the direction."""
        origin = self.direction.origin
        return {"vector": self.direction.vector.tolist()} | ({"origin": dict(origin)} if origin else {})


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

    def _resolve(self, scope: Scope) -> Iterator[Resolved]:
        (site, layer, vector), factor = self._place(scope), _check_finite("factor", self.factor)
        if not vector.any():
            warn("The direction is all zeros, so adding it has no effect.")
        yield self._at(scope, site, layer, "add", factor * vector.astype(float), factor=factor, **self._recorded)


@dataclass(frozen=True)
class Project(AlongDirection):
    """Remove the part of the activations that lies along a direction.

    Examples:
        >>> direction = ss.fit_probe(run, site="resid_post", layer=1).direction()
        >>> ss.intervene(run.select([0]), ss.Project(direction), name="erased", model=model).attrs["edits"][0]["kind"]
        'project'
    """

    def _resolve(self, scope: Scope) -> Iterator[Resolved]:
        site, layer, vector = self._place(scope)
        require_length(vector)
        yield self._at(scope, site, layer, "project", vector / np.linalg.norm(vector.astype(float)), **self._recorded)


Edits = Edit | Sequence[Edit]


def resolve(name: str, edits: Edits, scope: Scope) -> Condition:
    """Check edits against a model, and return them as the condition with this name."""
    resolved = [pair for edit in listed_as(edits, Edit) for pair in edit._resolve(scope)]
    return Condition(name, [record for record, _ in resolved], [operation for _, operation in resolved])
