"""The stretch of each generated text that `steps` means, for the measures of length and quality."""

from dataclasses import dataclass, replace

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.messages.notes import warn
from stepstore.selection.columns import PromptTable
from stepstore.selection.rows import Bounds
from stepstore.selection.selecting import consecutive, select
from stepstore.selection.steps import ALL, StepRange, Steps, parse_steps
from stepstore.text.reasoning import MARKS


def text_bounds(run: PromptTable, steps: Steps | None) -> Bounds:
    """Return the bounds of some steps within the generated texts. Prompt positions are no part of those."""
    choice = parse_steps(steps)
    if choice.rows is None and choice.within in (None, ALL):
        choice = replace(choice, within=StepRange())
    if (choice.within and choice.within.start < 0) or (choice.rows and choice.rows.step.min() < 0):
        raise StepstoreError(f"The steps {choice} lie in the prompt, and this measures the text; give some from 0 on.")
    return consecutive(select(run, choice), steps, "measuring a text")


@dataclass(frozen=True)
class TextSpans:
    """Some consecutive steps of each of a run's texts."""

    starts: np.ndarray
    stops: np.ndarray
    part: str | None
    reasoning: str | None
    """The name of the marks around the run's reasoning."""

    @classmethod
    def of(cls, run: PromptTable, steps: Steps | None) -> "TextSpans":
        return cls(*text_bounds(run, steps), parse_steps(steps).part, run.reasoning)

    def cut(self, place: int, text: str, char_end: np.ndarray) -> tuple[str, np.ndarray]:
        """Cut one completion and its `char_end` down to its span. A part loses its marks and the space around it."""
        start, stop = self.starts[place], self.stops[place]
        first, last = (int(char_end[step - 1]) if step else 0 for step in (start, stop))
        if self.part == "reasoning" and self.reasoning in MARKS:
            inner = MARKS[self.reasoning].without_marks(text[:last])
            first, last = inner.start, max(inner.start, inner.stop)
        elif self.part == "answer" and start:
            first = last - len(text[first:last].lstrip())
        return text[first:last], np.clip(char_end[start:stop], first, last) - first


def texts_at(run: PromptTable, steps: Steps | None) -> np.ndarray:
    """Return the text that each prompt has at these steps."""
    if steps is None:
        return run.read("completion")
    spans, whole = TextSpans.of(run, steps), zip(run.read("completion"), run.read_steps("char_end"), strict=True)
    return np.array([spans.cut(place, *each)[0] for place, each in enumerate(whole)], object)


def has_reasoned(run: PromptTable) -> bool:
    """Tell whether any text of a run has reasoning. A model that can reason may have had that switched off."""
    return bool(run.reasoning and run.read("answer_step").any())


def steps_to_measure(run: PromptTable, steps: Steps | None) -> Steps | None:
    """Return the steps at which a run's texts are measured. By default those are the answer's, if the model reasons."""
    if steps is None and run.reasoning:
        steps = "answer"
    if steps is not None and not np.less(*text_bounds(run, steps)).any():
        warn(f"No text of {run} has the steps {parse_steps(steps)}, so all count as empty.")
    return steps
