"""Which rows come from the same tokens. Those have the same activations, but for rounding."""

import numpy as np
import pandas as pd

from stepstore.store.reading.ragged import Ragged
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.rows import Rows


def hashes_of_read_tokens(run: RunReader) -> Ragged:
    """Return for every prompt position and step a hash of all the tokens that the model has read by then."""
    n_input = run.read("n_input").astype(np.int64)
    factors = np.random.default_rng(0).integers(0, 2**64, (n_input + run.n_steps).max(), np.uint64)
    hashes = []
    for prompt, generated in zip(run.read_ids(), run.read_steps("token"), strict=True):
        read = np.concatenate([prompt, generated[:-1]]).astype(np.uint64) + np.uint64(1)
        hashes.append(np.cumsum(read * factors[: len(read)]))
    joined = Ragged.join(hashes, np.uint64)
    return Ragged(joined.values, joined.n_steps, 1 - n_input)


def _shares(hashes: np.ndarray) -> pd.Series:
    return pd.Series(hashes).value_counts(normalize=True).sort_index()


def have_read_the_same(run: RunReader, hashes: Ragged, first: Rows, second: Rows) -> bool:
    """Tell whether two sets of rows come from the same sequences of tokens, in the same proportions."""
    return _shares(run.at(hashes, first)).equals(_shares(run.at(hashes, second)))


def first_step_that_differs(run: RunReader, hashes: Ragged, first: Rows, second: Rows) -> int | None:
    """Return the first step after some rows by which the prompts of the two sets have read other tokens, if any."""
    sides = [np.unique(rows.prompt) for rows in (first, second)]
    last_steps = [run.n_steps[np.searchsorted(run.prompts, prompts)] - 1 for prompts in sides]
    for step in range(int(max(first.step.max(), second.step.max())) + 1, int(run.n_steps.max())):
        later = (Rows.at(run.group, each, np.minimum(step, last)) for each, last in zip(sides, last_steps, strict=True))
        if not have_read_the_same(run, hashes, *later):
            return step
    return None
