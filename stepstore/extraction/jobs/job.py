"""A job from start to finish: check everything, claim the runs, generate what is missing, mark them complete."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from importlib.metadata import version

from stepstore.errors import StepstoreError
from stepstore.extraction.jobs import worker
from stepstore.extraction.jobs.assignment import Assignment
from stepstore.extraction.jobs.hosts import open_host
from stepstore.extraction.jobs.plan import Condition, Plan
from stepstore.extraction.operations import edit_layers
from stepstore.extraction.options import Compute, Decoding, Recording
from stepstore.extraction.prompts.tokenizing import Inputs
from stepstore.extraction.source import ModelSource
from stepstore.progress import progress_bar
from stepstore.store.folders.base import Folder
from stepstore.store.format import catalog, records
from stepstore.store.format.attributes import ComputeUsed, ModelIdentity, RunAttributes
from stepstore.store.format.blocks import missing_blocks, read_progress
from stepstore.store.format.group import Group, open_group
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import Run
from stepstore.store.writing import run_writer, weights
from stepstore.store.writing.claims import claim
from stepstore.store.writing.consolidating import consolidate
from stepstore.text import format_bytes

_LIBRARIES = ("stepstore", "torch", "transformers", "tokenizers", "numcodecs")


def run_job(
    source: ModelSource,
    inputs: Inputs,
    model_folder: Folder,
    conditions: Sequence[Condition],
    decoding: Decoding,
    recording: Recording,
    compute: Compute,
    like: RunAttributes | None = None,
) -> list[Run]:
    """Write one run for each condition, or resume those that exist.

    For an intervention, `like` has the attributes of the original run. The model must then be the same as that run's.
    """
    catalog.check_store(model_folder.parent)
    for condition in conditions:
        catalog.check_name("run", condition.name)
    folders = [model_folder / condition.name for condition in conditions]
    # A first plan, from the config alone, finds most mistakes before the weights are loaded.
    draft = Plan(source.outline, source.limits.context, inputs, decoding, recording)
    with open_host(source, compute) as host, ExitStack() as claims:
        identity, device, fitting = host.call(worker.describe, draft.values_per_step)
        if like is not None:
            check_same_model(identity, like.model)
            if like.compute.device == device:  # The same batches give the same rounding.
                fitting = like.compute.batch_size
        plan = Plan(identity, source.limits.context, inputs, decoding, recording)
        batch_size = compute.batch_size or fitting
        unedited = RunAttributes(
            model=identity,
            settings=plan.settings(),
            compute=ComputeUsed(device, batch_size),
            libraries={name: version(name) for name in _LIBRARIES},
            edits=[],
        )
        attrs = [replace(unedited, edits=list(condition.edits)) for condition in conditions]
        weights.check_binding(model_folder, identity)
        existing = list(map(_resumable, folders, attrs))
        if compute.check_space:
            _check_space(plan, batch_size, model_folder, existing)

        checks = [claims.enter_context(claim(folder, run_writer.CLAIM)) for folder in folders]
        if not weights.has_weights(model_folder):
            host.call(worker.store_weights, model_folder)
        weights.check_binding(model_folder, identity)
        runs = [_open_or_create(*each, plan, batch_size) for each in zip(folders, attrs, conditions, strict=True)]
        consolidate(model_folder)  # This reads every run of the model, so it is done once for all conditions.
        assignments = _assignments(runs, conditions, plan, batch_size, compute.compile)
        total, left = (
            len(inputs) * len(runs),
            sum(len(assignment.prompts) * len(assignment.runs) for assignment in assignments),
        )
        label = f"Generating {conditions[0].name if len(runs) == 1 else f'{len(runs)} runs'}"
        with progress_bar(label, total, done=total - left, show=compute.progress) as advance:
            for assignment in assignments:
                host.generate(assignment, advance, lambda: [check() for check in checks])
            for run in runs:
                run_writer.finish_run(run)
        consolidate(model_folder)
    return [Run(RunReader(run)) for run in runs]


def check_same_model(identity: ModelIdentity, expected: ModelIdentity) -> None:
    if identity.fingerprint != expected.fingerprint:
        raise StepstoreError(
            f"The run was made with {expected.describe()}, not {identity.describe()}; give the same weights as --model."
        )


def _resumable(folder: Folder, attrs: RunAttributes) -> Group | None:
    """Return the run in this folder, or None if there is none. Refuse a run with other settings or edits."""
    if folder.size(records.METADATA) is None:
        return None
    run = open_group(folder)
    old, new = ({**asdict(each.settings), "edits": each.edits} for each in (run.attributes_as(RunAttributes), attrs))
    for name in new:
        if old[name] != new[name]:
            change = f"{name} {old[name]!r}, not {new[name]!r}"
            change = f"other {name}" if name in ("prompts", "edits") or len(change) > 200 else change
            raise StepstoreError(f"{folder} exists with {change}; choose another --run, or repeat its settings.")
    return run


def _check_space(plan: Plan, batch_size: int, model_folder: Folder, existing: Sequence[Group | None]) -> None:
    estimate, free = plan.estimate(batch_size), model_folder.free_bytes()
    left = sum(1 if run is None else 1 - read_progress(run)[1].mean() for run in existing)
    needed = left * estimate.bytes + (0 if weights.has_weights(model_folder) else estimate.weight_bytes)
    if free is not None and needed > free:
        raise StepstoreError(
            f"This job needs up to {format_bytes(needed)} of disk space, and {format_bytes(free)} is free; shrink it "
            "with --sites, --layers, --logits, --limit or --max-new-tokens, or pass --no-space-check."
        )


def _open_or_create(folder: Folder, attrs: RunAttributes, condition: Condition, plan: Plan, batch_size: int) -> Group:
    run = _resumable(folder, attrs)  # This is checked again, now that we hold the claim.
    layout, inputs = plan.layout(condition, batch_size), plan.inputs.for_store()
    if run is None:
        return run_writer.create_run(folder, asdict(attrs), layout, inputs)
    run_writer.restore_inputs(run, layout, inputs)
    return run


def _assignments(
    runs: Sequence[Group], conditions: Sequence[Condition], plan: Plan, batch_size: int, compile: bool
) -> list[Assignment]:
    """Divide the work that is left. Runs go into one assignment if their arrays and missing blocks are the same."""
    together: dict[tuple[object, ...], list[int]] = {}
    missing = [missing_blocks(run) for run in runs]
    for index, run in enumerate(runs):
        edited = edit_layers(plan.recording, conditions[index].operations)
        if missing[index]:
            together.setdefault((*run.specs.values(), tuple(edited), tuple(missing[index])), []).append(index)
    completions = {prompt: ids[: plan.max_steps] for prompt, ids in enumerate(plan.inputs.completions or ())}
    return [
        Assignment(
            runs=[runs[index] for index in indices],
            operations=[conditions[index].operations for index in indices],
            blocks=missing[indices[0]],
            completions=completions,
            decoding=plan.decoding,
            recording=plan.recording,
            max_steps=plan.max_steps,
            batch_size=batch_size,
            compile=compile,
        )
        for indices in together.values()
    ]
