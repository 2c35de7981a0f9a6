"""Reading a cell as the messages of a conversation."""

from typing import Any, TypeGuard

from stepstore.errors import StepstoreError
from stepstore.selection.cells import parsed
from stepstore.store.format.attributes import Json

Content = str | list[Any]
"""A prompt as it is given: a text, a list of chat messages, or a list of token ids."""
Messages = list[Json]
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA = ("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url", "file", "input_file")


def is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)


def is_ids(value: Any) -> TypeGuard[list[int]]:
    return is_list_of(int, value)


def as_conversation(content: Content) -> Messages:
    return [{"role": "user", "content": content}] if isinstance(content, str) else content


def text_of_parts(content: Any) -> Any:
    """Join a message's content into one text if it is a list of text parts. Any other content stays as it is."""
    if content and is_list_of(dict, content) and all(part.get("type") in _TEXT_PARTS for part in content):
        return "\n".join(str(part.get("text") or "") for part in content)
    return content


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
    if (messages := as_messages(parsed(value, where))) is None:
        raise StepstoreError(f'{where}, has no usable messages; write them as [{{"role": "user", "content": "..."}}].')
    parts = [part for turn in messages if is_list_of(dict, turn.get("content")) for part in turn["content"]]
    if media := [part["type"] for part in parts if part.get("type") in _MEDIA]:
        raise StepstoreError(f"{where}, has a part of type {media[0]}, and only text is given to the model; remove it.")
    return messages
