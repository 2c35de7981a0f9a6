"""The one place that builds what the model sees, for extraction, replay and fine-tuning."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

import numpy as np

from stepstore.columns import COLUMN_PREFIX
from stepstore.errors import StepstoreError
from stepstore.extraction.prompts.chat import ChatFormat
from stepstore.extraction.prompts.conversations import is_list_of, parsed, row_options
from stepstore.extraction.prompts.inputs import Inputs, Limits, Shaping
from stepstore.extraction.prompts.reading import Content, Prompts, as_text
from stepstore.messages import warn
from stepstore.reasoning import MARKS, find_marks
from stepstore.store.format.attributes import Json
from stepstore.tables.table import Table

# No tokenizer averages this many characters a token, so a longer prompt is refused without tokenising it.
_MOST_CHARACTERS_PER_TOKEN = 100
_TRAILING_SPACE = "ends in a space, which most tokenizers expect at the start of the next word; move it there"
_SHARED_TOKEN = "has a token that spans the end of its prompt and the start of its completion; it counts as step 0"
_NO_SHARED_TOKEN = "would be a single token together with its completion, so the two are tokenised apart"
_RENDERED = "starts with a special token, and gets the chat template too; if it has that already, pass --no-chat"
_UNANSWERABLE = "cannot be answered through the chat template, so its completion is appended to the prompt as it is"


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
    encoder = _Encoder(tokenizer, limits, chat_format, bos, replay_end)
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
    idle = [each for content, each in zip(prompts.contents, of_rows, strict=True) if not is_chat or _is_ids(content)]
    if names := [name for each in idle for name in (*options, *each)]:
        warn(f"{names[0]!r} has no effect on prompts that do not go through a chat template.")
    return ChatFormat(tokenizer, options, of_rows) if is_chat else None


def _is_ids(content: Any) -> TypeGuard[list[int]]:
    return is_list_of(int, content)


def _completions(table: Table, column: str) -> list[str | list[int]]:
    """Return each row's completion. Text that reads as a JSON list is taken for ids only if every row's does."""
    values = table.column(column)
    if all(_is_ids(parsed(value)) for value in values):
        return list(map(parsed, values))
    for index, value in enumerate(values):
        if not _is_ids(value) and (value is None or isinstance(value, list | dict)):
            raise StepstoreError(
                f"{table.where(index)}, has no text or list of token ids in {column!r}; give one completion."
            )
    return [value if _is_ids(value) else as_text(value) for value in values]


def _check_unused_ids(prompts: Prompts, ids: Iterable[np.ndarray], replay: str | None) -> None:
    table = prompts.table
    if (name := table.spelling("input_ids")) in prompts.columns and name != table.spelling(replay or ""):
        for index, (given, own) in enumerate(zip(table.column("input_ids"), ids, strict=True)):
            if parsed(given) != own.tolist():
                return warn(
                    f"{table.where(index)}, has other input_ids than its text gives; to use them, drop the text."
                )
    return None


def _occurrences(keys: Iterable[bytes]) -> np.ndarray:
    """Count for each key how often it has occurred before."""
    seen: Counter[bytes] = Counter()
    counts = []
    for key in keys:
        counts.append(seen[key])
        seen[key] += 1
    return np.array(counts, np.int32)


def _shared_length(first: list[int], second: list[int]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


class _Encoder:
    """Encodes one row at a time, and collects what the user should know about them."""

    def __init__(self, tokenizer: Any, limits: Limits, chat: ChatFormat | None, bos: bool | None, closed: bool) -> None:
        if bos is not None and tokenizer.bos_token_id is None:
            raise StepstoreError("The model's tokenizer has no start token; leave out --bos.")
        self._tokenizer, self._limits, self._chat, self._bos, self._closed = tokenizer, limits, chat, bos, closed
        self._special = tuple(token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        ends = (chat.turn_end, tokenizer.eos_token_id) if chat else ()
        self.end_tokens = [token for token in ends if token is not None and token < limits.vocabulary]
        """The tokens that end a turn. A checkpoint's config may not list them."""
        self._notes: dict[str, list[str]] = defaultdict(list)

    def report(self) -> None:
        for note, (first, *others) in self._notes.items():
            warn(f"{first}, {note}." + (f" So do {len(others):,} more rows." if others else ""))

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def text_of(self, content: Content) -> str:
        return self.decode(content) if _is_ids(content) else as_text(content)

    def encode(
        self, content: Content, options: Json, completion: str | list[int] | None, where: str
    ) -> tuple[np.ndarray, list[int]]:
        """Return the ids of a prompt, and those of its completion if it has one."""
        for text in (content, completion):
            self._check_size(text, where)
        prompt = self._prompt(content, options, where)
        if isinstance(completion, str):
            prompt, completion = self._with_completion(prompt, content, options, completion, where)
        start = self._tokenizer.bos_token_id
        if self._bos is not None and self._bos != (prompt[:1] == [start]):
            prompt = [start, *prompt] if self._bos else prompt[1:]
        if not prompt:
            raise StepstoreError(f"{where}, gives no tokens; fill it in or remove the row.")
        for ids in (prompt, completion):
            self._check_size(ids, where)
        return np.array(prompt, np.int32), completion or []

    def _check_size(self, given: Any, where: str) -> None:
        context, vocabulary = self._limits.context, self._limits.vocabulary
        size, unit = (len(given), "tokens") if _is_ids(given) else (len(as_text(given)), "characters")
        if context and size > context * (1 if unit == "tokens" else _MOST_CHARACTERS_PER_TOKEN):
            raise StepstoreError(
                f"{where}, is too long: {size:,} {unit}, and the model takes {context:,} tokens; shorten it."
            )
        if unit == "tokens" and (outside := [token for token in given if not 0 <= token < vocabulary]):
            raise StepstoreError(
                f"{where}, has the token id {outside[0]}, and the model knows 0 to {vocabulary - 1}; "
                "use the model's own tokenizer."
            )

    def _prompt(self, content: Content, options: Json, where: str) -> list[int]:
        if _is_ids(content):
            return list(content)
        if self._chat:
            if isinstance(content, str) and content.lstrip().startswith(self._special):
                self._notes[_RENDERED].append(where)
            ids = list(self._chat.prompt(_as_conversation(content), options, where))
            is_written_on = not isinstance(content, str) and content[-1]["role"] == "assistant"
        elif isinstance(content, str):
            ids, is_written_on = self._plain(content), True
        else:
            raise StepstoreError(f"{where}, has messages, which need a chat template; use a 'prompt' column of text.")
        if is_written_on and self.decode(ids[-2:]).endswith(" "):
            self._notes[_TRAILING_SPACE].append(where)
        return ids

    def _tokenize(self, text: str, *, special: bool = False) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])

    def _plain(self, text: str) -> list[int]:
        """Tokenise a text with the tokenizer's start token, unless it has one. It is to go on, so it gets no end."""
        start, end = self._tokenizer.bos_token, self._tokenizer.eos_token
        ids = self._tokenize(text, special=not (start and text.lstrip().startswith(start)))
        is_ended = ids[-1:] == [self._tokenizer.eos_token_id] and not text.rstrip().endswith(end)
        return ids[:-1] if is_ended else ids

    def _with_completion(
        self, prompt: list[int], content: Content, options: Json, completion: str, where: str
    ) -> tuple[list[int], list[int]]:
        """Tokenise a prompt and its completion as one text, and divide the ids where the prompt's own stop."""
        if _is_ids(content):  # These ids are given, so the completion only has to be tokenised as a continuation.
            return prompt, self._continuation(prompt, completion)
        if self._chat is None:
            whole = self._plain(f"{content}{completion}")
        elif (whole := self._answered(self._chat, prompt, content, options, completion, where)) is None:
            text = self._chat.prompt(_as_conversation(content), options, where, tokenize=False)
            whole = self._tokenize(text + completion)
        n = _shared_length(prompt, whole)
        if n == 0 or (completion.strip() and n == len(whole)):
            self._notes[_NO_SHARED_TOKEN].append(where)
            return prompt, self._continuation(prompt, completion)
        if n < len(prompt) and where not in self._notes.get(_TRAILING_SPACE, ())[-1:]:
            self._notes[_SHARED_TOKEN].append(where)
        return whole[:n], whole[n:]

    def _continuation(self, prompt: list[int], completion: str) -> list[int]:
        """Tokenise a text that follows some ids. By itself, SentencePiece would put a space before it."""
        for before in (self.decode(prompt[-4:]), "\n"):
            alone, joined = self._tokenize(before), self._tokenize(before + completion)
            if joined[: len(alone)] == alone:
                return joined[len(alone) :]
        return self._tokenize(completion)

    def _answered(
        self, chat: ChatFormat, prompt: list[int], content: Content, options: Json, completion: str, where: str
    ) -> Any:
        """Return the template's ids for the whole conversation, or None if they do not continue the prompt truly."""
        if completion.endswith(tuple(self.decode([token]) for token in self.end_tokens)):
            return None  # This is a model's raw output, with all its special tokens.
        whole = chat.answered(_as_conversation(content), options, completion, closed=self._closed)
        same = max(0, _shared_length(prompt, whole or []) - 1)
        before, after = self.decode(prompt[same:]), self.decode((whole or [])[same:])
        continues = whole is not None and after.startswith(before)
        if name := find_marks([completion]):  # Templates drop reasoning, or put an empty one before it.
            added, closing = "".join(after[len(before) :].split()), MARKS[name].closing
            is_kept = "".join(completion.split()) in added and added.count(closing) == completion.count(closing)
            return whole if continues and is_kept else None
        if not continues:
            self._notes[_UNANSWERABLE].append(where)
        return whole if continues else None


def _as_conversation(content: Content) -> list[Json]:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content
