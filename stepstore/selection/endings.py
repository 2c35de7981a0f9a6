"""Texts that did not end by themselves. Their real length is unknown, so whatever uses it says how many they are."""

from collections import Counter

import numpy as np

from stepstore.messages.notes import warn
from stepstore.selection.columns import PromptTable

_CAUSES = {"length": "the token limit", "stop": "a stop string", "nonfinite": "numbers that overflowed"}
_LENGTHS = ("remaining", "words", "answer_words", "n_steps")
COUNTED = "they count with the length that they had then"


def is_cut_off(run: PromptTable) -> np.ndarray:
    """Tell for each text whether anything but the model's end token ended it."""
    return np.asarray(run.read("finish_reason") != "eos")


def describe_cut_off(run: PromptTable, consequence: str = COUNTED) -> str:
    """Say how many texts did not end by themselves, what ended them, and the `consequence`. It is empty for none."""
    reasons = Counter(run.read("finish_reason")[is_cut_off(run)])
    causes = _CAUSES | ({"length": "the end of the replayed text"} if run.decoded == "replay" else {})
    if not reasons:
        return ""
    by_cause = ", ".join(f"{count:,} by {causes[reason]}" for reason, count in reasons.most_common())
    return f"{reasons.total():,} of {len(run):,} texts were cut off ({by_cause}); {consequence}."


def note_cut_off(run: PromptTable, consequence: str = COUNTED) -> None:
    """Give the sentence of `describe_cut_off` as a warning, if any text was cut off."""
    if description := describe_cut_off(run, consequence):
        warn(f"In {run}, {description}")


def is_length(run: PromptTable, name: str) -> bool:
    """Tell whether the column that a user named depends on where the texts end."""
    column = run.find(name, of_steps=True)
    return not column.is_users and column.name in _LENGTHS


def note_lengths(run: PromptTable, name: str) -> None:
    """Say how many texts were cut off, if a column depends on where they end."""
    if not is_length(run, name):
        return
    if run.find(name, of_steps=True).name == "remaining":
        note_cut_off(run, "they have no known 'remaining' and are left out, so the result is of the shorter texts")
    else:
        note_cut_off(run)
