"""The columns beside a prompt that belong to its conversation: a system prompt, tools, and options of the template."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from stepstore.errors import StepstoreError
from stepstore.extraction.prompts.conversations import Content, as_conversation, is_ids, is_list_of, text_of_parts
from stepstore.selection.cells import as_text, parsed
from stepstore.selection.columns import fold
from stepstore.store.format.attributes import Json
from stepstore.tables.table import Table

_SYSTEM_COLUMN = re.compile(r"system|sys(tem)?[-_]?(prompt|message|msg|instructions?)")
_SWITCH_VALUES = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def system_columns(table: Table) -> list[str]:
    return [name for name in table.columns if _SYSTEM_COLUMN.fullmatch(fold(name))]


def unshowable(where: str, column: str, cause: str) -> StepstoreError:
    """Return the error for a column that is meant for the model, and that cannot go through a chat template."""
    return StepstoreError(
        f"{where} has {column!r}, {cause}; to show it as plain text, name {{{column}}} in a `template=`, or rename the "
        "column to only store it."
    )


def with_switches(options: Json) -> Json:
    """Turn the texts "true" and "false" into booleans. A template would take both for true."""
    return {
        name: _SWITCH_VALUES[value.lower()] if isinstance(value, str) and value.lower() in ("true", "false") else value
        for name, value in options.items()
    }


@dataclass(frozen=True)
class ChatColumns:
    """What a table's rows give to a chat template besides their prompts."""

    table: Table
    skipped: Collection[str | None]
    """The columns that are in the prompts' texts already."""

    def _filled(self, name: str) -> list[tuple[int, Any]]:
        if (spelling := self.table.spelling(name)) is None or spelling in self.skipped:
            return []
        cells = enumerate(self.table.text_column(name))
        return [(index, cell) for index, cell in cells if as_text(cell).strip() not in ("", "[]")]

    def system_column(self) -> str | None:
        """Return the name of the column with the system prompts, if any row has one."""
        names = list(filter(self._filled, system_columns(self.table)))
        if len(names) > 1:
            raise StepstoreError(f"{self.table.source} has both {names[0]!r} and {names[1]!r}; rename one.")
        # Tables of translations or summaries often say in this column which system wrote each.
        cells = [as_text(cell).strip() for _, cell in self._filled("system")]
        if cells and all(re.fullmatch(r"[\w./-]*\w", cell, re.ASCII) for cell in cells):
            raise StepstoreError(
                f"{self.table.source} has single words such as {cells[0]!r:.100} in 'system', which could be labels; "
                "rename the column to system_prompt to show them to the model, or to another name to only store them."
            )
        return next(iter(names), None)

    def with_system_prompts(self, contents: list[Content], column: str) -> list[Content]:
        """Put each row's system prompt before its conversation. Token ids are taken to have it already."""
        contents = list(contents)
        for index, cell in self._filled(column):
            if is_ids(contents[index]):
                continue
            text, messages = as_text(text_of_parts(cell)), as_conversation(contents[index])
            if messages[0]["role"] != "system":
                contents[index] = [{"role": "system", "content": text}, *messages]
            elif text_of_parts(messages[0]["content"]) != text:
                raise StepstoreError(
                    f"{self.table.where(index)}, has one system prompt in {column!r} and another in its messages; "
                    "remove one, or rename the column."
                )
        return contents

    def options(self) -> list[Json]:
        """Return each row's variables for the chat template."""
        table = self.table
        options: list[Json] = [{} for _ in table.records]
        for index, cell in self._filled("chat_template_kwargs"):
            if not isinstance(given := parsed(cell, table.where(index)), dict):
                raise StepstoreError(
                    f"{table.where(index)}, has no usable chat_template_kwargs; write them as "
                    '{"enable_thinking": false}.'
                )
            # Parquet gives every row the keys of all rows, and fills in None.
            options[index] = with_switches({key: each for key, each in given.items() if each is not None})
        for name, read in (("enable_thinking", _switch), ("reasoning_effort", _word), ("tools", _tools)):
            for index, cell in self._filled(name):
                value = read(cell, table.where(index))
                if options[index].setdefault(name, value) != value:
                    raise StepstoreError(f"{table.where(index)}, has another {name} in chat_template_kwargs; keep one.")
        return options


def _switch(cell: Any, where: str) -> bool:
    if (value := _SWITCH_VALUES.get(_word(cell, where).lower().removesuffix(".0"))) is None:
        raise StepstoreError(f"{where}, has {cell!r:.100} in 'enable_thinking'; write true or false.")
    return value


def _word(cell: Any, _where: str) -> str:
    return as_text(cell).strip()


def _tools(cell: Any, where: str) -> list[Json]:
    tools = parsed(cell, where)
    tools = list(map(parsed, tools)) if isinstance(tools, list) else [tools]
    if not is_list_of(dict, tools):
        raise unshowable(f"{where},", "tools", "which is no list of JSON schemas")
    return list(map(_without_nulls, tools))


def _without_nulls(schema: Any) -> Any:
    """Drop the keys that Parquet or a `Dataset` has given to every tool because one has them."""
    if isinstance(schema, dict):
        return {key: _without_nulls(each) for key, each in schema.items() if each is not None or key == "default"}
    return list(map(_without_nulls, schema)) if isinstance(schema, list) else schema
