"""A model's chat template, with the options that a run gives it. transformers does the rendering."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from stepstore.errors import StepstoreError, first_line
from stepstore.extraction.prompts.chat_columns import unshowable, with_switches
from stepstore.extraction.prompts.conversations import Messages, text_of_parts
from stepstore.messages.notes import warn
from stepstore.store.format.attributes import Json

TODAY = "today"
"""The option that sets the date for templates that ask the clock. Without a fixed one, ids would change overnight."""
_DEFAULT_DAY = "2024-07-26"  # Llama 3's template falls back on this day too.
# transformers passes no function of ours to a template, so a macro takes the place of its `strftime_now`.
_FIXED_CLOCK = (
    "{%- macro strftime_now(format) -%}{%- for piece in format.split('%%') -%}{%- set out = namespace(text=piece) -%}"
    "{%- for code, value in date_codes.items() -%}{%- set out.text = out.text.replace(code, value) -%}{%- endfor -%}"
    "{{ out.text }}{{ '' if loop.last else '%' }}{%- endfor -%}{%- endmacro %}\n"
)
_ENDINGS = ("add_generation_prompt", "continue_final_message")
_NOT_VARIABLES = re.compile(r"chat_template|conversation|messages|tokeniz.*|padding|truncation|max_length|return_.*")


@lru_cache
def _mentions(source: str, name: str) -> bool:
    """Tell whether a template, written as JSON, has a variable or a word."""
    sought = f"{TODAY}|strftime_now" if name == TODAY else re.escape(name)
    return bool(re.search(rf"(?:\b|\\n)(?:{sought})\b", source))


class ChatFormat:
    """Turns conversations into token ids."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any], of_rows: Iterable[Json] = ()) -> None:
        """`options` go to the template for every row. `of_rows` are only checked here."""
        self._tokenizer = tokenizer
        self.source = json.dumps(tokenizer.chat_template, sort_keys=True, ensure_ascii=False)
        """The text of the template, or of all of them if the tokenizer has several."""
        self.options = ({TODAY: _DEFAULT_DAY} if "strftime_now" in self.source else {}) | with_switches(
            _as_json(options)
        )
        for name in dict.fromkeys(name for each in (options, *of_rows) for name in each):
            if _NOT_VARIABLES.fullmatch(name):
                raise StepstoreError(f"{name!r} is no variable of a chat template; leave that option out.")
            if name == "tools" and name not in options and not _mentions(self.source, name):
                raise unshowable("A row", name, "which the model's chat template never uses")
            if name not in _ENDINGS and not _mentions(self.source, name):
                warn(f"The model's chat template never uses {name!r}, so that has no effect.")

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()[:16]

    def _apply(self, messages: Messages, options: Json, *, tokenize: bool) -> Any:
        return self._render(list(map(self._understood, messages)), options, tokenize=tokenize)

    def _understood(self, turn: Json) -> Json:
        """Put a message into a form that the template knows. It would print a list as Python does, or skip a role."""
        if isinstance(turn.get("content"), list) and not self._takes_parts:
            turn = turn | {"content": text_of_parts(turn["content"])}
        if turn["role"] == "developer" and not _mentions(self.source, "developer"):
            turn = turn | {"role": "system"}
        return turn

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether the template reads the text out of a content that is a list of parts."""
        with suppress(Exception):
            parts = [{"type": "text", "text": "Hello"}]
            text = self._render([{"role": "user", "content": parts}], self.options, tokenize=False)
            return "Hello" in text and "'Hello'" not in text
        return False

    @cached_property
    def shows_system_prompt(self) -> bool:
        turns = [{"role": "system", "content": "Speak of herons"}, {"role": "user", "content": "Hello"}]
        with suppress(Exception):
            return turns[0]["content"] in self._render(turns, self.options, tokenize=False)
        return False

    def _render(self, messages: Messages, options: Json, *, tokenize: bool) -> Any:
        template = self._tokenizer.get_chat_template(None, options.get("tools"))
        if "strftime_now" in template:
            template, options = _FIXED_CLOCK + template, options | {"date_codes": _date_codes(str(options[TODAY]))}
        return self._tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=tokenize, return_dict=False, **options
        )

    def _for_prompt(self, messages: Messages, of_row: Json) -> Json:
        """Return a prompt's options. Unless they say otherwise, an assistant's last words are continued."""
        options, last = self.options | of_row, messages[-1]
        is_prefill = last["role"] == "assistant" and last.get("content") is not None and not last.get("tool_calls")
        continues = options.get("continue_final_message", is_prefill and not options.get("add_generation_prompt"))
        return {"add_generation_prompt": not continues, "continue_final_message": continues} | options

    def prompt(self, messages: Messages, of_row: Json, where: str, *, tokenize: bool = True) -> Any:
        """Return the ids, or else the text, after which the assistant writes."""
        try:
            return self._apply(messages, self._for_prompt(messages, of_row), tokenize=tokenize)
        except StepstoreError:
            raise
        except Exception as error:  # A chat template is a program, and may raise any error.
            raise StepstoreError(f"{where}, is refused by the chat template ({first_line(error)}); mend it.") from error

    def answered(self, messages: Messages, of_row: Json, answer: str, *, closed: bool) -> list[int] | None:
        """Return the ids of a conversation with its answer, up to the token that would end the turn.

        With `closed`, they include any space that the template puts before that token. Return None if it refuses.
        """
        options = self._for_prompt(messages, of_row)
        turn = {"role": "assistant", "content": answer}
        with suppress(Exception):  # The caller then joins the texts itself.
            if options["continue_final_message"]:
                messages, turn = messages[:-1], messages[-1] | {"content": messages[-1]["content"] + answer}
            is_whole = closed and self.turn_end is not None
            options |= {"add_generation_prompt": False, "continue_final_message": not is_whole}
            ids = list(self._apply([*messages, turn], options, tokenize=True))
            return ids[: len(ids) - 1 - ids[::-1].index(self.turn_end)] if is_whole else ids
        return None

    @cached_property
    def turn_end(self) -> int | None:
        """The token with which the template ends an assistant's last turn, or None if it writes none."""
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Yes"}]
        options = self.options | dict.fromkeys(_ENDINGS, False)
        with suppress(Exception):  # Some templates want more than this conversation has.
            asked, _, answered = self._apply(turns, options, tokenize=False).rpartition("Yes")
            closing = self._marks_in(answered)
            # A template may close the answer with one token and the turn with the next, which ends a user's turn too.
            known = [self._tokenizer.eos_token_id, *self._marks_in(asked.rpartition("Hello")[2])[:1]]
            return next((token for token in closing if token in known), closing[0])
        return None

    def _marks_in(self, text: str) -> list[int]:
        """Return the first unbroken run of a text's tokens that are special, or are spelt as if they were."""
        added = self._tokenizer.added_tokens_decoder

        def is_mark(token: int) -> bool:
            return token in added and bool(added[token].special or re.fullmatch(r"<.+>|\[.+\]", added[token].content))

        runs = itertools.groupby(self._tokenizer(text, add_special_tokens=False)["input_ids"], is_mark)
        return next((list(tokens) for are_marks, tokens in runs if are_marks), [])


def _as_json(options: Mapping[str, Any]) -> Json:
    """Return options as a run's settings will hold them. A tool that is a function becomes its schema."""

    def convert(value: Any) -> Any:
        from transformers.utils import get_json_schema

        if isinstance(value, date):
            return value.isoformat()[:10]
        return get_json_schema(value) if callable(value) else value.tolist()

    try:
        return dict(json.loads(json.dumps(dict(options), default=convert)))
    except Exception as error:  # transformers has errors of its own for a function that it cannot describe.
        raise StepstoreError(
            f"`chat_options=` must be plain data ({first_line(error)}); give what JSON holds."
        ) from error


@lru_cache
def _date_codes(day: str) -> dict[str, str]:
    try:
        known = date.fromisoformat(day)
    except ValueError:
        raise StepstoreError(f"The chat option {TODAY} is {day!r}; give a date such as {_DEFAULT_DAY}.") from None
    codes = {f"%{code}": known.strftime(f"%{code}") for code in "aAbBcdDeFGHIjmMpRSTuUVwWxXyYzZ"}
    return codes | {f"%-{code}": str(int(codes[f"%{code}"])) for code in "dHIjmM"}
