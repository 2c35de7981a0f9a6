"""The token ids of one row: its prompt, and any completion that is tokenised together with it."""

from collections import defaultdict
from typing import Any

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.extraction.prompts.chat import ChatFormat
from stepstore.extraction.prompts.completions import Completion
from stepstore.extraction.prompts.conversations import Content, as_conversation, is_ids
from stepstore.extraction.prompts.inputs import Limits
from stepstore.messages.notes import warn
from stepstore.selection.cells import as_text
from stepstore.store.format.attributes import Json
from stepstore.text.reasoning import MARKS, Marks, find_marks

# No tokenizer averages this many characters a token, so a longer prompt is refused without tokenising it.
_MOST_CHARACTERS_PER_TOKEN = 100
_TRAILING_SPACE = "ends in a space, which most tokenizers expect at the start of the next word; move it there"
_SHARED_TOKEN = "has a token that spans the end of its prompt and the start of its completion; it counts as step 0"
_NO_SHARED_TOKEN = "would be a single token together with its completion, so the two are tokenised apart"
_UNANSWERABLE = "cannot be answered through the chat template, so its completion is appended to the prompt as it is"
_REASONS_AGAIN = "has reasoning in its completion, though the prompt has closed the reasoning already"


def _shared_length(first: list[int], second: list[int]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


class RowEncoder:
    """Encodes one row at a time, and collects what the user should know about them."""

    def __init__(self, tokenizer: Any, limits: Limits, chat: ChatFormat | None, bos: bool | None, closed: bool) -> None:
        if bos is not None and tokenizer.bos_token_id is None:
            raise StepstoreError("The model's tokenizer has no start token; leave out `bos=True`.")
        self._tokenizer, self._limits, self._chat, self._bos, self._closed = tokenizer, limits, chat, bos, closed
        ends = (chat.turn_end, tokenizer.eos_token_id) if chat else ()
        self.end_tokens = [token for token in ends if token is not None and token < limits.vocabulary]
        """The tokens that end a turn. A checkpoint's config may not list them."""
        self._end_texts = tuple(self.decode([token]) for token in self.end_tokens)
        self._notes: dict[str, list[str]] = defaultdict(list)

    def report(self) -> None:
        for note, (first, *others) in self._notes.items():
            warn(f"{first}, {note}." + (f" The same holds for {len(others):,} more rows." if others else ""))

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def text_of(self, content: Content) -> str:
        return self.decode(content) if is_ids(content) else as_text(content)

    def encode(
        self, content: Content, options: Json, given: Completion | None, where: str
    ) -> tuple[np.ndarray, list[int]]:
        """Return the ids of a prompt, and those of its completion if it has one."""
        completion = given.content if given else []
        for text in (content, completion):
            self._check_size(text, where)
        prompt = self._prompt(content, options, where)
        if given and isinstance(completion, str):
            prompt, completion = self._with_completion(prompt, content, options, given, where)
        start = self._tokenizer.bos_token_id
        if self._bos is not None and self._bos != (prompt[:1] == [start]):
            prompt = [start, *prompt] if self._bos else prompt[1:]
        if not prompt:
            raise StepstoreError(f"{where}, gives no tokens; fill it in or remove the row.")
        for ids in (prompt, completion):
            self._check_size(ids, where)
        return np.array(prompt, np.int32), list(map(int, completion))

    def _check_size(self, given: Any, where: str) -> None:
        context, vocabulary = self._limits.context, self._limits.vocabulary
        size, unit = (len(given), "tokens") if is_ids(given) else (len(as_text(given)), "characters")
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
        if is_ids(content):
            return list(content)
        if self._chat:
            ids = list(self._chat.prompt(as_conversation(content), options, where))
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
        self, prompt: list[int], content: Content, options: Json, given: Completion, where: str
    ) -> tuple[list[int], list[int]]:
        """Tokenise a prompt and its completion as one text, and divide the ids where the prompt's own stop."""
        completion = str(given.content)
        if is_ids(content):  # These ids are given, so the completion only has to be tokenised as a continuation.
            return prompt, self._continuation(prompt, completion)
        if self._chat is None:
            whole = self._plain(f"{content}{completion}")
        elif given.is_raw:
            whole = self._tokenize(
                self._chat.prompt(as_conversation(content), options, where, tokenize=False) + completion
            )
        else:
            whole = self._conversation(self._chat, prompt, as_conversation(content), options, given, where)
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

    def _conversation(
        self, chat: ChatFormat, prompt: list[int], messages: list[Json], options: Json, given: Completion, where: str
    ) -> list[int]:
        """Return the template's ids for the whole conversation. If those are not true to it, join the texts instead."""
        completion, is_closed = str(given.content), self._closed and not given.cut_off_by
        marks, added = MARKS.get(find_marks([completion]) or ""), completion
        if marks:
            prompt_end = self.decode(prompt[-32:]).rstrip()
            if prompt_end.endswith(marks.opening) and completion.lstrip().startswith(marks.opening):
                added = completion.lstrip().removeprefix(marks.opening).lstrip()
            if prompt_end.endswith(marks.closing):
                self._notes[_REASONS_AGAIN].append(where)
        is_raw_output = completion.endswith(self._end_texts)
        whole = None if is_raw_output else chat.answered(messages, options, completion, closed=is_closed)
        rendered = self._text_after(prompt, whole or [])
        if whole and rendered is not None and (marks is None or _keeps_reasoning(rendered, added, marks)):
            return whole
        if not (is_raw_output or marks):
            self._notes[_UNANSWERABLE].append(where)
        return self._tokenize(chat.prompt(messages, options, where, tokenize=False) + added)

    def _text_after(self, prompt: list[int], whole: list[int]) -> str | None:
        """Return the text that `whole` adds to a prompt, or None if it does not begin with the prompt's text."""
        same = max(0, _shared_length(prompt, whole) - 1)
        before, after = self.decode(prompt[same:]), self.decode(whole[same:])
        return after.removeprefix(before) if after.startswith(before) else None


def _keeps_reasoning(rendered: str, completion: str, marks: Marks) -> bool:
    """Templates may drop reasoning, or put an empty one before it. They may also change the space around it."""
    has_same_marks = all(rendered.count(mark) == completion.count(mark) for mark in (marks.opening, marks.closing))
    return has_same_marks and "".join(completion.split()) in "".join(rendered.split())
