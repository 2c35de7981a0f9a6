"""Which generations are independent evidence, and which generations of two runs belong together.

Repeats and duplicates of a prompt are one observation, however many texts they gave. Every interval, p-value and split
takes its units from here.
"""

import numpy as np
import pandas as pd

from stepstore.columns import PromptTable
from stepstore.errors import StepstoreError

_FEWEST_PROMPTS_OF_A_REPLAY = 5


def numbered(*keys: np.ndarray) -> np.ndarray:
    """Number the distinct combinations of some keys from 0, in the order in which they first occur."""
    codes = np.zeros(len(keys[0]), np.int64)
    for key in keys:
        own, distinct = pd.factorize(key, use_na_sentinel=False)
        codes = pd.factorize(codes * len(distinct) + own)[0]
    return codes


class Evidence:
    """The units of evidence of one run. A unit is a prompt, except where there are too few prompts to be one."""

    def __init__(self, run: PromptTable) -> None:
        self.prompts, self._decoded = numbered(run.prompt_groups()), run.decoded
        self._texts = numbered(run.read("completion")) if run.decoded == "replay" else self.prompts

    def units(self, positions: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the unit of each of these generations, numbered from 0.

        Where a few prompts only introduce many replayed texts, the texts are the units. The samples of one prompt alone
        are units too, but what follows from them holds only for that prompt.
        """
        prompts = numbered(self.prompts[positions])
        n_prompts = prompts.max(initial=-1) + 1
        if self._decoded == "replay" and n_prompts < _FEWEST_PROMPTS_OF_A_REPLAY:
            return numbered(prompts, self._texts[positions])
        return np.arange(len(prompts)) if self._decoded == "sampled" and n_prompts == 1 else prompts

    def rests_on_one_prompt(self, positions: np.ndarray) -> bool:
        return self._decoded == "sampled" and len(positions) > 1 and len(set(self.prompts[positions])) == 1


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
    return (np.arange(len(run)), np.arange(len(run))) if np.array_equal(*texts) else None


def require_pairs(run: PromptTable, baseline: PromptTable) -> tuple[np.ndarray, np.ndarray]:
    if (pairs := find_pairs(run, baseline)) is None:
        raise StepstoreError(
            f"{run} and {baseline} have different prompts, so they cannot be paired; compare like runs."
        )
    return pairs
