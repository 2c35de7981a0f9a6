"""Generating again with a stored run's model and prompts, under one set of edits or many."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd

from stepstore.analysis.targets import Result, top_units
from stepstore.arguments.choices import PICKS
from stepstore.errors import StepstoreError
from stepstore.extraction.options import (
    DEFAULT_NEW_TOKENS,
    TEXT_ONLY,
    Compute,
    Decoding,
    ImpliedGreedy,
    ModelSpec,
    Recording,
)
from stepstore.extraction.prompts.inputs import Inputs
from stepstore.extraction.prompts.reading import read_prompts
from stepstore.extraction.prompts.tokenizing import encode
from stepstore.extraction.source import ModelLike, ModelSource
from stepstore.intervention.edits import Edit, Edits, Scale
from stepstore.intervention.kept_edits import after_kept_edits
from stepstore.intervention.scope import Scope
from stepstore.messages.wording import either, warn
from stepstore.selection.steps import Steps
from stepstore.store.folders.base import Folder
from stepstore.store.folders.locations import Location, open_folder
from stepstore.store.format.catalog import factor_name
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import Run, RunLike, reader_of
from stepstore.store.reading.table import RunTable
from stepstore.tables.reading import TableLike


def model_spec_of(run: RunLike) -> ModelSpec:
    """Find out which model a run was made with.

    Args:
        run: A run or its path.

    Returns:
        A spec that loads the same model. It never trusts remote code, whatever the store says.

    Examples:
        >>> ss.model_spec_of(run).default_name
        'SmolLM2-135M-Instruct'
    """
    model = reader_of(run).model
    return ModelSpec(
        model.id, revision=model.revision, dtype=model.dtype, quantize=model.quantize, adapter=model.adapter
    )


def decoding_of(run: RunLike) -> Decoding:
    """Find out how a run's tokens were chosen.

    Args:
        run: A run or its path.

    Returns:
        Its decoding settings, which you can change with `dataclasses.replace`.

    Examples:
        >>> ss.decoding_of(run).max_new_tokens
        32
    """
    settings = reader_of(run).settings
    stored = {field.name: getattr(settings, field.name) for field in fields(Decoding)}
    is_implied = not (settings.temperature or settings.top_k or settings.top_p)
    return replace(Decoding(**stored), temperature=ImpliedGreedy() if is_implied else settings.temperature)


def decoding_like(run: RunLike, *, generating: bool, exact: bool = False) -> Decoding:
    """Return a run's decoding for a new run. A replay's token limit is only its longest text, which may be short."""
    decoding, settings = decoding_of(run), reader_of(run).settings
    if exact:  # The targets decide where a text ends, and the search has its own beams.
        return replace(decoding, max_new_tokens=None, beams=1, stop=())
    is_too_short = generating and settings.replay and settings.max_new_tokens < DEFAULT_NEW_TOKENS
    return replace(decoding, max_new_tokens=DEFAULT_NEW_TOKENS) if is_too_short else decoding


def model_source(run: RunReader, model: ModelLike | None, tokenizer: Any) -> ModelSource:
    """Return the model that the user gave, or else the one that the run names."""
    spec = model_spec_of(Run(run))
    # An id or path only says where the run's model is now, so it gets the run's own precision and adapter.
    if isinstance(model, str | os.PathLike):
        model = replace(spec, id=model, revision=spec.revision if model == spec.id else None)
    if model is None and not spec.id:
        raise StepstoreError(f"{run} was made with a model that has no id or folder; pass it as model=.")
    model = spec if model is None else model
    if isinstance(model, ModelSpec):
        _check_folders_are_given(run, model)
    return ModelSource(model, tokenizer)


def _check_folders_are_given(run: RunReader, spec: ModelSpec) -> None:
    """An export keeps only the last part of a folder's path, which must not be taken for an id on the Hub."""
    for name in run.attrs.get("local", ()):
        if (place := getattr(spec, name)) == getattr(run.model, name) and not os.path.isdir(place):
            option = either("--model" if name == "id" else "--adapter", "model=ss.ModelSpec(FOLDER, adapter=...)")
            raise StepstoreError(f"{run} is an export, which does not say where {place!r} is; give it as {option}.")


def inputs_like(run: RunReader, source: ModelSource, prompts: TableLike, template: str | None) -> Inputs:
    """Prepare new prompts as those of a run were."""
    settings = run.settings
    table = read_prompts(prompts, template, fallback_template=settings.template)
    options: Any = {"chat": settings.chat, "chat_options": settings.chat_options, "bos": settings.bos}
    return encode(table, source.tokenizer, source.limits, **options)


def given_order(run: RunTable) -> np.ndarray:
    """Return for each selected prompt its place in the list that the user gave."""
    return np.argsort(pd.unique(run.as_given))


def model_folder(run: RunReader, store: Location | None) -> Folder:
    """Return the folder for new runs of a run's model: the run's own, or one of the same name in another store."""
    own = run.folder.parent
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
    order: np.ndarray | None = None,
    *,
    keep_edits: bool = True,
) -> dict[str, Run]:
    """Check each condition's edits, and generate one run for each. `order` is that of `Scope`."""
    from stepstore.extraction.jobs.job import run_job

    if not conditions:
        raise StepstoreError("There is no condition to run; give at least one.")
    scope = Scope.of_job(run, source, inputs, order)
    resolved = [
        after_kept_edits(name, edits, run, scope, inputs, keep=keep_edits) for name, edits in conditions.items()
    ]
    decoding = decoding or decoding_like(Run(run), generating=inputs.completions is None)
    runs = run_job(source, inputs, model_folder(run, store), resolved, decoding, recording, compute, run.attributes)
    return dict(zip(conditions, runs, strict=True))


def sweep(
    run: RunLike,
    conditions: Mapping[str, Edits],
    *,
    prompts: TableLike | None = None,
    template: str | None = None,
    generate: bool = False,
    keep_edits: bool = True,
    model: ModelLike | None = None,
    tokenizer: Any = None,
    store: Location | None = None,
    decoding: Decoding | None = None,
    recording: Recording = TEXT_ONLY,
    compute: Compute = Compute(),
) -> dict[str, Run]:
    """Generate again under several sets of edits, and write one run for each.

    The model is loaded once, and the conditions are batched together. If it is interrupted, the same call resumes.

    Args:
        run: The run whose model, prompts and decoding settings are used.
        conditions: The name of each new run, with its edits. An empty list gives a baseline.
        prompts: New prompts, in place of the run's.
        template: A template for the new prompts. By default the run's is used if they have its columns.
        generate: Generate plainly, even if the run is a replay or an exact search. By default that is done again.
        keep_edits: Whether the run's own edits apply first. An `Apply` among them must be given again in each
            condition, and so must a `Patch` whose donor is not in the run's store. A list that begins with all of the
            run's edits and goes on is taken as it is.
        model: The run's model, if it is loaded already or has moved. Its fingerprint must match the run's.
        tokenizer: The tokenizer, if `model` is a transformers model.
        store: The store to write to. By default the new runs go beside `run`.
        decoding: Decoding settings to use in place of the run's.
        recording: Which activations and logits are stored. By default none are.
        compute: The batch size, workers and other options that change nothing but rounding.

    Returns:
        The new runs, by their names. Those of a selection keep its numbers in the column `original_prompt`.

    Examples:
        >>> conditions = {"plain": [], "no_mlp": ss.Zero(ss.Target("mlp_out", 1))}
        >>> runs = ss.sweep(run.select([0, 1]), conditions, model=model)
        >>> {name: len(each) for name, each in runs.items()}
        {'plain': 2, 'no_mlp': 2}
    """
    reader = reader_of(run)
    source = model_source(reader, model, tokenizer)
    if prompts is not None:
        if reader.settings.exact and not generate:
            raise StepstoreError(f"{reader} is an exact search; use control for new prompts, or pass --generate.")
        inputs, order = inputs_like(reader, source, prompts, template), None
    else:
        replayed = reader.table.decoded == "replay" and not generate
        inputs, order = Inputs.of_run(reader, replayed=replayed), given_order(reader.table)
        if generate and reader.table.decoded != "replay" and not reader.settings.exact:
            warn(f"--generate has no effect, since {reader} is no replay.")
        inputs = replace(inputs, exact=None if generate else reader.settings.exact)
        if template is not None:
            warn("--template has no effect without new --prompts.")
        if replayed:
            warn(
                f"{reader} is a replay, so its texts are replayed again, and edits change only their log-probability; "
                "pass --generate for new texts."
            )
    return write_conditions(
        reader, source, inputs, conditions, store, decoding, recording, compute, order, keep_edits=keep_edits
    )


def intervene(
    run: RunLike,
    edits: Edits,
    *,
    name: str,
    prompts: TableLike | None = None,
    template: str | None = None,
    generate: bool = False,
    keep_edits: bool = True,
    model: ModelLike | None = None,
    tokenizer: Any = None,
    store: Location | None = None,
    decoding: Decoding | None = None,
    recording: Recording = TEXT_ONLY,
    compute: Compute = Compute(),
) -> Run:
    """Generate again with edits, and write the result as a new run.

    Args:
        run: The run whose model, prompts and decoding settings are used.
        edits: One edit or several.
        name: The new run's name.
        prompts: As for `sweep`.
        template: As for `sweep`.
        generate: As for `sweep`.
        keep_edits: As for `sweep`.
        model: As for `sweep`.
        tokenizer: As for `sweep`.
        store: As for `sweep`.
        decoding: As for `sweep`.
        recording: As for `sweep`.
        compute: As for `sweep`.

    Returns:
        The new run.

    Examples:
        >>> unchanged = ss.intervene(run, ss.Scale(ss.Target("attn_out", 1), 1.0), name="times_one", model=model)
        >>> unchanged.table()["completion"].equals(run.table()["completion"])
        True
    """
    return sweep(
        run,
        {name: edits},
        prompts=prompts,
        template=template,
        generate=generate,
        keep_edits=keep_edits,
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
    steps: Steps = "generated",
    seed: int = 0,
) -> dict[str, list[Edit]]:
    """Build the conditions for a `sweep` that scales the best units of a ranking by several factors.

    Args:
        name: The start of every run's name.
        ranking: A ranking, as for `top_units`.
        factors: The factors to scale by.
        top: The sizes of the sets of units.
        controls: Whether to also scale as many of the worst units, and of random ones.
        steps: When the edits apply, as for `Edit`.
        seed: The seed for the random units.

    Returns:
        An unedited baseline, and one condition for each set of units and each factor.

    Examples:
        >>> list(ss.scaling_conditions("s", ss.units(run, site="attn_out", layer=1), [-5], top=[10]))
        ['s_baseline', 's_top10_x-5', 's_smallest10_x-5', 's_random10_x-5']
    """
    conditions: dict[str, list[Edit]] = {f"{name}_baseline": []}
    for k in top:
        for pick in PICKS if controls else PICKS[:1]:
            targets = top_units(ranking, k, pick=pick, seed=seed)
            conditions |= {factor_name(f"{name}_{pick}{k}", x): [Scale(targets, x, steps=steps)] for x in factors}
    return conditions
