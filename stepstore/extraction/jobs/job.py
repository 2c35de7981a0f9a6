"""A job from start to finish: check everything, claim the runs, generate what is missing, mark them complete."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version

from stepstore.errors import StepstoreError
from stepstore.extraction.jobs import worker
from stepstore.extraction.jobs.assignment import Assignment
from stepstore.extraction.jobs.hosts import Host, open_host
from stepstore.extraction.jobs.notes import note_first_position_in_pools, note_idle_options, note_outcome
from stepstore.extraction.jobs.plan import Condition, Plan
from stepstore.extraction.jobs.resuming import resumable
from stepstore.extraction.measuring import Backward
from stepstore.extraction.operations import Operation, fused
from stepstore.extraction.options import Compute, Decoding
from stepstore.extraction.prompts.inputs import Inputs
from stepstore.extraction.recording import Recording
from stepstore.extraction.source import ModelSource
from stepstore.messages.notes import warn
from stepstore.messages.progress import Advance, progress_bar
from stepstore.store.folders.base import Folder
from stepstore.store.format import catalog
from stepstore.store.format.attributes import ComputeUsed, ModelIdentity, Provenance, RunAttributes
from stepstore.store.format.bands import missing_bands, read_progress
from stepstore.store.format.group import Group, open_group
from stepstore.store.format.layout import RunLayout
from stepstore.store.format.sites import KEY
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import Run
from stepstore.store.writing import run_writer, weights
from stepstore.store.writing.claims import claim
from stepstore.store.writing.consolidating import consolidate
from stepstore.store.writing.labels import write_labels
from stepstore.text.formatting import format_bytes

_LIBRARIES = ("stepstore", "torch", "transformers", "tokenizers", "numcodecs")
_LONGEST_NOTE = 2000  # The metadata of a model and of a store repeat it.
_RUNS_AT_ONCE = 64  # Each claim on a disk is an open file, and a process may be allowed as few as 256.


def run_job(
    source: ModelSource,
    inputs: Inputs,
    model_folder: Folder,
    conditions: Sequence[Condition],
    decoding: Decoding,
    recording: Recording,
    compute: Compute,
    *,
    parent: RunReader | None = None,
    like: RunAttributes | None = None,
    note: str | None = None,
    backward: Backward | None = None,
) -> list[Run]:
    """Write one run for each condition, or resume those that exist.

    `parent` is the run that they are made from. For an intervention, `like` has its attributes. The model
    must then be the same as that run's.
    """
    catalog.check_store(model_folder.parent)
    provenance = _provenance(parent, note)
    for condition in conditions:
        catalog.check_name("run", condition.name)
    folders = [model_folder / condition.name for condition in conditions]
    # The plan is first made from the config alone, which finds most mistakes before the weights are loaded.
    plan = Plan(source, inputs, decoding, recording, backward)
    note_idle_options(inputs, decoding, recording, source.tokenizer)
    note_first_position_in_pools(inputs, recording)
    with open_host(source, compute) as host:
        identity, summation, device, fitting = host.call(worker.describe, plan.values_per_step())
        if like is not None:
            check_same_model(identity, like.model)
        weights.check_binding(model_folder, identity)
        plan.confirm(identity, summation)
        check_edited_sites(identity, [operation for each in conditions for operation in each.operations])
        has_keys = KEY.name in recording.sites
        unedited = RunAttributes(
            model=replace(
                identity, end_tokens=plan.inputs.end_tokens, attention=identity.attention if has_keys else ()
            ),
            settings=plan.settings(),
            libraries={name: version(name) for name in _LIBRARIES},
            edits=[],
            summation=plan.summation,
            original_column=inputs.original_column,
            provenance=provenance,
        )
        existing = [
            resumable(folder, replace(unedited, edits=list(each.edits)))
            for folder, each in zip(folders, conditions, strict=True)
        ]
        for begun in existing:
            if begun and note and begun.attributes_as(RunAttributes).provenance.note != note:
                warn(f"{begun.folder} exists already, and keeps the note that it was begun with.")
        batch_size = compute.batch_size or _batch_size(fitting, device, like, existing)
        if compute.check_space:
            _check_space(plan, batch_size, model_folder, existing)

        if plan.derived and not all(existing):
            host.call(worker.try_functions, plan.derived, plan.inputs.ids[0].tolist())

        job = _Job(
            host, plan, model_folder, replace(unedited, compute=ComputeUsed(device, batch_size)), compute.compile
        )
        verb = "Differentiating" if backward else "Generating"
        label = f"{verb} {conditions[0].name if len(conditions) == 1 else f'{len(conditions)} runs'}"
        done = sum(int(read_progress(run)[1].sum()) for run in existing if run)
        with progress_bar(label, len(inputs) * len(conditions), done=done, show=compute.progress) as advance:
            turns = [conditions[start : start + _RUNS_AT_ONCE] for start in range(0, len(conditions), _RUNS_AT_ONCE)]
            written = [RunReader(run) for turn in turns for run in job.write(turn, advance)]
    for run in written:
        note_outcome(run)
    return list(map(Run, written))


def _provenance(parent: RunReader | None, note: str | None) -> Provenance:
    if note is not None and (not isinstance(note, str) or len(note) > _LONGEST_NOTE):
        raise StepstoreError(f"`note=` must be a text of at most {_LONGEST_NOTE:,} characters; shorten it.")
    group = parent.sources.arrays.group if parent else None
    created = datetime.now(UTC).isoformat(timespec="microseconds")
    return Provenance(created, parent.full_name if parent else None, group.identity if group else None, note or None)


def check_same_model(identity: ModelIdentity, expected: ModelIdentity) -> None:
    if difference := expected.difference(identity):
        raise StepstoreError(f"The run was made with {difference}; give the same weights as `model=`.")


def check_edited_sites(identity: ModelIdentity, operations: Iterable[Operation]) -> None:
    """Refuse edits of sites that the model's config promised, and that the loaded model lacks."""
    for operation in operations:
        if not operation.site.width(identity, operation.layer):
            raise StepstoreError(f"{operation.site.name} needs {operation.site.needs}; edit another site.")


def _batch_size(fitting: int, device: str, like: RunAttributes | None, existing: Sequence[Group | None]) -> int:
    """Choose the batch size. On the same device an earlier choice is kept, as the same batches round the same way."""
    if like is not None and like.compute.device == device:
        return like.compute.batch_size
    earlier = [run.attributes_as(RunAttributes).compute for run in existing if run]
    return min([fitting, *(used.batch_size for used in earlier if used.device == device)])


def _check_space(plan: Plan, batch_size: int, model_folder: Folder, existing: Sequence[Group | None]) -> None:
    estimate, free = plan.estimate(batch_size), model_folder.free_bytes()
    left = sum(1 if run is None else 1 - read_progress(run)[1].mean() for run in existing)
    needed = left * estimate.bytes + (0 if catalog.has_weights(model_folder) else estimate.weight_bytes)
    if free is not None and needed > free:
        raise StepstoreError(
            f"This job needs up to {format_bytes(needed)} of disk space, and {format_bytes(free)} is free; shrink it "
            "with `Recording.sites`, `Recording.layers`, `Recording.logits`, `Recording.dla` or `Recording.pool` as "
            "docs/recording.md shows, or with `limit=`, or pass `Compute(check_space=False)`."
        )


@dataclass(frozen=True)
class _Job:
    """A job that has passed its checks."""

    host: Host
    plan: Plan
    model_folder: Folder
    unedited: RunAttributes
    compile: bool

    def write(self, conditions: Sequence[Condition], advance: Advance) -> list[Group]:
        """Claim the runs of some conditions, generate what they lack, and mark them complete."""
        names = [condition.name for condition in conditions]
        with ExitStack() as claims:
            checks = [claims.enter_context(claim(self.model_folder / name, run_writer.CLAIM)) for name in names]
            if weights.are_wanted(self.model_folder):
                self.host.call(worker.store_weights, self.model_folder)
            weights.check_binding(self.model_folder, self.unedited.model)
            runs = list(map(self._open_or_create, conditions))
            consolidate(self.model_folder)
            for assignment in self._assignments(runs, conditions):
                self.host.generate(assignment, advance, lambda: [check() for check in checks])
            for run in runs:
                run_writer.finish_run(run)
            return list(map(self._with_labels, runs, checks))

    def _with_labels(self, run: Group, check_claim: Callable[[], None]) -> Group:
        """Give a replay the labels of the run whose texts it has."""
        inputs = self.plan.inputs
        missing = {name: label for name, label in inputs.labels.items() if name not in run.labels}
        if inputs.completions is None or not missing or self.plan.max_steps < max(map(len, inputs.completions)):
            return run
        run.read_mark()
        write_labels(run, missing, check_claim)
        return open_group(run.folder)

    def _layout(self, condition: Condition) -> RunLayout:
        return self.plan.layout(condition, self.unedited.compute.batch_size)

    def _open_or_create(self, condition: Condition) -> Group:
        folder = self.model_folder / condition.name
        layout, inputs = self._layout(condition), self.plan.inputs.for_store()
        attrs = replace(self.unedited, edits=list(condition.edits))
        run = resumable(folder, attrs)  # This is checked again, now that we hold the claim.
        if run is None:
            return run_writer.create_run(folder, asdict(attrs), layout, inputs)
        run_writer.restore_inputs(run, layout, inputs)
        return run

    def _assignments(self, runs: Sequence[Group], conditions: Sequence[Condition]) -> list[Assignment]:
        """Divide the work that is left. Runs go into one assignment if their arrays and missing bands are the same."""
        plan, together = self.plan, defaultdict(list)
        missing = [missing_bands(run) for run in runs]
        for index, (run, condition) in enumerate(zip(runs, conditions, strict=True)):
            own_layers = map(tuple, self._layout(condition).own_layers.values())
            if missing[index]:
                together[(*run.specs.values(), *own_layers, tuple(missing[index]))].append(index)
        completions = {prompt: ids[: plan.max_steps] for prompt, ids in enumerate(plan.inputs.completions or ())}
        stopped = frozenset(
            prompt
            for prompt, reason in plan.inputs.cut_off.items()
            if reason == "stop" and len((plan.inputs.completions or ())[prompt]) <= plan.max_steps
        )
        return [
            Assignment(
                runs=[runs[index] for index in indices],
                operations=[fused(conditions[index].operations) for index in indices],
                bands=missing[indices[0]],
                completions=completions,
                stopped=stopped,
                decoding=plan.decoding,
                recording=replace(plan.recording, derive={}, pool=None, pool_by=None, pool_steps=None),
                derived=plan.derived,
                turns=plan.turns.by_prompt,
                max_steps=plan.max_steps,
                step_values=plan.values_per_step(conditions[indices[0]]),
                batch_size=self.unedited.compute.batch_size,
                compile=self.compile,
                backward=plan.backward,
            )
            for indices in together.values()
        ]
