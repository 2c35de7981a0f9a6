"""Which steps of each prompt a user's `steps` mean in a stored run, prompt positions included."""

from typing import TYPE_CHECKING

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.messages.wording import warn
from stepstore.selection.prompt_places import column_of, steps_of_texts
from stepstore.selection.steps import NEVER, PROMPT_START, Bounds, Steps, parse_steps, step_bounds
from stepstore.store.format.layout import prompt_depth
from stepstore.store.reading.weights import token_spellings

if TYPE_CHECKING:
    from stepstore.store.reading.reader import RunReader


def column_steps(run: "RunReader", column: str) -> np.ndarray:
    """Return for each prompt the step that reads the last token of a column's text."""
    texts, vocabulary = run.read("prompt_text"), token_spellings(run.weights)
    return steps_of_texts(column, run.column(column_of(column)), run.prompts, texts, run.read_ids(), vocabulary)


def existing_bounds(run: "RunReader", steps: Steps | None) -> Bounds:
    """Return the bounds of the steps that each prompt and its text have, whether or not they were recorded."""
    wanted = parse_steps(steps)
    if wanted.start >= 0:
        return step_bounds(run, steps)
    if wanted.column:
        starts = column_steps(run, wanted.column)
        stops = starts + 1
    else:
        starts = np.maximum(1 - run.read("n_input").astype(np.int64) + wanted.skips_first, wanted.start)
        stops = np.clip(wanted.stop, starts, run.n_steps)
    # A text without steps turned non-finite, which may have begun anywhere in its prompt.
    return starts * (run.n_steps > 0), stops * (run.n_steps > 0)


def recorded_bounds(run: "RunReader", steps: Steps | None, *sites: str) -> Bounds:
    """Return the bounds of some steps, and refuse any that were not recorded. `all` means those that were.

    Without `sites`, that is asked of the sites that follow `prompt_steps`.
    """
    (starts, stops), wanted = existing_bounds(run, steps), parse_steps(steps)
    depth = prompt_depth(run.settings.prompt_steps, sites)
    if (earliest := int(starts[starts < stops].min(initial=0))) >= -depth:
        return starts, stops
    if wanted.start == PROMPT_START and wanted.stop == NEVER:
        warn(f"{run} recorded no step before {-depth}, so {steps!r} starts there; extract with --prompt-steps all.")
        return np.maximum(starts, -depth), stops
    if wanted.start == PROMPT_START and not wanted.column and depth and wanted.stop > -depth:
        raise StepstoreError(
            f"{run} recorded no step before {-depth}, and {steps!r} begins with the prompt; give the steps "
            f"'{-depth}:{wanted.stop}', or extract a run with --prompt-steps all."
        )
    raise not_recorded(run, earliest)


def not_recorded(run: object, step: int) -> StepstoreError:
    return StepstoreError(
        f"{run} did not record step {step}, which lies in the prompt; extract a run with --prompt-steps all, or with "
        f"--prompt-steps {-step}."
    )
