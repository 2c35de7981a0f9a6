"""Which rows come from the same tokens. Those have the same activations, but for rounding."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from stepstore.selection.ragged import Ragged
from stepstore.selection.rows import Rows
from stepstore.store.reading.table import RunTable


def _running_hashes(texts: Sequence[np.ndarray], first_steps: np.ndarray | None = None) -> Ragged:
    factors = np.random.default_rng(0).integers(0, 2**64, max(map(len, texts)), np.uint64)
    joined = Ragged.join((np.cumsum((ids + 1).astype(np.uint64) * factors[: len(ids)]) for ids in texts), np.uint64)
    return Ragged(joined.values, joined.n_steps, first_steps)


def hashes_of_read_tokens(run: RunTable) -> Ragged:
    """Return for every prompt position and step a hash of all the tokens that the model has read by then."""
    texts = [np.append(ids, own[:-1]) for ids, own in zip(run.read_ids(), run.read_steps("token"), strict=True)]
    return _running_hashes(texts, 1 - run.read("n_input").astype(np.int64))


def hashes_of_texts_so_far(run: RunTable, rows: Rows) -> np.ndarray:
    """Return for some rows a hash of the tokens that were generated before them."""
    hashes = _running_hashes([np.append(0, own) for own in run.read_steps("token")])
    return run.at(hashes, Rows(rows.prompt, np.maximum(rows.step, 0)))


def _shares(hashes: np.ndarray) -> pd.Series:
    return pd.Series(hashes).value_counts(normalize=True).sort_index()


def have_read_the_same(run: RunTable, hashes: Ragged, first: Rows, second: Rows) -> bool:
    """Tell whether two sets of rows come from the same sequences of tokens, in the same proportions."""
    return _shares(run.at(hashes, first)).equals(_shares(run.at(hashes, second)))


def first_step_that_differs(run: RunTable, hashes: Ragged, first: Rows, second: Rows) -> int | None:
    """Return the first step after some rows by which the prompts of the two sets have read other tokens, if any."""
    sides = [np.unique(rows.prompt) for rows in (first, second)]
    last_steps = [run.n_steps[np.searchsorted(run.prompts, prompts)] - 1 for prompts in sides]
    for step in range(int(max(first.step.max(), second.step.max())) + 1, int(run.n_steps.max())):
        later = (Rows(each, np.minimum(step, last)) for each, last in zip(sides, last_steps, strict=True))
        if not have_read_the_same(run, hashes, *later):
            return step
    return None
