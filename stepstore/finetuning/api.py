"""`finetune`: the pairs, the settings and the folder of a LoRA adapter. Only `lora` imports torch."""

import hashlib
import json
import math
from dataclasses import asdict
from pathlib import Path

from stepstore.analysis.results.json_files import loading_json, save_json
from stepstore.analysis.text.metrics import parse_references
from stepstore.columns import fold
from stepstore.errors import StepstoreError, require_positive
from stepstore.extraction.options import ModelSpec, as_spec
from stepstore.extraction.prompts.reading import as_text, filled_column, read_prompts
from stepstore.extraction.prompts.tokenizing import Inputs, encode
from stepstore.extraction.source import ModelSource
from stepstore.finetuning.options import Training
from stepstore.store.folders.drafts import local_path, require_own_folder
from stepstore.store.folders.local import LocalFolder
from stepstore.store.folders.locations import Location
from stepstore.store.writing.claims import claim
from stepstore.tables import TableLike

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
    limit: int | None = None,
    training: Training = Training(),
    checkpoint_steps: int = 20,
    progress: bool = True,
) -> Path:
    """Train a LoRA adapter, with loss on the completions and their end token only. The same call resumes.

    Returns the folder `out`, which `ModelSpec(adapter=...)` and peft load. Its `losses.csv` has each step's loss.

    Args:
        pairs: Prompts as for `extract`, with a column of completions.
        model: An id, a folder or a `ModelSpec`. With `quantize="4bit"` this is QLoRA.
        completion: The column; by default `completion` or else `reference`. Of several references, the first is used.
        checkpoint_steps: Save the state after every so many steps.
    """
    require_positive(checkpoint_steps=checkpoint_steps)
    folder, spec = local_path(out), as_spec(model)
    if spec.adapter is not None:
        raise StepstoreError("finetune trains a new adapter; give the model without one.")
    require_own_folder(folder, _SETTINGS)
    source = ModelSource(spec)
    inputs = _read_pairs(pairs, source, completion, template, chat, limit)
    texts = json.dumps([inputs.per_prompt["prompt_text"].tolist(), inputs.completions, inputs.chat])
    settings = {
        **asdict(training),
        "model": spec.id,
        "revision": spec.revision,
        "dtype": spec.dtype,
        "quantize": spec.quantize,
        "pairs": hashlib.sha256(texts.encode()).hexdigest(),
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
    chat: bool | None,
    limit: int | None,
) -> Inputs:
    """Tokenised as a replay is, so that the adapter learns from the ids that extraction will give it."""
    prompts = read_prompts(pairs, template, limit)
    table = prompts.table
    column = column or table.spelling("completion") or table.spelling("reference")
    if column is None:
        raise StepstoreError(f"{table.source} has no column 'completion'; name the one to learn in --completion.")
    for record, value in zip(table.records, filled_column(table, column), strict=True):
        if fold(column) == "reference" or not isinstance(value, str):  # other text may be JSON that is to be learnt
            record[table.spelling(column) or column] = parse_references(as_text(value))[0]
    inputs = encode(prompts, source.tokenizer, source.limits, chat, replay=column)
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
    if (folder / _CHECKPOINT).exists() or (folder / _WRITTEN_LAST).exists():
        with loading_json(folder / _SETTINGS, "training") as saved:
            changed = [name for name, value in settings.items() if saved[name] != value]
        if changed:
            raise StepstoreError(
                f"{folder} was trained with other settings ({', '.join(changed)}); repeat them, or change --out."
            )
