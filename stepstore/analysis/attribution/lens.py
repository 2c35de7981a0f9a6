"""The logit lens: what the model would predict if it stopped after each layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from stepstore.analysis.attribution.readout import Readout, make_readout, through_final_norm
from stepstore.analysis.attribution.tokens import Contrast, EndTokens, Token, Tokens
from stepstore.analysis.common.comparing import Runs, for_each, labelled
from stepstore.analysis.common.graphs import StepGraph
from stepstore.analysis.common.step_grid import GRID, StepAxis
from stepstore.reducing.resources import task_resources
from stepstore.selection.steps import Steps, steps_label
from stepstore.store.format.sites import RESID_POST
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.sources import BATCH_BYTES
from stepstore.store.reading.weights import normalised, open_weights, soft_capped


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
        run.require(RESID_POST)
        chosen = run.pick_layers(layers)
        open_weights(run.group)  # This refuses a run whose weights are missing, before any work is done.
        axis, contrast = StepAxis.of(run, steps), Contrast.of(run, token, minus, token_column, minus_column)

        def by_layer(function: Callable[..., np.ndarray], tokens: Tokens | None, *args: Any, **shape: Any) -> Any:
            graph = StepGraph(run, axis, partial(make_readout, token=tokens, norm="own"))
            return graph.array(function, *args, layers=chosen, site=RESID_POST, **shape)

        dims, first = (*GRID, "layer"), contrast.sides[0]
        result = xr.Dataset(coords={"prompt": run.prompts, "step": axis.steps, "layer": chosen})
        is_probability_only = top and len(contrast.sides) == 1 and isinstance(first, EndTokens) and first.clear is None
        if not is_probability_only:
            result["logit"] = dims, contrast.of_logits().apply(partial(by_layer, _logit))
        if top:
            token_asked, any_of = (None, first.ids) if isinstance(first, EndTokens) else (first, [])
            scanned = by_layer(_logprob_and_best, token_asked, any_of, trailing=(2,))
            result["logprob"] = dims, scanned[..., 0]
            result["top_token"] = xr.DataArray(scanned[..., 1], dims=dims).fillna(-1).astype(np.int32)
        return axis.noted_in(labelled(result, run, "lens", **contrast.labels, **steps_label(steps)))

    return for_each(runs, analyse)


def _normalised(readout: Readout, layer: int) -> np.ndarray:
    """Return a layer's residual stream, normalised as by the final norm but without its gain and bias."""
    run, out = readout.run, np.empty_like(readout.vector)
    for batch, stream in readout.read(run.source(RESID_POST, layer)):
        out[batch] = normalised(stream, run.constants)
    return out


def _logit(readout: Readout, layer: int) -> np.ndarray:
    return _logit_of(_normalised(readout, layer), readout)


def _logit_of(stream: np.ndarray, readout: Readout) -> np.ndarray:
    return np.asarray(
        soft_capped(np.einsum("ru,ru->r", stream, readout.vector) + readout.offset, readout.run.constants)
    )


def _logprob_and_best(readout: Readout, any_of: Sequence[int], layer: int) -> np.ndarray:
    """Return the log-probability of any of some tokens, or without those of the readout's, beside the top token."""
    run = readout.run
    with task_resources(run.model.n_layers, 8 * BATCH_BYTES + readout.vector.nbytes):
        stream = _normalised(readout, layer)
        total, _, best = scan_vocabulary(run, stream)
    if any_of:
        vectors, offsets = through_final_norm(
            run, *(run.weights.read(name, np.unique(any_of)) for name in ("unembed", "unembed_bias"))
        )
        logit = np.logaddexp.reduce(soft_capped(stream @ vectors.T + offsets, run.constants), axis=1)
    else:
        logit = _logit_of(stream, readout)
    return np.stack([logit - total, best], axis=1)


def scan_vocabulary(
    run: RunReader, stream: np.ndarray, progress: Callable[[float], None] = lambda _: None
) -> np.ndarray:
    """Unembed normalised rows, a chunk of the vocabulary at a time.

    Return three arrays by row: the log-sum-exp of the logits, the highest logit, and its token.
    """
    weights, found = run.weights, np.full((3, len(stream)), -np.inf, np.float32)
    bias, size = weights.read("unembed_bias"), weights.specs["unembed"].chunks[0]
    (total, best, best_token), n_rows = found, max(1, BATCH_BYTES // (4 * size))
    stream, scale = (
        stream * weights.read("norm_gain") + weights.read("norm_bias"),
        np.float32(run.constants.logit_scale),
    )
    for start in range(0, len(bias), size):
        progress(start / len(bias))
        unembed, offset = weights.read("unembed", slice(start, start + size)), bias[start : start + size]
        for rows in (slice(first, first + n_rows) for first in range(0, len(stream), n_rows)):
            logits = soft_capped(scale * (stream[rows] @ unembed.T + offset), run.constants)
            highest = logits.max(axis=1)
            total[rows] = np.logaddexp(total[rows], highest + np.log(np.exp(logits - highest[:, None]).sum(axis=1)))
            best_token[rows] = np.where(highest > best[rows], start + logits.argmax(axis=1), best_token[rows])
            best[rows] = np.maximum(best[rows], highest)
    return found
