"""What the page shows about single steps. Each function takes some generations, and a range of their recorded steps."""

from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr

from stepstore.analysis.attribution.dla import dla
from stepstore.analysis.attribution.lens import logit_lens
from stepstore.report.generations import plain_numbers
from stepstore.report.shown import ShownRun
from stepstore.report.spelling import token_names
from stepstore.selection.rows import Rows
from stepstore.selection.selecting import recorded_bounds
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import Run
from stepstore.store.reading.sources import read_in_batches

_ALTERNATIVES = 5
Unit = tuple[str, int, int]
"""A site's name, a layer and a unit."""


def _as_slice(steps: range) -> slice:
    return slice(steps.start, steps.stop)


def _at(values: xr.DataArray, steps: range) -> xr.DataArray:
    """Cut a result to some steps, with NaN at those that no text has."""
    return values.sel(step=slice(steps.start, steps.stop - 1)).reset_coords(drop=True).reindex(step=steps)


def attribution(run: RunReader, steps: range, layers: Sequence[int], *, heads: bool) -> xr.DataArray:
    """Return the lazy DLA by (prompt, step, layer, row). The rows are the heads or all attention, and then the MLP."""
    result = dla(Run(run), heads=heads, layers=layers, steps=_as_slice(steps))
    attn, mlp = (_at(result[name], steps) for name in ("attn", "mlp"))
    rows = attn.drop_vars("head") if heads else attn.expand_dims("head", axis=3)
    return xr.concat([rows, mlp.expand_dims("head", axis=3)], "head")


def lens_logits(run: RunReader, steps: range) -> xr.DataArray:
    """Return the chosen token's logit after each layer, lazily, by (prompt, step, layer)."""
    return _at(logit_lens(Run(run), steps=_as_slice(steps))["logit"], steps)


def unit_values(run: RunReader, steps: range, units: Sequence[Unit]) -> np.ndarray:
    """Return a (prompt, step, unit) array, with NaN where a text lacks a step."""
    out = np.full((len(run), len(steps), len(units)), np.nan, np.float32)
    rows = Rows.of(run.group, run.prompts, *recorded_bounds(run, _as_slice(steps), *(unit[0] for unit in units)))
    for place in dict.fromkeys(unit[:2] for unit in units):
        columns = [column for column, unit in enumerate(units) if unit[:2] == place]
        values = run.source(*run.pick_place(*place)).read(rows, np.array([units[column][2] for column in columns]))
        out[np.searchsorted(run.prompts, rows.prompt)[:, None], rows.step[:, None] - steps.start, columns] = values
    return out


def alternatives(run: RunReader, rows: Rows) -> Iterator[list[tuple[str, float | None, bool]]]:
    """Yield for each row the likeliest tokens as (text, probability, whether it was chosen)."""
    is_full = run.has("logits")
    # This is the log-sum-exp of all logits, so probabilities can be computed even if only the top K are stored.
    totals, chosen = run.read_at("token_logit", rows) - run.read_at("token_logprob", rows), run.read_at("token", rows)
    for batch, logits in read_in_batches(run.array_source("logits" if is_full else "top_logit"), rows):
        ids = None if is_full else run.array_source("top_token").read(rows[batch])
        for row, (total, own) in enumerate(zip(totals[batch], chosen[batch], strict=True)):
            count = min(_ALTERNATIVES, logits.shape[1])
            best = np.argpartition(-logits[row], count - 1)[:count]
            best = best[np.argsort(-logits[row, best])]
            tokens = best if ids is None else ids[row, best]
            probabilities = plain_numbers(np.exp(logits[row, best] - total), 4)
            yield list(zip(token_names(run, tokens.tolist()), probabilities, (tokens == own).tolist(), strict=True))


def map_rows(shown_run: ShownRun) -> list[str]:
    """Return the labels of the rows of `attribution`."""
    if not shown_run.has_dla:
        return []
    heads = [f"head {head}" for head in range(max(shown_run.reader.model.n_heads))]
    return [*(heads if shown_run.has_heads else ["attention"]), "MLP"]
