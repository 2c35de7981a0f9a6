"""The edits that users write. Each is checked against a model, and turned into operations of the decode loop."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import dask
import numpy as np

from stepstore.analysis.probes.directions import Direction, lazy_mean
from stepstore.analysis.targets import Target
from stepstore.errors import StepstoreError
from stepstore.extraction.jobs.plan import Condition
from stepstore.extraction.operations import Function, Operation, Positions
from stepstore.extraction.prompts.inputs import Inputs
from stepstore.extraction.prompts.vocabulary import token_bytes, token_texts
from stepstore.extraction.source import ModelSource
from stepstore.indices import as_indices
from stepstore.messages import warn
from stepstore.prompt_places import spellings, steps_of_texts
from stepstore.sites import ModelSizes, Site, resolve_layer, site_named
from stepstore.steps import NEVER, PROMPT_START, Bounds, Steps, parse_steps
from stepstore.store.format.attributes import Json, ModelIdentity
from stepstore.store.format.group import Group
from stepstore.store.format.layout import prompt_depth
from stepstore.store.reading.bounds import column_steps, existing_bounds, not_recorded, recorded_bounds
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.rows import Rows
from stepstore.store.reading.run import RunLike, reader_of
from stepstore.store.reading.sources import RowSource


@dataclass(frozen=True)
class Scope:
    """The model that edits are about to be applied to, and the run and prompts if there are any."""

    model: ModelSizes
    fingerprint: Callable[[], str]
    """A function that returns the model's fingerprint. It can be slow, so it is called only to check an edit's."""
    run: RunReader | None = None
    order: np.ndarray | None = None
    """For each prompt of the new run, its place in the list that the user gave."""
    n_input: np.ndarray | None = None
    """The number of tokens in each prompt of the new run."""
    column_steps: Callable[[str], np.ndarray] | None = None
    """A function that returns for each of those prompts the step at which a column's text ends."""

    @classmethod
    def of(cls, model: ModelIdentity, run: RunReader | None = None) -> "Scope":
        return cls(model, lambda: model.fingerprint, run)

    @classmethod
    def of_job(cls, run: RunReader, source: ModelSource, inputs: Inputs, order: np.ndarray | None = None) -> "Scope":
        """Return the scope of edits to a run's model, when it is given these prompts."""

        @cache
        def column_steps(name: str) -> np.ndarray:
            _, cells = inputs.column(name)
            texts = token_texts(source.tokenizer, source.limits.vocabulary)
            vocabulary = spellings(texts, token_bytes(source.tokenizer, texts))
            numbers = next(iter(inputs.original.values()), np.arange(len(inputs)))
            return steps_of_texts(name, cells, numbers, inputs.per_prompt["prompt_text"], inputs.ids, vocabulary)

        # Older runs do not say how wide queries and keys are. The job checks the config's widths once it has the model.
        known = run.model if run.model.query_units else source.outline
        sizes = replace(run.model, query_units=known.query_units, key_units=known.key_units)
        order, n_input = np.arange(len(inputs)) if order is None else order, np.array([len(ids) for ids in inputs.ids])
        return cls(sizes, lambda: run.model.fingerprint, run, order, n_input, column_steps)

    def locate(self, site_name: str, layer: int) -> tuple[Site, int, int]:
        """Return the site, the layer's number counted from 0, and the site's width in that layer."""
        site = site_named(site_name)
        if layer and not site.has_layers:
            warn(f"{site.name} has no layers, so the layer {layer} has no effect.")
        layer = resolve_layer(layer, self.model.n_layers) if site.has_layers else 0
        if not (width := site.width(self.model, layer)):
            if site.is_inside_attention:
                raise StepstoreError(f"editing() cannot reach {site.name} in your model's attention; use intervene.")
            raise StepstoreError(f"{site.name} needs {site.needs}; edit mlp_out in layer {layer}.")
        return site, layer, width


@dataclass(frozen=True)
class Edit(ABC):
    """A change to activations during generation. This is the base class of all edits.

    Give edits to `intervene`, `sweep` or `editing`. Those at the same site and layer apply in the order given.
    """

    steps: Steps = field(default="generated", kw_only=True)
    """When the edit applies: `generated`, `prompt`, `all`, `reasoning`, `answer`, a range, or `"@COLUMN"`.

    `generated` means from step 1 on. `prompt` means every prompt position, which includes step 0. In a range such as
    `"-5:"`, negative steps are the positions before that. `"@COLUMN"` is the last token of that column's text in the
    prompt.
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

    def _starts(self, scope: Scope) -> np.ndarray:
        """Return the step at which the edit begins, once for all prompts or for each."""
        wanted = parse_steps(self.steps)
        if wanted.column is None:
            return np.array([wanted.start])
        if scope.column_steps is None:
            raise StepstoreError(f"editing() sees no columns, so it cannot find {self.steps!r}; give a range of steps.")
        return scope.column_steps(wanted.column)

    def _at(
        self, scope: Scope, site: Site, layer: int, kind: Any, operand: Any, **details: Any
    ) -> tuple[Json, Operation]:
        """Build one pair of a record and an operation for `_resolve`. The `details` go into the record."""
        wanted = parse_steps(self.steps)
        start, stop, only_step = wanted.start, wanted.stop, self._starts(scope) if wanted.column else None
        steps: Json = {"start": None if start == PROMPT_START else start, "stop": None if stop == NEVER else stop}
        steps |= {name: value for name, value in (("part", wanted.part), ("column", wanted.column)) if value}
        record = {"kind": type(self).__name__.lower(), "site": site.name, "layer": layer, **steps, **details}
        return record, Operation(site, layer, kind, operand, start, stop, wanted.part, only_step)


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
class _OnTargets(Edit):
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
            yield self._at(scope, site, layer, "multiply", np.where(mask, factor, 1), **chosen, factor=factor)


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
            yield self._at(scope, site, layer, "replace", np.where(mask, 0, np.nan), **chosen)


@dataclass(frozen=True)
class Mean(_OnTargets):
    """Replace activations by their mean over all steps of a stored run.

    If the edit begins in the prompt, the prompt positions that the run recorded from there on count too.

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
            first = self._first_averaged(scope, run, site)
            rows = Rows.of(run.group, run.prompts, *recorded_bounds(run, slice(first, None), site.name))
            (mean,) = dask.compute(lazy_mean(run.source(*run.pick_place(site.name, layer)), rows))
            vector = mean[mask].astype(np.float32).tolist()
            yield self._at(scope, site, layer, "replace", np.where(mask, mean, np.nan), **chosen, vector=vector)

    def _first_averaged(self, scope: Scope, run: RunReader, site: Site) -> int:
        start, depth = min(0, int(self._starts(scope).min())), prompt_depth(run.settings.prompt_steps, [site.name])
        if (earliest := max(start, 1 - int(run.read("n_input").max()))) < -depth:
            if start != PROMPT_START:
                raise not_recorded(run, earliest)
            warn(f"{run} recorded no step before {-depth}, so the mean lacks those; extract with --prompt-steps all.")
        return max(start, -depth)


@dataclass(frozen=True)
class Patch(_OnTargets):
    """Replace activations by those that another stored run had at the same prompt and step.

    Prompts of different lengths are aligned at their ends. Before the start of that run's prompt and past the end of
    its generation, nothing is changed. Selected prompts are paired in the order given.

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
        donors = paired_prompts(run, scope.order)
        is_as_stored = np.array_equal(donors, range(len(run.committed)))
        places = np.searchsorted(run.prompts, donors)
        starts, stops = (each[places] for each in existing_bounds(run, "all"))
        earliest = self._earliest_step(scope, run, starts, places)
        for site, layer, mask, chosen in self._places(scope):
            if earliest < -prompt_depth(run.settings.prompt_steps, [site.name]):
                raise not_recorded(run, earliest)
            source = run.source(*run.pick_place(site.name, layer))
            if source.width != len(mask):
                raise StepstoreError(
                    f"{site.name} of {run} has another width than this model's; patch from a like model."
                )
            origin: Json = {"run": run.full_name, "prompts": run.settings.prompts}
            origin |= {} if is_as_stored else {"selection": donors.tolist()}
            values = partial(_stored_values, run.group, donors, (starts, stops), source, mask)
            record, operation = self._at(scope, site, layer, "replace", values, **chosen, source=origin)
            if operation.start >= run.n_steps.max():
                warn(f"No text of {run} has a step {operation.start} to patch from; try --steps 0:.")
            yield record, operation

    def _earliest_step(self, scope: Scope, run: RunReader, starts: np.ndarray, places: np.ndarray) -> int:
        """Return the first step that is taken from any donor, and warn if prompt positions may not correspond."""
        wanted = self._starts(scope)
        if scope.n_input is None or wanted.min() >= 0:
            return int(np.maximum(wanted, starts).min())
        if n_other := np.count_nonzero(run.read("n_input")[places] != scope.n_input):
            warn(f"{n_other:,} prompts of {run} have other lengths than those they patch, and are aligned at the end.")
        elif column := parse_steps(self.steps).column:
            with suppress(StepstoreError):  # The donor need not have that column.
                if (column_steps(run, column)[places] != wanted).any():
                    warn(f"{run} has its {column!r} at other steps, and is aligned at the end, not at that column.")
        return int(np.maximum(np.maximum(wanted, 1 - scope.n_input), starts).min())


def paired_prompts(donor: RunReader, order: np.ndarray | None) -> np.ndarray:
    """Return the donor's prompt for each prompt of a job, whose prompts were given in this order."""
    if order is not None and len(order) != len(donor.as_given):
        raise StepstoreError(f"{donor} has {len(donor.as_given)} prompts, not {len(order)}; patch one for one.")
    return donor.as_given if order is None else donor.as_given[order]


def _stored_values(
    run: Group, donors: np.ndarray, bounds: Bounds, source: RowSource, mask: np.ndarray, at: Positions
) -> np.ndarray:
    """Read the replacements for some positions. They are NaN, which means "keep", where there is none."""
    values = np.full((len(at.step), len(mask)), np.nan, np.float32)
    stored = (bounds[0][at.prompt] <= at.step) & (at.step < bounds[1][at.prompt])
    rows = Rows.at(run, donors[at.prompt[stored]], at.step[stored])
    values[stored] = source.read(rows)
    values[:, ~mask] = np.nan
    return values


@dataclass(frozen=True)
class Apply(_OnTargets):
    """Replace activations by what your own function makes of them.

    The store records the function's name, and never its code. Workers get the function by cloudpickle.

    Examples:
        >>> clipped = ss.Apply(ss.Target("mlp_out", 1), lambda x: x.clamp(-1, 1), name="clip", steps="all")
        >>> ss.intervene(run.select([0]), clipped, name="clipped", model=model).attrs["edits"]
        [{'kind': 'apply', 'site': 'mlp_out', 'layer': 1, 'start': None, 'stop': None, 'name': 'clip'}]
    """

    fn: Callable[[Any], Any]
    """Maps a (row, unit) torch tensor to another of the same shape.

    It gets a float32 copy of the target's units, on the model's device. The rows are tokens of any prompts and steps,
    and a token may come twice, so each row must be treated by itself.
    """
    name: str | None = None
    """What the run calls the function. The default is its own name."""

    def _resolve(self, scope: Scope) -> Iterator[tuple[Json, Operation]]:
        if not callable(self.fn):
            raise StepstoreError(f"Apply got a {type(self.fn).__name__} in place of a function; give one of tensors.")
        name = str(self.name or getattr(self.fn, "__name__", type(self.fn).__name__))
        for site, layer, mask, chosen in self._places(scope):
            yield self._at(scope, site, layer, "apply", Function(self.fn, name, mask), **chosen, name=name)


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
        yield self._at(scope, site, layer, "add", factor * vector.astype(float), factor=factor, vector=vector.tolist())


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
        yield self._at(
            scope, site, layer, "project", vector / np.linalg.norm(vector.astype(float)), vector=vector.tolist()
        )


Edits = Edit | Sequence[Edit]


def resolve(name: str, edits: Edits, scope: Scope) -> Condition:
    """Check edits against a model, and return them as the condition with this name."""
    resolved = [pair for edit in listed_as(edits, Edit) for pair in edit._resolve(scope)]
    return Condition(name, [record for record, _ in resolved], [operation for _, operation in resolved])
