"""What a new run inherits from a stored one: its model, its decoding, the form of its prompts, and its folder."""

import os
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd

from stepstore.arguments.checks import require_choice
from stepstore.errors import StepstoreError
from stepstore.extraction.options import DEFAULT_NEW_TOKENS, Decoding, ModelSpec
from stepstore.extraction.prompts.inputs import Inputs
from stepstore.extraction.prompts.reading import read_prompts
from stepstore.extraction.prompts.tokenizing import encode
from stepstore.extraction.source import ModelLike, ModelSource
from stepstore.store.folders.base import Folder
from stepstore.store.folders.locations import Location, open_folder
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import Run, RunLike, reader_of
from stepstore.store.reading.table import RunTable
from stepstore.tables.reading import TableLike

Changes = Mapping[str, Any]
"""New values for some fields of a run's `ModelSpec` or `Decoding`. The other fields stay as in the run."""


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
        Its decoding settings, which you can change with `dataclasses.replace`. Greedy decoding has the default
        temperature of None, so that adding `top_k` or `top_p` makes it sample.

    Examples:
        >>> ss.decoding_of(run).max_new_tokens
        32
    """
    settings = reader_of(run).settings
    stored = {field.name: getattr(settings, field.name) for field in fields(Decoding)}
    if not (settings.temperature or settings.top_k or settings.top_p):
        stored["temperature"] = None
    return Decoding(**stored)


def decoding_like(
    run: RunLike, given: Decoding | Changes | None = None, *, generating: bool, exact: bool = False
) -> Decoding:
    """Return the decoding that the user gave, or else the run's own with the user's changes."""
    if isinstance(given, Decoding):
        return given
    changes = _checked(given or {}, Decoding)
    decoding = decoding_of(run)
    settings = reader_of(run).settings
    if exact:  # The targets decide where a text ends, and the search has its own beams.
        decoding = replace(decoding, max_new_tokens=None, beams=1, stop=())
    elif generating and settings.replay:  # A replay's token limit is only its longest text, which may be short.
        decoding = replace(decoding, max_new_tokens=max(settings.max_new_tokens, DEFAULT_NEW_TOKENS))
    if not settings.temperature and changes.keys() & {"top_k", "top_p"}:
        changes = {"temperature": None, **changes}  # Whoever sets those wants to sample.
    return replace(decoding, **changes)


def model_source(run: RunReader, model: ModelLike | Changes | None, tokenizer: Any) -> ModelSource:
    """Return the model that the user gave, or else the run's own with the user's changes."""
    # An id or path only says where the run's model is now, so it gets the run's own precision and adapter.
    if isinstance(model, str | os.PathLike):
        model = {"id": model}
    if model is None or isinstance(model, Mapping):
        model = _changed_spec(run, _checked(model or {}, ModelSpec))
    if isinstance(model, ModelSpec):
        _check_folders_are_given(run, model)
    return ModelSource(model, tokenizer)


def _checked(changes: Changes, record: type) -> Changes:
    for name in changes:
        require_choice(f"field of {record.__name__}:", name, [field.name for field in fields(record)])
    return changes


def _changed_spec(run: RunReader, changes: Changes) -> ModelSpec:
    spec = model_spec_of(Run(run))
    if changes.get("id", spec.id) != spec.id:
        spec = replace(spec, revision=None)
    spec = replace(spec, **changes)
    if not spec.id:
        raise StepstoreError(f"{run} was made with a model that has no id or folder; pass it as `model=`.")
    return spec


def _check_folders_are_given(run: RunReader, spec: ModelSpec) -> None:
    """An export keeps only the last part of a folder's path, which must not be taken for an id on the Hub."""
    for name in run.attrs.get("local", ()):
        place = getattr(spec, name)
        if place == getattr(run.model, name) and not os.path.isdir(place):
            raise StepstoreError(
                f"{run} is an export, which does not say where {place!r} is; give it as `ModelSpec.{name}`."
            )


def inputs_like(run: RunReader, source: ModelSource, prompts: TableLike, template: str | None) -> Inputs:
    """Prepare new prompts as those of a run were."""
    settings = run.settings
    table = read_prompts(prompts, template, fallback_template=settings.template)
    return encode(
        table, source.tokenizer, source.limits, chat=settings.chat, chat_options=settings.chat_options, bos=settings.bos
    )


def given_order(run: RunTable) -> np.ndarray:
    """Return for each selected prompt its place in the list that the user gave."""
    return np.argsort(pd.unique(run.as_given))


def model_folder(run: RunReader, store: Location | None) -> Folder:
    """Return the folder for new runs of a run's model: the run's own, or one of the same name in another store."""
    own = run.folder.parent
    return own if store is None else open_folder(store) / own.name
