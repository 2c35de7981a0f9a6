"""What a new run inherits from a stored one: its model, its decoding, the form of its prompts, and its folder."""

import os
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd

from stepstore.errors import StepstoreError
from stepstore.extraction.options import (
    DEFAULT_NEW_TOKENS,
    Decoding,
    ImpliedGreedy,
    ModelSpec,
)
from stepstore.extraction.prompts.inputs import Inputs
from stepstore.extraction.prompts.reading import read_prompts
from stepstore.extraction.prompts.tokenizing import encode
from stepstore.extraction.source import ModelLike, ModelSource
from stepstore.messages.wording import either
from stepstore.store.folders.base import Folder
from stepstore.store.folders.locations import Location, open_folder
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
