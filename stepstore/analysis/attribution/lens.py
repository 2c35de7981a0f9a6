"""The logit lens: what the model would predict if it stopped after each layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from stepstore.analysis.attribution.tokens import (
    Contrast,
    Readout,
    Token,
    Tokens,
    make_readout,
)
from stepstore.analysis.common.comparing import Runs, for_each, labelled
from stepstore.analysis.common.graphs import StepGraph
from stepstore.analysis.common.padding import GRID, StepAxis
from stepstore.analysis.common.resources import task_resources
from stepstore.sites import RESID_POST
from stepstore.steps import Steps, steps_label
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

        def by_layer(function: Callable[..., np.ndarray], tokens: Tokens | None, *trailing: int) -> Any:
            graph = StepGraph(run, axis, partial(make_readout, token=tokens, norm="own"))
            return graph.array(function, layers=chosen, trailing=trailing, site=RESID_POST)

        dims, (first, *second) = (*GRID, "layer"), (by_layer(_logit, side) for side in contrast.sides)
        coords = {"prompt": run.prompts, "step": axis.steps, "layer": chosen}
        result = xr.Dataset({"logit": (dims, first - second[0] if second else first)}, coords)
        if top:
            scanned = by_layer(_total_and_best, contrast.sides[0], 2)
            result["logprob"] = dims, first - scanned[..., 0]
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
    logits = np.einsum("ru,ru->r", _normalised(readout, layer), readout.vector) + readout.offset
    return np.asarray(soft_capped(logits, readout.run.constants))


def _total_and_best(readout: Readout, layer: int) -> np.ndarray:
    with task_resources(readout.run.model.n_layers, 8 * BATCH_BYTES + readout.vector.nbytes):
        return scan_vocabulary(readout.run, _normalised(readout, layer))[::2].T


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
