"""Files of batch requests, as OpenAI's and Anthropic's servers take them, with one request inside each row."""

from typing import Any

from stepstore.messages.notes import warn
from stepstore.selection.cells import parsed
from stepstore.tables.table import Record, Table

REQUEST_PROMPTS = ("body.messages", "body.prompt", "body.input", "params.messages")
"""The fields in which such a row can have its prompt."""
_DECODING = (
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "temperature",
    "top_p",
    "top_k",
    "stop",
    "seed",
)


def unwrapped(table: Table) -> Table:
    """Return the table with the fields of its requests as columns of their own."""
    column = next(filter(table.has, REQUEST_PROMPTS)).partition(".")[0]
    key = table.spelling(column) or column
    rows = zip(table.numbers, table.records, strict=True)
    flat = Table(table.source, ((number, _flattened(record, key)) for number, record in rows))
    if idle := list(filter(flat.spelling, _DECODING)):
        warn(f"The requests' {', '.join(idle)} are stored, but have no effect; a run's own options choose its tokens.")
    return flat


def _flattened(record: Record, key: str) -> Record:
    request = parsed(record.get(key))
    outer = {name: cell for name, cell in record.items() if name != key}
    inner: dict[str, Any] = dict(request) if isinstance(request, dict) else {}
    # One file may mix requests for chat, for plain completions and for OpenAI's Responses API.
    prompts = [inner.pop(name, None) for name in ("messages", "prompt", "input")]
    for name in inner.keys() & {"instructions", "system"}:  # In a request, even a single word there is no label.
        inner["system_prompt"] = inner.pop(name)
    inner["prompt"] = next(filter(None, prompts), None)
    return outer | {f"{key}.{name}" if name in outer else name: cell for name, cell in inner.items()}
