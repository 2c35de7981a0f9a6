"""The marks with which models set their reasoning apart from their answer, and finding them in a growing text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

_LONGEST_MARK = 64


@dataclass(frozen=True)
class Marks:
    """How one family of models opens and closes its reasoning."""

    opening: str
    closing: str
    sign: str
    """A token that is in the vocabulary or the chat template of every such model."""
    seen_first: str = ""
    seen_last: str = ""
    """Patterns for what is left of the marks in a text without special tokens, if that is neither all nor nothing."""

    closing_pattern: str = ""
    """A pattern for the closing mark, if that has variants."""

    def without_marks(self, reasoning: str) -> slice:
        """Return where the reasoning itself lies in the text of its steps."""
        first, last = f"{re.escape(self.opening)}|{self.seen_first}", f"{re.escape(self.closing)}|{self.seen_last}"
        start = re.match(rf"\s*(?:{first}|)\s*", reasoning)
        end = re.search(rf"(?:{last}|)\s*$", reasoning)
        assert start and end  # Either a mark or the empty text always matches.
        return slice(start.end(), len(reasoning[: end.start()].rstrip()))


MARKS = {
    "think": Marks("<think>", "</think>", "</think>"),
    "harmony": Marks(
        "<|channel|>analysis<|message|>",
        "<|channel|>final<|message|>",
        "<|channel|>",
        "analysis",
        "(?:assistant)?final(?: ?json)?",
        r"<\|channel\|>final ?(?:<\|constrain\|>)?\w*<\|message\|>",
    ),
    "gemma": Marks("<|channel>thought", "<channel|>", "<channel|>", "thought"),
    "magistral": Marks("[THINK]", "[/THINK]", "[/THINK]"),
    "seed": Marks("<seed:think>", "</seed:think>", "</seed:think>"),
}


def find_marks(texts: Iterable[str]) -> str | None:
    """Return the name of the marks that the first telling one of these texts has, or None if none has any."""
    found = (name for text in texts for name, marks in MARKS.items() if marks.sign in text or marks.opening in text)
    return next(found, None)


@dataclass
class ReasoningTracker:
    """Follows one generation token by token, to find the step at which its answer begins."""

    marks: Marks
    reasons_from: int | None = None
    """The first step that was known to be reasoning before its token was chosen. A prompt can make that step 0."""
    answers_from: int | None = None
    """The first step that was known, before its token was chosen, to be part of the answer."""
    known_border: int | None = None
    """The `answer_step` of a replay, whose whole text is known from the start."""
    holds_border: bool = False
    """Whether edits go by the steps found so far. Then nothing that is written later may move the border."""
    _closed_at: int | None = None
    _n_steps: int = 0
    _tail: str = ""

    @classmethod
    def after(cls, marks: Marks, prompt_end: str) -> "ReasoningTracker":
        """Start after a prompt, of which `prompt_end` is what follows the last header of a turn."""
        before, opening, after = prompt_end.rpartition(marks.opening)
        # A mark in the middle of a sentence is only talked about, unless the prompt ends with it.
        is_open = bool(opening) and marks.closing not in after and (before[-1:] in "\n>]" or not after.strip())
        return cls(marks, 0 if is_open else None, 0 if prompt_end.rstrip().endswith(marks.closing) else None)

    def add(self, piece: str) -> None:
        """Take the text of the next token, which may be a special one."""
        self._n_steps += 1
        if self._closed_at is not None or (self.holds_border and self.answers_from is not None):
            return
        marks, text = self.marks, self._tail + piece
        closing = re.search(marks.closing_pattern or re.escape(marks.closing), text)
        if self.reasons_from is None and marks.opening in text:
            self.reasons_from = self._n_steps
        if closing:  # A token that both ends the mark and begins a word belongs to the answer.
            self._closed_at = self._n_steps - bool(text[closing.end() :].strip() and not self.holds_border)
        could_be_a_mark = any(mark.startswith(text.lstrip()) for mark in (marks.opening, marks.closing))
        if self.answers_from is None and (closing or (self.reasons_from is None and not could_be_a_mark)):
            self.answers_from = self._n_steps
        self._tail = text[-_LONGEST_MARK:]

    def answer_step(self, n_steps: int) -> int:
        """Return the first step of a finished text's answer: 0 if it never reasoned, `n_steps` if it never stopped."""
        if self._closed_at is not None:
            return min(n_steps, self._closed_at)
        return 0 if self.reasons_from is None else n_steps
