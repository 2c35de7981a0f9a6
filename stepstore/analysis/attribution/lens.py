"""The logit lens: what the model would predict if it stopped after each layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from stepstore.analysis.attribution.readout import Readout, make_readout
from stepstore.analysis.attribution.tokens import Contrast, EndTokens, Token, Tokens
from stepstore.analysis.common.comparing import Runs, for_each, labelled
from stepstore.analysis.common.graphs import StepGraph
from stepstore.analysis.common.step_grid import StepGrid
from stepstore.reducing.loop import BATCH_BYTES, map_rows
from stepstore.reducing.resources import task_resources
from stepstore.selection.steps import Steps, steps_label
from stepstore.store.format.sites import RESID_POST
from stepstore.store.reading.reader import RunReader


def logit_lens(
    runs: Runs,
    *,
    token: Token | Sequence[Token] = "chosen",
    minus: Token | Sequence[Token] | None = None,
    token_column: str | None = None,
    minus_column: str | None = None,
    layers: Sequence[int] | None = None,
    steps: Steps | None = None,
    top: bool = False,
) -> xr.Dataset:
    """Unembed the residual stream after each layer, as if it were the last, lazily.

    Each layer's `resid_post` goes through the final norm with its own divisor.

    Args:
        runs: A run or its path. A list of them adds the dimensions `model` and `run`.
        token: As for `dla`.
        minus: As for `dla`.
        token_column: As for `dla`.
        minus_column: As for `dla`.
        layers: The layers to unembed. The default is all that were recorded.
        steps: As for `dla`.
        top: Also compute the token's `logprob` and each layer's `top_token`. This is much slower, since it needs the
            logits of the whole vocabulary.

    Returns:
        The token's `logit` by (prompt, step, layer), less that of any second token. `logprob` is of the first alone.
        For `token="end"` it is of all the end tokens, as `end_prob` is, and `logit` is then left out if it is not clear
        which of them is meant.

    Examples:
        >>> last_layer = ss.logit_lens(run, layers=[-1])["logit"].squeeze("layer")
        >>> float(abs(last_layer - run["token_logit"]).max()) < 0.01
        True
    """

    def analyse(run: RunReader) -> xr.Dataset:
        run.sources.require(RESID_POST)
        chosen = run.sources.pick_layers(layers)
        _ = run.weights  # This refuses a run whose weights are missing, before any work is done.
        grid, contrast = StepGrid.of(run, steps), Contrast.of(run, token, minus, token_column, minus_column)

        def by_layer(function: Callable[..., np.ndarray], tokens: Tokens | None, *args: Any, **sizes: int) -> Any:
            graph = StepGraph(run, grid, partial(make_readout, token=tokens, norm="own"))
            return graph.array(function, *args, layers=chosen, site=RESID_POST, trailing=sizes)

        result, first = xr.Dataset(coords=grid.coords), contrast.sides[0]
        is_probability_only = top and len(contrast.sides) == 1 and isinstance(first, EndTokens) and first.clear is None
        if not is_probability_only:
            result["logit"] = contrast.of_logits().apply(partial(by_layer, _logit))
        if top:
            token_asked, any_of = (None, first.ids) if isinstance(first, EndTokens) else (first, [])
            scanned = by_layer(_logprob_and_best, token_asked, any_of, measure=2)
            result["logprob"] = scanned[..., 0]
            result["top_token"] = scanned[..., 1].fillna(-1).astype(np.int32)
        return labelled(result, run, "lens", **contrast.labels, **steps_label(steps))

    return for_each(runs, analyse)


def _logit_of(readout: Readout, places: slice, stream: np.ndarray) -> np.ndarray:
    """Return the logit of the readout's token, from a normalised stream."""
    logit = np.einsum("ru,ru->r", stream, readout.vector[places]) + readout.offset[places]
    return np.asarray(readout.run.weights.soft_capped(logit))


def _logit(readout: Readout, layer: int) -> np.ndarray:
    weights, source = readout.run.weights, readout.run.sources.of_site(RESID_POST, layer)
    return map_rows(lambda places, values: _logit_of(readout, places, weights.normalised(values)), source, readout.rows)


def _logprob_and_best(readout: Readout, any_of: Sequence[int], layer: int) -> np.ndarray:
    """Return the log-probability of any of some tokens, or without those of the readout's, beside the top token."""
    run, weights = readout.run, readout.run.weights
    with task_resources(run.model.n_layers, 8 * BATCH_BYTES + readout.vector.nbytes):
        # The unembedding is read once for all of the part's rows.
        source = run.sources.of_site(RESID_POST, layer)
        stream = map_rows(lambda _, values: weights.normalised(values), source, readout.rows)
        total, _, best = scan_vocabulary(run, stream)
    if any_of:
        logit = np.logaddexp.reduce(weights.unembedding(np.unique(any_of))(stream), axis=1)
    else:
        logit = _logit_of(readout, slice(None), stream)
    return np.stack([logit - total, best], axis=1)


def scan_vocabulary(
    run: RunReader, stream: np.ndarray, progress: Callable[[float], None] = lambda _: None
) -> np.ndarray:
    """Unembed normalised rows, a part of the vocabulary at a time.

    Return three arrays by row: the log-sum-exp of the logits, the highest logit, and its token.
    """
    found = np.full((3, len(stream)), -np.inf, np.float32)
    total, best, best_token = found
    for part in run.weights.vocabulary_parts(run.model.vocab):
        progress(part.start / run.model.vocab)
        logits_of = run.weights.unembedding(np.arange(part.start, part.stop))
        n_rows = max(1, BATCH_BYTES // (4 * (part.stop - part.start)))
        for rows in (slice(first, first + n_rows) for first in range(0, len(stream), n_rows)):
            logits = logits_of(stream[rows])
            highest = logits.max(axis=1)
            total[rows] = np.logaddexp(total[rows], highest + np.log(np.exp(logits - highest[:, None]).sum(axis=1)))
            best_token[rows] = np.where(highest > best[rows], part.start + logits.argmax(axis=1), best_token[rows])
            best[rows] = np.maximum(best[rows], highest)
    return found
