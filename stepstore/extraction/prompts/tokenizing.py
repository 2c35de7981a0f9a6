"""The one place that builds what the model sees, for extraction, replay and fine-tuning."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from stepstore.columns import COLUMN_PREFIX
from stepstore.errors import StepstoreError
from stepstore.extraction.prompts.chat import ChatFormat
from stepstore.extraction.prompts.conversations import is_ids, only_answer, parsed, row_options
from stepstore.extraction.prompts.inputs import Inputs, Limits, Shaping
from stepstore.extraction.prompts.reading import Prompts, as_text, text_column
from stepstore.extraction.prompts.row_encoder import RowEncoder
from stepstore.messages import warn
from stepstore.reasoning import find_marks
from stepstore.store.format.attributes import Json
from stepstore.tables.table import Table


def encode(
    prompts: Prompts,
    tokenizer: Any,
    limits: Limits,
    *,
    chat: bool | None = None,
    chat_options: Mapping[str, Any] | None = None,
    bos: bool | None = None,
    repeats: int = 1,
    replay: str | None = None,
    replay_end: bool = True,
) -> Inputs:
    """Tokenise the prompts, and check that the model can take them. The options are those of `extract`."""
    table, of_rows = prompts.table, row_options(prompts.table)
    chat_format = _chat_format(tokenizer, chat, chat_options or {}, of_rows, prompts)
    encoder = RowEncoder(tokenizer, limits, chat_format, bos, replay_end)
    given = _completions(table, replay) if replay else [None] * len(of_rows)
    rows = zip(prompts.contents, of_rows, given, map(table.where, itertools.count()), strict=False)
    ids, completions = zip(*itertools.starmap(encoder.encode, rows), strict=True)
    encoder.report()
    if replay and not replay_end and not all(completions):
        where = table.where(completions.index([]))
        raise StepstoreError(f"{where}, has an empty {replay!r}; fill it in, or leave out --no-replay-end.")
    if not replay and not replay_end:
        warn("--no-replay-end has no effect, since nothing is replayed.")
    _check_unused_ids(prompts, ids, replay)

    texts = np.array([encoder.text_of(content) for content in prompts.contents], object)
    source = np.repeat(np.arange(len(ids)), repeats)
    columns = {"prompt_text": texts} | {COLUMN_PREFIX + name: values for name, values in prompts.columns.items()}
    per_prompt = {name: values[source] for name, values in columns.items()}
    per_prompt["repeat"] = _occurrences(ids[i].tobytes() for i in source)
    replayed = (text if isinstance(text, str) else encoder.decode(text) for text in given if text)
    telling = [chat_format.source if chat_format else "", *tokenizer.get_added_vocab()]
    shaping = Shaping(
        template=prompts.template,
        chat=chat_format is not None,
        chat_options=chat_format.options if chat_format else {},
        chat_template=chat_format.digest if chat_format else None,
        bos=bos,
        reasoning=find_marks(itertools.chain(replayed, telling, texts)),
        replay=replay,
        replay_end=replay_end if replay else None,
    )
    completed = [completions[i] for i in source] if replay else None
    return Inputs([ids[i] for i in source], per_prompt, shaping, completed, encoder.end_tokens)


def _chat_format(
    tokenizer: Any, chat: bool | None, options: Mapping[str, Any], of_rows: list[Json], prompts: Prompts
) -> ChatFormat | None:
    has_template = getattr(tokenizer, "chat_template", None) is not None
    if chat and not has_template:
        raise StepstoreError("The model's tokenizer has no chat template; leave out --chat.")
    is_chat = has_template and chat is not False
    idle = [each for content, each in zip(prompts.contents, of_rows, strict=True) if not is_chat or is_ids(content)]
    if names := [name for each in idle for name in (*options, *each)]:
        warn(f"{names[0]!r} has no effect on prompts that do not go through a chat template.")
    return ChatFormat(tokenizer, options, of_rows) if is_chat else None


def _completions(table: Table, column: str) -> list[str | list[int]]:
    """Return each row's completion. Text that reads as a JSON list is taken for ids only if every row's does."""
    values = list(map(only_answer, text_column(table, column)))
    if all(is_ids(parsed(value)) for value in values):
        if isinstance(values[0], str) and not re.search("id|token", column.lower()):
            warn(f"The texts in {column!r} are taken for lists of token ids. If that is right, put ids in its name.")
        return list(map(parsed, values))
    for index, value in enumerate(values):
        if not is_ids(value) and (value is None or isinstance(value, list | dict)):
            raise StepstoreError(
                f"{table.where(index)}, has no text or list of token ids in {column!r}; give one completion."
            )
    return [value if is_ids(value) else as_text(value) for value in values]


def _check_unused_ids(prompts: Prompts, ids: Iterable[np.ndarray], replay: str | None) -> None:
    table = prompts.table
    if (name := table.spelling("input_ids")) in prompts.columns and name != table.spelling(replay or ""):
        for index, (given, own) in enumerate(zip(table.column("input_ids"), ids, strict=True)):
            if parsed(given) != own.tolist():
                warn(f"{table.where(index)}, has other input_ids than its text gives; to use them, drop the text.")
                return


def _occurrences(keys: Iterable[bytes]) -> np.ndarray:
    """Count for each key how often it has occurred before."""
    seen: Counter[bytes] = Counter()
    counts = []
    for key in keys:
        counts.append(seen[key])
        seen[key] += 1
    return np.array(counts, np.int32)
