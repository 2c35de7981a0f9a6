"""The KL divergence between what two runs predict, worked out a part of the vocabulary at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from stepstore.analysis.differences.aligning import AlignedRuns
from stepstore.reducing.loop import BATCH_BYTES
from stepstore.selection.rows import TiledRows
from stepstore.store.format.sites import RESID_POST
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.sources import RowSource

_ROWS_AT_ONCE = 1024
_TOKENS_AT_ONCE = BATCH_BYTES // (4 * _ROWS_AT_ONCE)
_LOWEST_LOGIT = -1e30  # Some models rule a token out with minus infinity, which would make the sums NaN.


def stores_logits(run: RunReader) -> bool:
    arrays = run.sources.arrays
    return run.sources.has("logits") and not arrays.is_derived(arrays.specs["logits"])


def can_unembed(run: RunReader) -> bool:
    sources = run.sources
    return RESID_POST in sources.step_sites and run.model.n_layers - 1 in sources.layers and not run.lacks_weights


def gives_logits(run: RunReader) -> bool:
    return stores_logits(run) or can_unembed(run)


def why_no_divergence(a: RunReader, b: RunReader) -> str | None:
    """Say why two runs have no KL(a ‖ b), or return None if they have one."""
    for run in (a, b):
        if not gives_logits(run):
            stream = "the weights" if run.lacks_weights else "the last layer's resid_post at each step"
            reason = f"The KL divergence needs full logits, or else {stream}, and {run} has neither"
            return f"{reason}; replay it with `Recording(logits='full')`."
    if a.model.vocab > b.model.vocab:
        return f"The KL divergence is infinite, since {a} predicts tokens that {b} lacks; swap the two runs."
    return None


@dataclass(frozen=True)
class _Logits:
    source: RowSource
    unembedded_by: RunReader | None
    """The run whose weights turn the source into logits, unless it holds the logits themselves."""

    @classmethod
    def of(cls, run: RunReader, as_stored: bool, renumbered: Callable[[RowSource], RowSource]) -> "_Logits":
        if as_stored or not can_unembed(run):
            return cls(renumbered(run.sources.of_array("logits")), None)
        return cls(renumbered(run.sources.of_site(RESID_POST, run.model.n_layers - 1)), run)

    def at(self, rows: TiledRows) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function from some tokens to their (row, token) logits."""
        if self.unembedded_by is None:
            return lambda tokens: self.source.read(rows, tokens)
        weights = self.unembedded_by.weights
        stream = weights.normalised(self.source.read(rows))
        return lambda tokens: weights.unembedding(tokens)(stream)


@dataclass(frozen=True)
class Divergence:
    """Gives KL(a ‖ b) in nats."""

    a: _Logits
    b: _Logits
    n_tokens: int
    n_further: int = 0
    """How many further tokens only b has. The probability that they take counts against b."""

    @classmethod
    def of(cls, runs: AlignedRuns) -> "Divergence":
        # Stored logits were rounded to the model's precision. Both runs take the same way, so that equal ones give 0.
        as_stored = stores_logits(runs.a) and stores_logits(runs.b)
        a, b = _Logits.of(runs.a, as_stored, lambda source: source), _Logits.of(runs.b, as_stored, runs.renumbered)
        return cls(a, b, runs.a.model.vocab, runs.b.model.vocab - runs.a.model.vocab)

    def at(self, rows: TiledRows) -> np.ndarray:
        return np.concatenate([self._of_batch(rows[batch]) for batch in rows.batches(_ROWS_AT_ONCE)])

    def _of_batch(self, rows: TiledRows) -> np.ndarray:
        logits_of_a, logits_of_b = self.a.at(rows), self.b.at(rows)
        totals_a, totals_b, mean_gaps = [], [], []
        for tokens in _in_parts(0, self.n_tokens):
            a, b = np.maximum(logits_of_a(tokens), _LOWEST_LOGIT), np.maximum(logits_of_b(tokens), _LOWEST_LOGIT)
            total_a, probabilities = _softmax(a)
            totals_a.append(total_a)
            totals_b.append(_softmax(b)[0])
            mean_gaps.append((probabilities * (a - b)).sum(axis=1, dtype=float))
        for tokens in _in_parts(self.n_tokens, self.n_tokens + self.n_further):
            totals_b.append(_softmax(np.maximum(logits_of_b(tokens), _LOWEST_LOGIT))[0])
        # The divergence is the mean gap of the logits under a's probabilities, less the gap of their log-sum-exps.
        total_a, total_b = np.logaddexp.reduce(totals_a), np.logaddexp.reduce(totals_b)
        mean_gap = (np.exp(np.array(totals_a) - total_a) * mean_gaps).sum(axis=0)
        return np.asarray(np.maximum(mean_gap - (total_a - total_b), 0))


def _in_parts(start: int, stop: int) -> Iterator[np.ndarray]:
    for first in range(start, stop, _TOKENS_AT_ONCE):
        yield np.arange(first, min(first + _TOKENS_AT_ONCE, stop))


def _softmax(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the log-sum-exp of each row in float64, and the row's probabilities."""
    highest = logits.max(axis=1, keepdims=True)
    weights = np.exp(logits - highest)
    total = weights.sum(axis=1, dtype=float)
    weights /= total[:, None].astype(np.float32)
    return highest[:, 0] + np.log(total), weights
