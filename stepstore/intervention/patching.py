"""Patching: replacing activations by those of another stored run, the donor."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.extraction.operations import Positions
from stepstore.intervention.edits import OnTargets, Resolved
from stepstore.intervention.scope import Scope
from stepstore.messages.notes import warn
from stepstore.selection.prompt_places import column_of
from stepstore.selection.rows import Bounds, Rows
from stepstore.selection.selecting import not_recorded, select
from stepstore.selection.steps import parse_steps
from stepstore.selection.text_spans import has_reasoned
from stepstore.store.format.attributes import Json
from stepstore.store.format.sites import Site
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import RunLike, reader_of
from stepstore.store.reading.sources import RowSource
from stepstore.store.reading.table import RunTable


@dataclass(frozen=True)
class _Pairing:
    """Where each prompt of a job finds its values in the donor."""

    prompts: np.ndarray
    shifts: np.ndarray
    """The donor's step minus the patched step."""
    bounds: Bounds
    """The steps that the donor can supply."""
    n_input: np.ndarray
    counts_from_answer: bool = False
    """Whether the patched step counts from the start of its text's answer, which is known only while generating."""


@dataclass(frozen=True)
class Patch(OnTargets):
    """Replace activations by those that another stored run had at the same prompt and step.

    Prompts of different lengths are aligned at their ends, or for `"@COLUMN"` each at its own text of that column.
    Answers are aligned at their starts, and `last` takes the donor's last step. Nothing is changed outside that
    run's prompt and text, or for `reasoning` and `answer` outside that part of it. Selected prompts are paired in the
    order given.

    Examples:
        >>> five, ten = run.select([0]), run.select([1])
        >>> edit = ss.Patch(ss.Target("resid_post", -1), ten, steps="0")
        >>> patched = ss.intervene(five, edit, name="patched", model=model)
        >>> int(patched["token"][0, 0]) == int(ten["token"][0, 0])
        True
    """

    run: RunLike
    """The run to take the values from. It may be of another model with the same shape, such as a fine-tuned one."""

    def _resolve(self, scope: Scope) -> Iterator[Resolved]:
        run = reader_of(self.run)
        pairing = self._pairing(scope, run.table)
        earliest = self._earliest_step(scope, run, pairing)
        origin: Json = {"run": run.full_name, "prompts": run.settings.prompts, "contents": run.content_digest()}
        if not np.array_equal(pairing.prompts, range(run.table.n_planned)):
            origin["selection"] = pairing.prompts.tolist()
        for site, layer, mask, chosen in self._places(scope):
            if earliest < -run.sources.depth(site.name):
                raise not_recorded(run, earliest)
            source = run.sources.pick(site.name, layer)
            if source.width != len(mask):
                raise StepstoreError(
                    f"{site.name} of {run} has another width than this model's; patch from a like model."
                )
            _check_rotation(site, scope, run, pairing)
            values = partial(_stored_values, pairing, source, mask)
            record, operation = self._at(scope, site, layer, "replace", values, **chosen, source=origin)
            if operation.start >= run.table.n_steps.max():
                warn(f"No text of {run} has a step {operation.start} to patch from; try `steps='0:'`.")
            yield record, operation

    def _pairing(self, scope: Scope, run: RunTable) -> _Pairing:
        prompts = paired_prompts(run, scope.order)
        places = np.searchsorted(run.prompts, prompts)
        choice = parse_steps(self.steps)
        starts, stops = select(run, choice if choice.last or choice.part else "all").bounds
        n_input, shifts = run.read("n_input")[places], np.zeros(len(prompts), np.int64)
        if choice.part == "answer":
            return _Pairing(prompts, starts[places], (starts[places], stops[places]), n_input, counts_from_answer=True)
        if choice.last:
            shifts = starts[places] - self._starts(scope)
        elif column := self._range.column:
            wanted = self._starts(scope)
            try:
                run.column(column_of(column))
            except StepstoreError:  # Without the column, only prompts of the same lengths can be lined up.
                if (n_input != scope.n_input).any():
                    raise
            else:
                shifts = run.column_steps(column)[places] - wanted
        return _Pairing(prompts, shifts, (starts[places], stops[places]), n_input)

    def _earliest_step(self, scope: Scope, run: RunReader, pairing: _Pairing) -> int:
        """Return the first step that is taken from any donor."""
        wanted = self._starts(scope)
        if scope.n_input is not None and wanted.min() < 0:
            n_other = np.count_nonzero(pairing.n_input != scope.n_input)
            if n_other and not self._range.column:
                warn(f"{n_other:,} prompts of {run} are aligned at the end with ones of another length.")
            wanted = np.maximum(wanted, 1 - scope.n_input)
        return int(np.maximum(wanted + pairing.shifts, pairing.bounds[0]).min())


@dataclass(frozen=True, eq=False)
class ShiftedPatch(Patch):
    """A patch of known texts, each of which takes its donor's steps from some distance away."""

    shifts: np.ndarray
    donor_starts: np.ndarray

    def _pairing(self, scope: Scope, run: RunTable) -> _Pairing:
        pairing = super()._pairing(scope, run)
        return replace(pairing, shifts=self.shifts, bounds=(self.donor_starts, pairing.bounds[1]))


def paired_prompts(donor: RunTable, order: np.ndarray | None) -> np.ndarray:
    """Return the donor's prompt for each prompt of a job, whose prompts were given in this order."""
    if order is not None and len(order) != len(donor.as_given):
        raise StepstoreError(f"{donor} has {len(donor.as_given)} prompts, not {len(order)}; patch one for one.")
    return donor.as_given if order is None else donor.as_given[order]


def _check_rotation(site: Site, scope: Scope, donor: RunReader, pairing: _Pairing) -> None:
    """Queries and keys are recorded after the rotation that encodes their position, so they fit only that position."""
    is_rotated = any(value for key, value in donor.model.config.items() if key.startswith(("rope", "rotary")))
    if not (site.is_inside_attention and is_rotated) or scope.n_input is None:
        return
    if pairing.counts_from_answer and scope.run is not None and has_reasoned(scope.run.table):
        raise StepstoreError(
            f"The {site.name} of {donor} is rotated for its own positions, and an answer may begin anywhere; give a "
            "range of steps, or patch resid_post or head_out."
        )
    if n_moved := np.count_nonzero(pairing.n_input + pairing.shifts != scope.n_input):
        raise StepstoreError(
            f"In {n_moved:,} prompts of {donor} the {site.name} is rotated for another position than the one that it "
            "would patch; use prompts of equal lengths in tokens, or patch resid_post or head_out."
        )


def _stored_values(pairing: _Pairing, source: RowSource, mask: np.ndarray, at: Positions) -> np.ndarray:
    """Read the replacements for some positions. They are NaN, which means "keep", where there is none."""
    values = np.full((len(at.step), len(mask)), np.nan, np.float32)
    steps = at.step + pairing.shifts[at.prompt] - (at.answer_start() if pairing.counts_from_answer else 0)
    stored = (pairing.bounds[0][at.prompt] <= steps) & (steps < pairing.bounds[1][at.prompt])
    values[stored] = source.read(Rows(pairing.prompts[at.prompt[stored]], steps[stored]))
    values[:, ~mask] = np.nan
    return values
