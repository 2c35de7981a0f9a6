"""The one place that builds what the model sees, for extraction, replay and fine-tuning."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.extraction.prompts.chat import ChatFormat
from stepstore.extraction.prompts.chat_columns import unshowable
from stepstore.extraction.prompts.completions import read_completions
from stepstore.extraction.prompts.conversations import is_ids
from stepstore.extraction.prompts.inputs import Inputs, Limits, Shaping
from stepstore.extraction.prompts.reading import Prompts
from stepstore.extraction.prompts.row_encoder import RowEncoder
from stepstore.extraction.prompts.vocabulary import special_tokens
from stepstore.messages.notes import warn
from stepstore.selection.columns import COLUMN_PREFIX
from stepstore.text.reasoning import find_marks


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
    table, chat_format = prompts.table, _chat_format(tokenizer, chat, chat_options or {}, prompts)
    encoder = RowEncoder(tokenizer, limits, chat_format, bos, replay_end)
    given = read_completions(table, replay) if replay else []
    wheres = map(table.where, itertools.count())
    rows = zip(prompts.contents, prompts.options, given or itertools.repeat(None), wheres, strict=False)
    ids, completions = zip(*itertools.starmap(encoder.encode, rows), strict=True)
    encoder.report()
    for index, each in enumerate(given):
        if not completions[index] and (each.cut_off_by or not replay_end):
            remedy = (
                "it was cut off, so remove the row"
                if each.cut_off_by
                else "fill it in, or leave out `replay_end=False`"
            )
            raise StepstoreError(f"{table.where(index)}, has an empty {replay!r}; {remedy}.")
    if not replay and not replay_end:
        warn("`replay_end=False` has no effect, since nothing is replayed.")
    if table.spelling(replay or "") != table.spelling("input_ids"):
        _check_given_ids(prompts, ids)

    texts = np.array([encoder.text_of(content) for content in prompts.contents], object)
    source = np.repeat(np.arange(len(ids)), repeats)
    columns = {"prompt_text": texts} | {COLUMN_PREFIX + name: values for name, values in prompts.columns.items()}
    per_prompt = {name: values[source] for name, values in columns.items()}
    per_prompt["repeat"] = _occurrences(ids[i].tobytes() for i in source)
    replayed = (encoder.text_of(each.content) for each in given)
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
    cut_off = {prompt: reason for prompt, row in enumerate(source) if given and (reason := given[row].cut_off_by)}
    return Inputs([ids[i] for i in source], per_prompt, shaping, completed, encoder.end_tokens, cut_off=cut_off)


def _chat_format(tokenizer: Any, chat: bool | None, options: Mapping[str, Any], prompts: Prompts) -> ChatFormat | None:
    """Return the chat template if it applies. Refuse a column that is meant for the model, and would not reach it."""
    has_template = getattr(tokenizer, "chat_template", None) is not None
    if chat and not has_template:
        raise StepstoreError("The model's tokenizer has no chat template; leave out `chat=True`.")
    is_chat, source = has_template and chat is not False, prompts.table.source
    rows = list(zip(prompts.contents, prompts.options, strict=True))
    of_texts = [each for content, each in rows if not is_ids(content)]
    system_column = prompts.system_column if of_texts else None
    if not is_chat and (system_column or any("tools" in each for each in of_texts)):
        raise unshowable(source, system_column or "tools", "which needs a chat template")
    idle = [each for content, each in rows if not is_chat or is_ids(content)]
    if name := next((name for each in idle for name in (*options, *each)), None):
        warn(f"{name!r} has no effect on prompts that do not go through a chat template.")
    if not is_chat:
        return None
    if chat is None:
        _refuse_rendered_prompts(prompts, tokenizer)
    chat_format = ChatFormat(tokenizer, options, of_texts)
    if system_column and not chat_format.shows_system_prompt:
        raise unshowable(source, system_column, "and the model's chat template takes no system prompt")
    return chat_format


def _refuse_rendered_prompts(prompts: Prompts, tokenizer: Any) -> None:
    special = tuple(text for text in special_tokens(tokenizer).values() if text != tokenizer.unk_token)
    for index, content in enumerate(prompts.contents):
        if isinstance(content, str) and content.lstrip().startswith(special):
            raise StepstoreError(
                f"{prompts.table.where(index)}, starts with a special token, as if it had the chat template already; "
                "pass `chat=False` if it has, and else `chat=True`."
            )


def _check_given_ids(prompts: Prompts, ids: Iterable[np.ndarray]) -> None:
    for index, (given, own) in enumerate(zip(prompts.given_ids or (), ids, strict=False)):
        if given != own.tolist():
            raise StepstoreError(
                f"{prompts.table.where(index)}, has other input_ids than its text gives; rename the text's column to "
                "use the ids, or that of the ids to use the text."
            )


def _occurrences(keys: Iterable[bytes]) -> np.ndarray:
    """Count for each key how often it has occurred before."""
    seen: Counter[bytes] = Counter()
    counts = []
    for key in keys:
        counts.append(seen[key])
        seen[key] += 1
    return np.array(counts, np.int32)
