"""The public function `finetune`, which reads the pairs and looks after the adapter's folder."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stepstore.analysis.results.json_files import loading_json, save_json
from stepstore.analysis.text.metrics import parse_references
from stepstore.arguments.checks import require_positive
from stepstore.errors import StepstoreError
from stepstore.extraction.options import ModelSpec, as_spec
from stepstore.extraction.prompts.conversations import is_ids, is_list_of
from stepstore.extraction.prompts.inputs import Inputs
from stepstore.extraction.prompts.reading import read_prompts
from stepstore.extraction.prompts.tokenizing import encode
from stepstore.extraction.source import ModelSource, files_digest
from stepstore.finetuning.options import Training
from stepstore.selection.cells import as_text
from stepstore.selection.columns import fold
from stepstore.store.folders.drafts import local_path, require_own_folder
from stepstore.store.folders.local import LocalFolder
from stepstore.store.folders.locations import Location
from stepstore.store.writing.claims import claim
from stepstore.tables.reading import TableLike

_SETTINGS = "training.json"
_CHECKPOINT = "checkpoint.pt"
_WRITTEN_LAST = "adapter_config.json"


def finetune(
    pairs: TableLike,
    out: Location,
    *,
    model: Location | ModelSpec,
    completion: str | None = None,
    template: str | None = None,
    chat: bool | None = None,
    chat_options: Mapping[str, Any] | None = None,
    bos: bool | None = None,
    limit: int | None = None,
    training: Training = Training(),
    checkpoint_steps: int = 20,
    progress: bool = True,
) -> Path:
    """Train a LoRA adapter on prompts and their completions. If it is interrupted, the same call resumes.

    The loss covers only the completions and their end token.

    Args:
        pairs: Prompts as for `extract`, with a column of completions.
        out: The folder to write the adapter to.
        model: A Hub id, a folder or a `ModelSpec`. With `quantize="4bit"`, the training is QLoRA.
        completion: The column of completions. The default is `completion`, or else `reference`. If a cell lists several
            references, the first is used.
        template: As for `extract`.
        chat: As for `extract`.
        chat_options: As for `extract`.
        bos: As for `extract`.
        limit: As for `extract`.
        training: The learning rate, the rank and other settings.
        checkpoint_steps: The number of optimiser steps between two checkpoints.
        progress: Whether to show a progress bar.

    Returns:
        The folder, which `ModelSpec(adapter=...)` and peft can load. Its `losses.csv` has the loss of each step.

    Examples:
        >>> pairs = [{"prompt": "Describe snow.", "completion": "Cold and white."}]
        >>> folder = ss.finetune(pairs, "adapter", model="HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> (folder / "adapter_model.safetensors").exists()
        True
    """
    require_positive(checkpoint_steps=checkpoint_steps)
    folder, spec = local_path(out), as_spec(model)
    if spec.adapter is not None:
        raise StepstoreError("finetune trains a new adapter; give the model without one.")
    require_own_folder(folder, _SETTINGS)
    source = ModelSource(spec)
    inputs = _read_pairs(pairs, source, completion, template, limit, chat=chat, chat_options=chat_options, bos=bos)
    from stepstore.extraction.model.loading import cached_commit

    texts = json.dumps([inputs.per_prompt["prompt_text"].tolist(), inputs.completions, inputs.shaping.chat])
    settings = {
        **asdict(training),
        "model": spec.id,
        "revision": spec.revision,
        "weights": files_digest(spec.id) or cached_commit(spec),
        "dtype": spec.dtype,
        "quantize": spec.quantize,
        "pairs": hashlib.sha256(texts.encode()).hexdigest(),
        "ids": inputs.ids_digest(),
    }
    with claim(LocalFolder(folder), ".claim"):
        _require_same(folder, settings)
        if not (folder / _WRITTEN_LAST).exists():
            from stepstore.finetuning.lora import Trainer

            trainer = Trainer(spec, source.tokenizer, inputs, **asdict(training))
            save_json(folder / _SETTINGS, "training", settings)
            trainer.train(folder, folder / _CHECKPOINT, checkpoint_steps, progress)
    return folder


def _read_pairs(
    pairs: TableLike,
    source: ModelSource,
    column: str | None,
    template: str | None,
    limit: int | None,
    **options: Any,
) -> Inputs:
    """Tokenise the pairs as a replay would, so that the adapter learns from the ids that extraction will give it."""
    prompts = read_prompts(pairs, template, limit, is_for_a_run=False)
    table = prompts.table
    column = column or table.spelling("completion") or table.spelling("reference")
    if column is None:
        raise StepstoreError(f"{table.source} has no column 'completion'; name the one to learn in `completion=`.")
    for record, value in zip(table.records, table.filled_column(column), strict=True):
        # Only references are lists of alternatives. In another column, JSON text may be what is to be learnt.
        if fold(column) == "reference" or not (isinstance(value, str) or is_list_of(dict, value) or is_ids(value)):
            record[table.spelling(column) or column] = parse_references(as_text(value))[0]
    inputs = encode(prompts, source.tokenizer, source.limits, replay=column, **options)
    for index, (ids, completion) in enumerate(zip(inputs.ids, inputs.completions or (), strict=True)):
        if not completion:
            raise StepstoreError(f"{table.where(index)}, has an empty {column!r}; fill it in or remove the row.")
        if (length := len(ids) + len(completion)) > (source.limits.context or math.inf):
            raise StepstoreError(
                f"{table.where(index)}, is too long: {length:,} tokens with its completion, and the model takes "
                f"{source.limits.context:,}; shorten it."
            )
    return inputs


def _require_same(folder: Path, settings: dict[str, object]) -> None:
    """Refuse to resume a training that was begun with other settings."""
    if (folder / _CHECKPOINT).exists() or (folder / _WRITTEN_LAST).exists():
        with loading_json(folder / _SETTINGS, "training") as saved:
            changed = [name for name, value in settings.items() if saved.get(name, value) != value]
        if changed:
            raise StepstoreError(
                f"{folder} was trained with other settings ({', '.join(changed)}); repeat them, or change `out=`."
            )
