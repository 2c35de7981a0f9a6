"""Refusing a result about length that a limit would decide, unless the user passes `allow_cut_off`."""

import itertools
from collections.abc import Sequence

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.messages.notes import warn
from stepstore.selection.columns import PromptTable
from stepstore.selection.endings import COUNTED, is_cut_off, note_cut_off
from stepstore.selection.steps import ALL, Steps, parse_steps
from stepstore.selection.text_spans import text_bounds
from stepstore.store.reading.table import RunTable

_MOST_NOTES = 2


def note_all_cut_off(runs: Sequence[PromptTable]) -> None:
    """Do the same for the runs of one result. A sweep has many, so they share one warning."""
    counts = {str(run): np.count_nonzero(is_cut_off(run)) for run in runs}
    sizes = {str(run): len(run) for run in runs}
    affected = {str(run): run for run in runs if counts[str(run)]}
    if len(affected) > _MOST_NOTES:
        warn(
            f"In {len(affected):,} of {len(counts):,} runs, {sum(counts.values()):,} of {sum(sizes.values()):,} texts "
            f"were cut off; {COUNTED}, and the result's cut_off says which share they are."
        )
    else:
        for run in affected.values():
            note_cut_off(run)


def refuse_cut_off(cause: str, remedy: str = "raise `Decoding.max_new_tokens`") -> StepstoreError:
    """Return the error for a result that a limit would decide."""
    return StepstoreError(f"{cause}; {remedy}, or pass `allow_cut_off=True`.")


def require_targets_reached(run: PromptTable, errors: np.ndarray, steps: Steps | None) -> None:
    """Refuse texts that were cut off while they could still have met their target. `errors` is length minus target.

    A stop string is the end that the user chose for a text, so a text that has come to one is really that short.
    """
    stops, wanted = text_bounds(run, steps)[1], parse_steps(steps).within or ALL
    could_grow = (stops == run.n_steps) & (stops < wanted.stop)
    is_undecided = could_grow & np.isin(run.read("finish_reason"), ("length", "nonfinite")) & (errors <= 0)
    if count := np.count_nonzero(is_undecided):
        raise refuse_cut_off(
            f"{count:,} of {len(run):,} texts of {run} were cut off before they passed their target, so the limit "
            "would decide the result"
        )


def require_same_limits(runs: Sequence[PromptTable]) -> None:
    """Refuse to compare runs if the token limit or a stop string of one would have cut the texts of another."""
    for run in runs:
        _require_one_limit(run)
    limits = [_Limits(run) for run in runs] if len(runs) > 1 else []
    for one, other in itertools.permutations(limits, 2):
        if limit := one.that_would_cut(other):
            raise refuse_cut_off(
                f"The texts of {one.run} were cut off at {limit} and those of {other.run} were not, so the limit would "
                "decide the comparison",
                "make the runs with the same limits",
            )


def _require_one_limit(run: PromptTable) -> None:
    """Refuse a run that was joined from several, if one's limit cut texts where another's did not."""
    # In a replay or a search, a text is as long as it was given or found.
    if run.decoded == "replay" or "missed" in run.built_in_columns:
        return
    at_limit = run.n_steps[run.read("finish_reason") == "length"]
    if len(at_limit) and at_limit.min() < run.n_steps.max():
        raise refuse_cut_off(
            f"Some texts of {run} were cut off at {at_limit.min():,} tokens and others are longer, so the limit would "
            "decide the result",
            "join runs with the same limits",
        )


def _ends_as_given(run: PromptTable) -> bool:
    """Tell whether a run replays the texts of a user's column without an end token. No limit has cut those."""
    return isinstance(run, RunTable) and run.settings.replay_end is False and run.replayed_column is not None


class _Limits:
    """The limits under which a run's texts were written."""

    def __init__(self, run: PromptTable) -> None:
        self.run, self.texts = run, run.read("completion")
        n_steps, is_at_limit = run.read("n_steps"), (run.read("finish_reason") == "length") & (not _ends_as_given(run))
        self.longest, self.cut_texts = n_steps.max(initial=0), set(self.texts[is_at_limit])
        self.token_limit = n_steps[is_at_limit].max() if self.cut_texts else np.inf
        self.stopped_texts = set(self.texts[run.read("finish_reason") == "stop"])
        # A saved attribution does not know the stop strings of its run, nor does a replay of that run.
        self.stop_strings = run.settings.stop if isinstance(run, RunTable) else None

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
