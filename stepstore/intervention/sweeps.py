"""Generating again from a stored run's model, with edits: one condition, or many together."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from stepstore.analysis.targets import Result, top_units
from stepstore.choices import PICKS
from stepstore.errors import StepstoreError
from stepstore.extraction.options import TEXT_ONLY, Compute, Decoding, ModelSpec, Recording
from stepstore.extraction.prompts.reading import read_prompts
from stepstore.extraction.prompts.tokenizing import Inputs, encode
from stepstore.extraction.source import ModelLike, ModelSource
from stepstore.intervention.edits import Edit, Edits, Scale, Scope, resolve
from stepstore.store.folders.base import Folder
from stepstore.store.folders.locations import Location, open_folder
from stepstore.store.format.catalog import factor_name
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import Run, RunLike, reader_of
from stepstore.tables import TableLike


def model_spec_of(run: RunLike) -> ModelSpec:
    """The model that a run was made with. It never trusts remote code, whatever the store says."""
    model = reader_of(run).model
    return ModelSpec(
        model.id, revision=model.revision, dtype=model.dtype, quantize=model.quantize, adapter=model.adapter
    )


def decoding_of(run: RunLike) -> Decoding:
    """A run's decoding settings, to change with `dataclasses.replace`."""
    settings = reader_of(run).settings
    return Decoding(**{field.name: getattr(settings, field.name) for field in fields(Decoding)})


def model_source(run: RunReader, model: ModelLike | None, tokenizer: Any) -> ModelSource:
    spec = model_spec_of(Run(run))
    if isinstance(model, str | os.PathLike):  # the same weights, found elsewhere
        model = replace(spec, id=model, revision=spec.revision if model == spec.id else None)
    if model is None and not spec.id:
        raise StepstoreError(f"{run} was made with a model that has no id or folder; pass it as model=.")
    return ModelSource(spec if model is None else model, tokenizer)


def inputs_for(run: RunReader, source: ModelSource, prompts: TableLike | None, template: str | None) -> Inputs:
    """The run's own prompts, or new ones that are prepared as its were."""
    if prompts is None:
        return Inputs.of_run(run)
    table = read_prompts(prompts, template, fallback_template=run.settings.template)
    return encode(table, source.tokenizer, source.limits, run.settings.chat)


def model_folder(run: RunReader, store: Location | None) -> Folder:
    """Where new runs of a run's model go: beside it, or under the same name in another store."""
    own = run.group.folder.parent
    return own if store is None else open_folder(store) / own.name


def write_conditions(
    run: RunReader,
    source: ModelSource,
    inputs: Inputs,
    conditions: Mapping[str, Edits],
    store: Location | None,
    decoding: Decoding | None,
    recording: Recording,
    compute: Compute,
) -> dict[str, Run]:
    from stepstore.extraction.jobs.job import run_job

    if not conditions:
        raise StepstoreError("There is no condition to run; give at least one.")
    resolved = [resolve(name, edits, Scope.of(run.model, run, len(inputs))) for name, edits in conditions.items()]
    folder = model_folder(run, store)
    runs = run_job(
        source, inputs, folder, resolved, decoding or decoding_of(Run(run)), recording, compute, run.attributes
    )
    return dict(zip(conditions, runs, strict=True))


def sweep(
    run: RunLike,
    conditions: Mapping[str, Edits],
    *,
    prompts: TableLike | None = None,
    template: str | None = None,
    model: ModelLike | None = None,
    tokenizer: Any = None,
    store: Location | None = None,
    decoding: Decoding | None = None,
    recording: Recording = TEXT_ONLY,
    compute: Compute = Compute(),
) -> dict[str, Run]:
    """Write one run for each name, with its edits. The model is loaded once and the conditions share batches.

    Args:
        run: Gives the model, the prompts and the decoding settings. Its own edits are not taken over.
        prompts: New prompts, with `template` or else the run's.
        model: The same weights, loaded already or in another place. Checked against the run's fingerprint.
        store: Where to write. By default beside `run`.
        recording: By default only the small arrays.
    """
    reader = reader_of(run)
    source = model_source(reader, model, tokenizer)
    inputs = inputs_for(reader, source, prompts, template)
    return write_conditions(reader, source, inputs, conditions, store, decoding, recording, compute)


def intervene(
    run: RunLike,
    edits: Edits,
    *,
    name: str,
    prompts: TableLike | None = None,
    template: str | None = None,
    model: ModelLike | None = None,
    tokenizer: Any = None,
    store: Location | None = None,
    decoding: Decoding | None = None,
    recording: Recording = TEXT_ONLY,
    compute: Compute = Compute(),
) -> Run:
    """Generate again with edits, and write the run `name`. The options are those of `sweep`."""
    return sweep(
        run,
        {name: edits},
        prompts=prompts,
        template=template,
        model=model,
        tokenizer=tokenizer,
        store=store,
        decoding=decoding,
        recording=recording,
        compute=compute,
    )[name]


def scaling_conditions(
    name: str,
    ranking: Result,
    factors: Sequence[float],
    *,
    top: Sequence[int] = (1, 10),
    controls: bool = True,
    steps: str | slice = "generated",
    seed: int = 0,
) -> dict[str, list[Edit]]:
    """For `sweep`: `NAME_baseline`, and each factor on each set of units, such as `NAME_top10_x-5`.

    `controls` adds the smallest-k and random-k units beside each top-k.
    """
    conditions: dict[str, list[Edit]] = {f"{name}_baseline": []}
    for k in top:
        for pick in PICKS if controls else PICKS[:1]:
            targets = top_units(ranking, k, pick=pick, seed=seed)
            conditions |= {factor_name(f"{name}_{pick}{k}", x): [Scale(targets, x, steps=steps)] for x in factors}
    return conditions
