"""`extract` and `estimate`."""

from typing import Any

from stepstore.extraction.jobs.plan import Condition, Estimate, Plan
from stepstore.extraction.options import Compute, Decoding, Recording
from stepstore.extraction.prompts.reading import read_prompts
from stepstore.extraction.prompts.tokenizing import encode
from stepstore.extraction.source import ModelLike, ModelSource
from stepstore.store.folders.locations import Location, open_folder
from stepstore.store.format import catalog
from stepstore.store.reading.run import Run
from stepstore.tables import TableLike


def extract(
    prompts: TableLike,
    store: Location,
    *,
    model: ModelLike,
    tokenizer: Any = None,
    model_name: str | None = None,
    run: str = "main",
    template: str | None = None,
    chat: bool | None = None,
    limit: int | None = None,
    repeats: int = 1,
    replay: str | None = None,
    replay_end: bool = True,
    decoding: Decoding = Decoding(),
    recording: Recording = Recording(),
    compute: Compute = Compute(),
) -> Run:
    """Generate for every prompt and record each step in `STORE/MODEL_NAME/RUN`. The same call resumes.

    Args:
        prompts: A file, a DataFrame, or strings or dicts, with a column `prompt` or `messages` or those of `template`.
        store: A folder or an s3:// URL.
        model: An id, a folder, a `ModelSpec`, a `LoadedModel`, or a transformers model together with `tokenizer`.
        model_name: By default the last part of the model's id.
        template: Text with columns in braces, such as `"Shorten: {text}"`.
        chat: Whether to use the chat template. By default, if the tokenizer has one.
        limit: Use only the first rows.
        repeats: Generations for each prompt, stored next to each other.
        replay: A column of completions, as text or token ids, to record in place of generating.
        replay_end: Close each replayed completion with an end token.
    """
    table = read_prompts(prompts, template, limit, repeats)
    source = ModelSource(model, tokenizer)
    inputs = encode(table, source.tokenizer, source.limits, chat, repeats, replay, replay_end)
    model_name = source.default_name if model_name is None else model_name
    catalog.check_name("model (--model-name)", model_name)
    from stepstore.extraction.jobs.job import run_job

    return run_job(source, inputs, open_folder(store) / model_name, [Condition(run)], decoding, recording, compute)[0]


def estimate(
    prompts: TableLike,
    *,
    model: ModelLike,
    tokenizer: Any = None,
    template: str | None = None,
    chat: bool | None = None,
    limit: int | None = None,
    repeats: int = 1,
    replay: str | None = None,
    replay_end: bool = True,
    decoding: Decoding = Decoding(),
    recording: Recording = Recording(),
    compute: Compute = Compute(),
) -> Estimate:
    """The size and file count of the same `extract` call. Loads no weights and writes nothing."""
    table = read_prompts(prompts, template, limit, repeats)
    source = ModelSource(model, tokenizer)
    inputs = encode(table, source.tokenizer, source.limits, chat, repeats, replay, replay_end)
    return Plan(source.outline, source.limits.context, inputs, decoding, recording).estimate(compute.batch_size or 64)
