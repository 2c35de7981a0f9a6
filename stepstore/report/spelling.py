"""Writing tokens for people to read. A token may hold only part of a character, and is then named by its bytes."""

import codecs
from collections.abc import Iterable

from stepstore.store.reading.reader import RunReader

_UNKNOWN = "\ufffd"
_BEFORE, _AFTER = 14, 4


def token_names(run: RunReader, ids: Iterable[int]) -> list[str]:
    """Return each token's text, with escapes for parts of characters. Where that was not stored, its id has to do."""
    if run.lacks_weights:
        return [f"token {token}" for token in ids]
    spellings, has_bytes = run.weights.spellings, run.weights.has("token_bytes")
    named = ((token, spellings[token].decode(errors="backslashreplace")) for token in ids)
    return [name if has_bytes or _UNKNOWN not in name else f"token {token}" for token, name in named]


def spelled_pieces(run: RunReader, ids: Iterable[int]) -> list[str]:
    """Return the characters that each token completes, special tokens included."""
    spellings, decoder = run.weights.spellings, codecs.getincrementaldecoder("utf-8")("backslashreplace")
    pieces = [decoder.decode(spellings[token]) for token in ids]
    return [*pieces[:-1], pieces[-1] + decoder.decode(b"", final=True)] if pieces else []


def completion_pieces(run: RunReader, ids: list[int], text: str, char_ends: list[int]) -> list[str]:
    """Return the characters of a completion that each token completes. An end token adds none."""
    if _UNKNOWN in text and not run.lacks_weights and run.weights.has("token_bytes"):
        return spelled_pieces(run, ids)  # The model left a character unfinished.
    return [text[start:end] for start, end in zip([0, *char_ends], char_ends, strict=False)]


def around(run: RunReader, ids: list[int], position: int) -> tuple[str, str, str]:
    """Return some text before a token, the token itself, and some text after it."""
    (name,) = token_names(run, ids[position : position + 1])
    if run.lacks_weights:
        return "", name, ""
    pieces = spelled_pieces(run, ids[: position + 1 + _AFTER])
    return (
        "".join(pieces[max(0, position - _BEFORE) : position]),
        pieces[position] or name,
        "".join(pieces[position + 1 :]),
    )
