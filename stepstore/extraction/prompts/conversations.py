"""Reading what a row gives to a chat template: its messages, its tools and its options."""

import json
from typing import Any, TypeGuard

from stepstore.errors import StepstoreError
from stepstore.messages import warn
from stepstore.store.format.attributes import Json
from stepstore.tables.table import Table

Messages = list[Json]
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}
_MEDIA = ("image", "image_url", "audio", "input_audio", "video", "video_url")


def parsed(value: Any) -> Any:
    """Return the list or dict that a cell holds as JSON, as a CSV file must. Any other cell stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    except ValueError:
        return value


def is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)


def is_ids(value: Any) -> TypeGuard[list[int]]:
    return is_list_of(int, value)


def only_answer(value: Any) -> Any:
    """Return the text of a completion that is given as one message of the assistant. Any other stays as it is."""
    is_message = is_list_of(dict, value) and len(value) == 1 and value[0].get("role") == "assistant"
    return value[0]["content"] if is_message and isinstance(value[0].get("content"), str) else value


def as_messages(value: Any) -> Messages | None:
    """Return a cell as messages, from OpenAI's form or ShareGPT's. Return None if it holds none."""
    if not is_list_of(dict, value := parsed(value)):
        return None
    messages = [_from_sharegpt(turn) if "role" not in turn and "from" in turn else turn for turn in value]
    is_valid = all(isinstance(turn.get("role"), str) and _has_content(turn) for turn in messages)
    has_text = any(str(turn.get("content") or "").strip() for turn in messages)
    return messages if is_valid and has_text else None


def _from_sharegpt(turn: Json) -> Json:
    role = str(turn["from"]).lower()
    return {"role": _SHAREGPT_ROLES.get(role, role), "content": turn.get("value")}


def _has_content(turn: Json) -> bool:
    content = turn.get("content")
    return isinstance(content, str | list | dict) or (content is None and turn["role"] == "assistant")


def require_messages(value: Any, where: str) -> Messages:
    if (messages := as_messages(value)) is None:
        raise StepstoreError(f'{where}, has no usable messages; write them as [{{"role": "user", "content": "..."}}].')
    parts = [part for turn in messages if is_list_of(dict, turn.get("content")) for part in turn["content"]]
    if media := [part["type"] for part in parts if part.get("type") in _MEDIA]:
        raise StepstoreError(f"{where}, has a part of type {media[0]}, and only text is given to the model; remove it.")
    return messages


def row_options(table: Table) -> list[Json]:
    """Return each row's variables for the chat template, from the columns `chat_template_kwargs` and `tools`."""
    options: list[Json] = [{} for _ in table.records]
    for index, value in _filled(table, "chat_template_kwargs"):
        if not isinstance(value, dict):
            raise StepstoreError(
                f'{table.where(index)}, has no usable chat_template_kwargs; write them as {{"enable_thinking": false}}.'
            )
        # Parquet gives every row the keys of all rows, and fills in None.
        options[index] = {key: each for key, each in value.items() if each is not None}
    tools = _filled(table, "tools")
    if wrong := [index for index, value in tools if not is_list_of(dict, value)]:
        warn(f"{table.where(wrong[0])}, has no list of JSON schemas in 'tools', so the model is not shown that column.")
        return options
    for index, value in tools:
        options[index]["tools"] = _without_nulls(value)
    return options


def _without_nulls(schema: Any) -> Any:
    """Drop the keys that Parquet or a `Dataset` has given to every tool because one has them."""
    if isinstance(schema, dict):
        return {key: _without_nulls(each) for key, each in schema.items() if each is not None or key == "default"}
    return list(map(_without_nulls, schema)) if isinstance(schema, list) else schema


def _filled(table: Table, name: str) -> list[tuple[int, Any]]:
    values = map(parsed, table.column(name) if table.spelling(name) else ())
    return [(index, value) for index, value in enumerate(values) if value not in (None, "", [])]
