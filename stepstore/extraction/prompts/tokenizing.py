"""Turning prompts into token ids, with the chat template, the repeats, and any completions to replay."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stepstore.columns import COLUMN_PREFIX
from stepstore.errors import StepstoreError, first_line
from stepstore.extraction.prompts.reading import Messages, Prompts, as_text
from stepstore.store.reading.reader import RunReader
from stepstore.store.writing.run_writer import RunInputs

# No tokenizer averages this many characters a token, so a longer prompt is refused without tokenising it.
_MOST_CHARACTERS_PER_TOKEN = 100


@dataclass(frozen=True)
class Inputs:
    """A run's prompts as token ids, with one entry for each repeat."""

    ids: Sequence[np.ndarray]
    per_prompt: dict[str, np.ndarray]
    """The arrays `prompt_text` and `repeat`, and the user's columns."""
    template: str | None
    chat: bool
    """Whether the ids were made with the chat template."""
    replay: str | None = None
    """The column that `completions` came from."""
    replay_end: bool | None = None
    """Whether a replayed completion is closed with an end token. It is None without a replay."""
    completions: Sequence[list[int]] | None = None
    """In a replay, the token ids to record for each prompt."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def longest(self) -> int:
        return max(map(len, self.ids))

    def digest(self) -> str:
        """Hash the prompts' texts and columns. The ids are left out, since some chat templates contain today's date."""
        hashed = hashlib.sha256()
        for name in sorted(self.per_prompt):
            hashed.update(json.dumps([name, self.per_prompt[name].tolist()]).encode())
        return hashed.hexdigest()

    def closed_by(self, end_tokens: Sequence[int]) -> "Inputs":
        """Append an end token to each replayed completion that lacks one, if `replay_end` asks for that."""
        if self.completions is None or not self.replay_end:
            return self
        if not end_tokens:
            raise StepstoreError("The model has no end token to close a replay with; pass --no-replay-end.")
        closed = [ids if ids and ids[-1] in end_tokens else [*ids, end_tokens[0]] for ids in self.completions]
        return replace(self, completions=closed)

    def for_store(self) -> RunInputs:
        longest = self.longest

        def padded(prompts: slice) -> np.ndarray:
            return np.stack([np.pad(ids, (0, longest - len(ids)), constant_values=-1) for ids in self.ids[prompts]])

        return RunInputs({**self.per_prompt, "n_input": np.array([len(ids) for ids in self.ids], np.int32)}, padded)

    @classmethod
    def of_run(cls, run: RunReader) -> "Inputs":
        """Read the selected prompts of a stored run, exactly as its model saw them."""
        settings = run.settings
        completions = [row.tolist() for row in run.read_steps("token")] if settings.replay else None
        ids = [row[row >= 0] for row in run.read("input_ids")]
        return cls(
            ids, run.read_given(), settings.template, settings.chat, settings.replay, settings.replay_end, completions
        )


@dataclass(frozen=True)
class Limits:
    """What input a model can take."""

    context: int | None
    """The most positions that the model can take."""
    vocabulary: int


def encode(
    prompts: Prompts,
    tokenizer: Any,
    limits: Limits,
    chat: bool | None = None,
    repeats: int = 1,
    replay: str | None = None,
    replay_end: bool = True,
) -> Inputs:
    """Tokenise the prompts, and check that the model can take them. The options are those of `extract`."""
    has_template = getattr(tokenizer, "chat_template", None) is not None
    if chat and not has_template:
        raise StepstoreError("The model's tokenizer has no chat template; leave out --chat.")
    chat = has_template if chat is None else chat
    ids = [
        _prompt_ids(content, tokenizer, chat, limits, prompts.table.where(index))
        for index, content in enumerate(prompts.contents)
    ]
    source = np.repeat(np.arange(len(ids)), repeats)
    columns = {"prompt_text": prompts.texts} | {COLUMN_PREFIX + name: v for name, v in prompts.columns.items()}
    per_prompt = {name: values[source] for name, values in columns.items()}
    per_prompt["repeat"] = _occurrences(ids[i].tobytes() for i in source)
    completions = _completions(prompts, replay, tokenizer, limits, replay_end) if replay else None
    return Inputs(
        [ids[i] for i in source],
        per_prompt,
        prompts.template,
        chat,
        replay,
        replay_end if replay else None,
        completions and [completions[i] for i in source],
    )


def _occurrences(keys: Iterable[bytes]) -> np.ndarray:
    """Count for each key how often it has occurred before."""
    seen: Counter[bytes] = Counter()
    counts = []
    for key in keys:
        counts.append(seen[key])
        seen[key] += 1
    return np.array(counts, np.int32)


def _prompt_ids(content: str | Messages, tokenizer: Any, chat: bool, limits: Limits, where: str) -> np.ndarray:
    if chat:
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        try:
            content = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # A chat template is a program, and may raise any error.
            raise StepstoreError(f"{where}, is refused by the chat template ({first_line(error)}); mend it.") from error
    if not isinstance(content, str):
        raise StepstoreError(f"{where}, has messages, which need a chat template; use a 'prompt' column of text.")
    # A chat template writes its own start token.
    ids = _tokenize(content, tokenizer, limits, where, add_special_tokens=not chat)
    if not ids:
        raise StepstoreError(f"{where}, gives no tokens; fill it in or remove the row.")
    return np.array(ids, np.int32)


def _tokenize(text: str, tokenizer: Any, limits: Limits, where: str, *, add_special_tokens: bool) -> list[int]:
    if limits.context and len(text) > _MOST_CHARACTERS_PER_TOKEN * limits.context:
        size = f"{len(text):,} characters"
    else:
        ids = tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        if not limits.context or len(ids) <= limits.context:
            return _in_vocabulary(ids, limits, where)
        size = f"{len(ids):,} tokens"
    raise StepstoreError(f"{where}, is too long: {size}, and the model takes {limits.context:,} tokens; shorten it.")


def _in_vocabulary(ids: list[int], limits: Limits, where: str) -> list[int]:
    if outside := [token for token in ids if not 0 <= token < limits.vocabulary]:
        raise StepstoreError(
            f"{where}, has the token id {outside[0]}, and the model knows 0 to {limits.vocabulary - 1}; "
            "use the model's own tokenizer."
        )
    return ids


def _completions(prompts: Prompts, column: str, tokenizer: Any, limits: Limits, closed: bool) -> list[list[int]]:
    table = prompts.table
    values = table.column(column)
    as_ids = [_token_list(value) for value in values]
    is_ids = all(ids is not None for ids in as_ids)
    completions = []
    for index, (value, ids) in enumerate(zip(values, as_ids, strict=True)):
        where = table.where(index)
        if ids is not None and (is_ids or not isinstance(value, str)):
            completions.append(_in_vocabulary(ids, limits, where))
        elif value is None or isinstance(value, list | dict):
            raise StepstoreError(f"{where}, has no text or list of token ids in {column!r}; give one completion.")
        else:
            completions.append(_tokenize(as_text(value), tokenizer, limits, where, add_special_tokens=False))
        if not completions[-1] and not closed:
            raise StepstoreError(f"{where}, has an empty {column!r}; fill it in, or leave out --no-replay-end.")
    return completions


def _token_list(value: Any) -> list[int] | None:
    """Return a cell as token ids if it is a list of integers, or such a list written as JSON."""
    try:
        parsed = json.loads(as_text(value))
    except ValueError:
        return None
    return parsed if isinstance(parsed, list) and all(type(token) is int for token in parsed) else None
