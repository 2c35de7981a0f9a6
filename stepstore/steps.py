"""Which steps a user means by `steps`: a range, or a part of each text."""

import operator

import numpy as np

from stepstore.columns import PromptTable
from stepstore.errors import StepstoreError
from stepstore.messages import warn
from stepstore.reasoning import MARKS

Steps = int | str | slice
PARTS = ("reasoning", "answer")
_NAMED = {"all": "0:", "generated": "1:"}


def parse_steps(steps: Steps) -> tuple[int, int | None]:
    """Parse `3`, `1:`, `:8`, `2:5` or a slice. Return the first step, and the one after the last or None."""
    try:
        if isinstance(steps, str):
            first, is_range, last = _NAMED.get(steps, steps).partition(":")
            stop = (int(last) if last.strip() else None) if is_range else int(first) + 1
            steps = slice(int(first.strip() or 0), stop)
        elif not isinstance(steps, slice):
            steps = slice(operator.index(steps), steps + 1)
        start = steps.start or 0
        if start >= 0 and steps.step in (None, 1) and (steps.stop is None or steps.stop > start):
            return int(start), None if steps.stop is None else int(steps.stop)
    except (ValueError, TypeError):
        pass
    raise StepstoreError(
        f"{steps!r} is no range of steps; write it as 3, 1: or 2:5, counting from 0, or as reasoning or answer."
    )


def step_bounds(run: PromptTable, steps: Steps | None) -> tuple[np.ndarray, np.ndarray]:
    """Return each prompt's first step, and the one after its last. They are equal if it has none of these steps."""
    n_steps = run.read("n_steps").astype(np.int64)
    if steps not in PARTS:
        start, stop = parse_steps("all" if steps is None else steps)
        return np.minimum(n_steps, start), n_steps if stop is None else np.minimum(n_steps, stop)
    if run.reasoning is None:
        warn(f"{run} has no record of any reasoning, so all its steps count as the answer.")
    border = run.read("answer_step").astype(np.int64) if run.reasoning else 0 * n_steps
    return (border, n_steps) if steps == "answer" else (0 * n_steps, border)


def text_of_steps(
    text: str, char_end: np.ndarray, start: int, stop: int, steps: Steps | None, reasoning: str | None
) -> tuple[str, np.ndarray]:
    """Cut a completion and its `char_end` down to some steps. A part loses its marks and the space around it."""
    first, last = (int(char_end[step - 1]) if step else 0 for step in (start, stop))
    if steps == "reasoning" and reasoning in MARKS:
        inner = MARKS[reasoning].without_marks(text[:last])
        first, last = inner.start, max(inner.start, inner.stop)
    elif steps == "answer" and start:
        first = last - len(text[first:last].lstrip())
    return text[first:last], np.clip(char_end[start:stop], first, last) - first


def note_measured_steps(run: PromptTable, steps: Steps | None) -> None:
    """Warn when texts are about to be measured at no step at all, or with reasoning that nobody asked for."""
    if steps is not None and not np.less(*step_bounds(run, steps)).any():
        warn(f"No text of {run} has the steps {steps!r}, so all count as empty.")
    if steps is None and run.reasoning and run.read("answer_step").any():
        warn(f"The texts of {run} are measured with their reasoning; pass --steps answer, or else --steps all.")
