"""Texts that did not end by themselves, whose real length is unknown.

Every result about length says how many of them it rests on. Where a limit would decide the result, it is refused unless
the user passes `allow_cut_off`.
"""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from stepstore.analysis.text.given_tokens import replayed_column
from stepstore.errors import StepstoreError
from stepstore.messages.wording import warn
from stepstore.selection.columns import PromptTable
from stepstore.selection.steps import Steps, parse_steps, step_bounds
from stepstore.store.reading.reader import RunReader

_CAUSES = {"length": "the token limit", "stop": "a stop string", "nonfinite": "numbers that overflowed"}
_COUNTED = "they count with the length that they had then"
_MOST_NOTES = 2


def is_cut_off(run: PromptTable) -> np.ndarray:
    """Tell for each text whether anything but the model's end token ended it."""
    return np.asarray(run.read("finish_reason") != "eos")


def describe_cut_off(run: PromptTable, consequence: str = _COUNTED) -> str:
    """Say how many texts did not end by themselves, what ended them, and the `consequence`. It is empty for none."""
    reasons = Counter(run.read("finish_reason")[is_cut_off(run)])
    causes = _CAUSES | ({"length": "the end of the replayed text"} if run.decoded == "replay" else {})
    if not reasons:
        return ""
    by_cause = ", ".join(f"{count:,} by {causes[reason]}" for reason, count in reasons.most_common())
    return f"{reasons.total():,} of {len(run):,} texts were cut off ({by_cause}); {consequence}."


def note_cut_off(run: PromptTable, consequence: str = _COUNTED) -> None:
    """Give the sentence of `describe_cut_off` as a warning, if any text was cut off."""
    if description := describe_cut_off(run, consequence):
        warn(f"In {run}, {description}")


def note_all_cut_off(runs: Sequence[PromptTable]) -> None:
    """Do the same for the runs of one result. A sweep has many, so they share one warning."""
    counts = {str(run): np.count_nonzero(is_cut_off(run)) for run in runs}
    sizes = {str(run): len(run) for run in runs}
    affected = {str(run): run for run in runs if counts[str(run)]}
    if len(affected) > _MOST_NOTES:
        warn(
            f"In {len(affected):,} of {len(counts):,} runs, {sum(counts.values()):,} of {sum(sizes.values()):,} texts "
            f"were cut off; {_COUNTED}, and the result's cut_off says which share they are."
        )
    else:
        for run in affected.values():
            note_cut_off(run)


def refuse_cut_off(cause: str, remedy: str = "raise --max-new-tokens") -> StepstoreError:
    """Return the error for a result that a limit would decide."""
    return StepstoreError(f"{cause}; {remedy}, or pass --allow-cut-off.")


def require_targets_reached(run: PromptTable, errors: np.ndarray, steps: Steps | None) -> None:
    """Refuse texts that were cut off while they could still have met their target. `errors` is length minus target.

    A stop string is the end that the user chose for a text, so a text that has come to one is really that short.
    """
    stops = step_bounds(run, steps)[1]
    could_grow = (stops == run.read("n_steps")) & (stops < parse_steps(steps).stop)
    is_undecided = could_grow & np.isin(run.read("finish_reason"), ("length", "nonfinite")) & (errors <= 0)
    if count := np.count_nonzero(is_undecided):
        raise refuse_cut_off(
            f"{count:,} of {len(run):,} texts of {run} were cut off before they passed their target, so the limit "
            "would decide the result"
        )


def require_same_limits(runs: Sequence[PromptTable]) -> None:
    """Refuse to compare runs if the token limit or a stop string of one would have cut the texts of another."""
    limits = [_Limits(run) for run in runs] if len(runs) > 1 else []
    for one, other in itertools.permutations(limits, 2):
        if limit := one.that_would_cut(other):
            raise refuse_cut_off(
                f"The texts of {one.run} were cut off at {limit} and those of {other.run} were not, so the limit would "
                "decide the comparison",
                "make the runs with the same limits",
            )


def _ends_as_given(run: PromptTable) -> bool:
    """Tell whether a run replays the texts of a user's column without an end token. No limit has cut those."""
    return isinstance(run, RunReader) and run.settings.replay_end is False and replayed_column(run) is not None


class _Limits:
    """The limits under which a run's texts were written."""

    def __init__(self, run: PromptTable) -> None:
        self.run, self.texts = run, run.read("completion")
        n_steps, is_at_limit = run.read("n_steps"), (run.read("finish_reason") == "length") & (not _ends_as_given(run))
        self.longest, self.cut_texts = n_steps.max(initial=0), set(self.texts[is_at_limit])
        self.token_limit = n_steps[is_at_limit].max() if self.cut_texts else np.inf
        self.stopped_texts = set(self.texts[run.read("finish_reason") == "stop"])
        # A saved attribution does not know the stop strings of its run, nor does a replay of that run.
        self.stop_strings = run.settings.stop if isinstance(run, RunReader) else None

    def that_would_cut(self, other: "_Limits") -> str | None:
        """Name a limit of this run that the other run's texts go past, if there is one."""
        # Another tokenizer may need more steps to replay the very same texts.
        if self.token_limit < other.longest and not self.cut_texts <= other.cut_texts:
            return f"{self.token_limit:,} tokens"
        is_only_one_stopped = not (other.stop_strings or other.stopped_texts or self.stopped_texts <= set(other.texts))
        if is_only_one_stopped and not self.stop_strings:
            return "a stop string"
        for stop in self.stop_strings or ():
            is_theirs = other.stop_strings is None or stop in other.stop_strings
            if not is_theirs and any(stop in text for text in set(other.texts) - set(self.texts)):
                return f"the stop string {stop!r}"
        return None
