"""Finding the token of each prompt at which a column's text ends, which is what the steps `@COLUMN` mean."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.messages.notes import warn
from stepstore.selection.values import as_cells

_OCCURRENCES = {"first": 0, "last": -1}


def column_of(place: str) -> str:
    """Return the column in a place such as `subject` or `subject:last`. No stored column has a colon in its name."""
    column, _, occurrence = place.rpartition(":")
    return column if column and occurrence in _OCCURRENCES else place


def spellings(token_texts: Iterable[str], token_bytes: Iterable[str]) -> list[bytes]:
    """Return the bytes of each token, given its text and, if it holds part of a character, its hexadecimal bytes."""
    return [bytes.fromhex(part) or text.encode() for text, part in zip(token_texts, token_bytes, strict=True)]


def steps_of_texts(
    place: str,
    cells: np.ndarray,
    numbers: np.ndarray,
    prompt_texts: np.ndarray,
    ids: Iterable[np.ndarray],
    vocabulary: Sequence[bytes],
) -> np.ndarray:
    """Return for each prompt the step that reads the last token of its cell's text. `numbers` names the prompts.

    `place` is the column's name. If a text occurs more than once in its prompt, `:first` or `:last` must follow.
    """
    column = column_of(place)
    occurrence = place.removeprefix(column).removeprefix(":")
    steps, doubts = np.empty(len(cells), np.int64), Counter[str]()
    texts = as_cells(cells)
    for row, (text, own_text, tokens) in enumerate(zip(texts, prompt_texts, ids, strict=True)):
        pieces = [vocabulary[token] for token in tokens.tolist()]
        seen = b"".join(pieces).decode(errors="surrogateescape")
        ends, doubt = _ends_of(text.strip(), seen, own_text.strip())
        if not ends:
            fault = f"does not contain {text!r}, its" if text.strip() else "has an empty"
            raise StepstoreError(f"Prompt {numbers[row]} {fault} {column!r}; mend that cell, or leave the prompt out.")
        if len(ends) > 1 and not occurrence:
            raise StepstoreError(
                f"Prompt {numbers[row]} contains {text!r}, its {column!r}, more than once; write @{column}:first or "
                f"@{column}:last."
            )
        n_bytes = len(seen[: ends[_OCCURRENCES.get(occurrence, 0)]].encode(errors="surrogateescape"))
        steps[row] = np.searchsorted(np.cumsum([len(piece) for piece in pieces]), n_bytes) + 1 - len(pieces)
        doubts.update(doubt)
    for how, count in doubts.items():
        warn(f"In {count:,} prompts the text of {column!r} occurs {how}.")
    return steps


def _ends_of(text: str, seen: str, own_text: str) -> tuple[list[int], list[str]]:
    """Return where a text ends in what the model saw, and any reasons to doubt that those places are meant.

    Whole words are preferred, and so is the user's own text.
    """
    start = seen.rfind(own_text)  # The rest comes from a chat template.
    spans = [(start, start + len(own_text))] * (start >= 0) + [(0, len(seen))]
    for is_outside, span in enumerate(spans if text else ()):
        for is_part, pattern in enumerate((rf"(?<!\w){re.escape(text)}(?!\w)", re.escape(text))):
            if found := [match.end() for match in re.compile(pattern).finditer(seen, *span)]:
                doubts = ["only as a part of a word"] * is_part + ["only outside the prompt's own text"] * is_outside
                return found, doubts
    return [], []
