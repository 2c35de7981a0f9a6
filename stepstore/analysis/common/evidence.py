"""Which generations are independent evidence, and which generations of two runs belong together.

Repeats and duplicates of a prompt are one observation, however many texts they gave. Every interval, p-value and split
takes its units from here.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from stepstore.errors import StepstoreError
from stepstore.messages.notes import warn
from stepstore.selection.columns import PromptTable


def numbered(*keys: np.ndarray) -> np.ndarray:
    """Number the distinct combinations of some keys from 0, in the order in which they first occur."""
    codes = np.zeros(len(keys[0]), np.int64)
    for key in keys:
        own, distinct = pd.factorize(key, use_na_sentinel=False)
        codes = pd.factorize(codes * len(distinct) + own)[0]
    return codes


class Evidence:
    """The units of evidence of one run."""

    def __init__(self, run: PromptTable) -> None:
        self._run, self.prompts = run, numbered(run.prompt_groups())
        self.inputs = numbered(self.prompts, run.read("completion")) if run.decoded == "replay" else self.prompts
        """A number for all that the model was given, which in a replay includes the text."""

    def units(self, positions: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the unit of each of these generations, numbered from 0.

        A unit is a prompt. If there is only one, its samples or its different replayed texts are the units.
        """
        prompts = numbered(self.prompts[positions])
        if prompts.any():
            return prompts
        return np.arange(len(prompts)) if self._run.decoded == "sampled" else numbered(self.inputs[positions])

    def note_single_prompts(self, categories: Iterable[np.ndarray]) -> None:
        """Warn if the errors of some sets of generations will say nothing about other prompts."""
        if count := sum(self.units(each).any() and len(set(self.prompts[each])) == 1 for each in categories):
            warn(
                f"In {self._run}, {count} of the means are over the texts of one prompt only, so their errors hold for "
                "that prompt alone."
            )


def find_pairs(run: PromptTable, baseline: PromptTable) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the positions in each of two runs of the prompts that belong together, or None if theirs differ.

    A selection, or a run that was made from one, pairs with the same prompts of the whole run.
    """
    texts = run.read("prompt_text"), baseline.read("prompt_text")
    _, *pairs = np.intersect1d(run.original_prompts(), baseline.original_prompts(), return_indices=True)
    order = np.argsort(pairs[0])
    own, other = pairs[0][order], pairs[1][order]
    is_part = any(len(each) == len(own) and each.is_selection for each in (run, baseline))
    if (is_part or len(run) == len(baseline) == len(own)) and np.array_equal(texts[0][own], texts[1][other]):
        return own, other
    if not np.array_equal(*texts):
        return None
    if len(set(texts[0])) < len(run):
        warn(f"{run} and {baseline} are other selections with the same prompt texts, and are paired in their order.")
    return np.arange(len(run)), np.arange(len(run))


def require_pairs(run: PromptTable, baseline: PromptTable) -> tuple[np.ndarray, np.ndarray]:
    if (pairs := find_pairs(run, baseline)) is None:
        raise StepstoreError(
            f"{run} and {baseline} have different prompts, so they cannot be paired; compare like runs."
        )
    return pairs
