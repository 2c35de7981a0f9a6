"""Which steps a user means by `steps`: a range, a part of each text, or a place in each prompt."""

import operator
from dataclasses import dataclass

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.messages.wording import warn
from stepstore.selection.columns import PromptTable
from stepstore.text.reasoning import MARKS

Steps = int | str | slice
Bounds = tuple[np.ndarray, np.ndarray]
"""For each prompt, the first of some steps and the one after the last. The two are equal if it has none of them."""
PARTS = ("reasoning", "answer")
PROMPT_START = -(2**31)  # This step lies before the first position of any prompt.
NEVER = 2**31


@dataclass(frozen=True)
class StepRange:
    """The steps from `start` to before `stop`. Step 0 is the last prompt position, and step -k lies k before it."""

    start: int = 0
    stop: int = NEVER
    part: str | None = None
    """If it is `reasoning` or `answer`, only that part of each text is meant."""
    column: str | None = None
    """If it is set, only one step of each prompt is meant: the last token of this column's text."""
    skips_first: bool = False
    """Whether the first position of each prompt is left out. Its activations can dwarf all others."""


_NAMED = {
    "all": StepRange(PROMPT_START),
    "prompt": StepRange(PROMPT_START, 1),
    "all-but-first": StepRange(PROMPT_START, skips_first=True),
    "prompt-but-first": StepRange(PROMPT_START, 1, skips_first=True),
    "generated": StepRange(1),
    **{part: StepRange(part=part) for part in PARTS},
}


def parse_steps(steps: Steps | None) -> StepRange:
    """Parse `3`, `1:`, `-5:`, `2:5`, a slice, a name such as `all`, or `@COLUMN`. None means from step 0 on."""
    if steps is None:
        return StepRange()
    try:
        if isinstance(steps, str):
            if steps in _NAMED:
                return _NAMED[steps]
            if steps.startswith("@") and steps[1:].strip():
                return StepRange(PROMPT_START, 1, column=steps[1:].strip())
            first, is_range, last = steps.partition(":")
            ends = [int(end) if end.strip() else None for end in (first, last)]
            given = slice(*ends) if is_range else slice(int(first), int(first) + 1)
        else:
            given = steps if isinstance(steps, slice) else slice(steps, operator.index(steps) + 1)
        stop = NEVER if given.stop is None else min(operator.index(given.stop), NEVER)
        open_start = 0 if stop > 0 else PROMPT_START
        start = open_start if given.start is None else max(operator.index(given.start), PROMPT_START)
        if given.step in (None, 1) and stop > start:
            return StepRange(start, stop)
    except (ValueError, TypeError):
        pass
    raise StepstoreError(
        f"{steps!r} is no range of steps; write it as 3, 1:, 2:5 or -5:, where negative steps lie in the prompt, or as "
        "all, prompt, all-but-first, prompt-but-first, reasoning, answer or @COLUMN."
    )


def steps_label(steps: Steps | None) -> dict[str, str]:
    """Return the attribute with which a result says what steps it was made from. There is none for the default."""
    if isinstance(steps, slice):
        steps = ":".join("" if end is None else str(end) for end in (steps.start, steps.stop))
    return {} if steps is None else {"steps": str(steps)}


def step_bounds(run: PromptTable, steps: Steps | None) -> Bounds:
    """Return the bounds of some steps within the generated texts. Prompt positions are no part of those."""
    wanted, n_steps = parse_steps(steps), run.read("n_steps").astype(np.int64)
    if wanted.start < 0 and wanted != _NAMED["all"]:
        raise StepstoreError(f"The steps {steps!r} lie in the prompt, and this measures the text; give some from 0 on.")
    if wanted.part is None:
        return np.minimum(n_steps, max(0, wanted.start)), np.minimum(n_steps, wanted.stop)
    if run.reasoning is None:
        warn(f"{run} has no record of any reasoning, so all its steps count as the answer.")
    border = run.read("answer_step").astype(np.int64) if run.reasoning else 0 * n_steps
    return (border, n_steps) if wanted.part == "answer" else (0 * n_steps, border)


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


def has_reasoned(run: PromptTable) -> bool:
    """Tell whether any text of a run has reasoning. A model that can reason may have had that switched off."""
    return bool(run.reasoning and run.read("answer_step").any())


def steps_to_measure(run: PromptTable, steps: Steps | None) -> Steps | None:
    """Return the steps at which a run's texts are measured. By default those are the answer's, if the model reasons."""
    if steps is None and run.reasoning:
        steps = "answer"
    if steps is not None and not np.less(*step_bounds(run, steps)).any():
        warn(f"No text of {run} has the steps {steps!r}, so all count as empty.")
    return steps
