"""What the page shows about single steps. Each function takes some generations, and a range of their recorded steps."""

from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr

from stepstore.analysis.attribution.dla import dla
from stepstore.analysis.attribution.lens import logit_lens
from stepstore.reducing.loop import map_rows
from stepstore.report.generations import plain_numbers
from stepstore.report.shown import ShownRun
from stepstore.report.spelling import token_names
from stepstore.selection.rows import TiledRows
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import Run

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
    out = np.full((len(run.table), len(steps), len(units)), np.nan, np.float32)
    rows = run.select(_as_slice(steps), *(unit[0] for unit in units)).rows()
    places = np.searchsorted(run.table.prompts, rows.prompt)
    for place in dict.fromkeys(unit[:2] for unit in units):
        columns = [column for column, unit in enumerate(units) if unit[:2] == place]
        values = run.sources.pick(*place).read(rows, np.array([units[column][2] for column in columns]))
        out[places[:, None], rows.step[:, None] - steps.start, columns] = values
    return out


def alternatives(run: RunReader, rows: TiledRows) -> Iterator[list[tuple[str, float | None, bool]]]:
    """Yield for each row the likeliest tokens as (text, probability, whether it was chosen)."""
    is_full, table = run.sources.has("logits"), run.table

    def likeliest(places: slice, logits: np.ndarray) -> np.ndarray:
        """Return the ids and then the logits of each row's likeliest tokens."""
        count = min(_ALTERNATIVES, logits.shape[1])
        best = np.argpartition(-logits, count - 1)[:, :count]
        best = np.take_along_axis(best, np.argsort(-np.take_along_axis(logits, best, 1)), 1)
        ids = best if is_full else np.take_along_axis(run.sources.of_array("top_token").read(rows[places]), best, 1)
        return np.stack([ids, np.take_along_axis(logits, best, 1)], axis=1, dtype=float)

    found = map_rows(likeliest, run.sources.of_array("logits" if is_full else "top_logit"), rows)
    # This is the log-sum-exp of all logits, so probabilities can be computed even if only the top K are stored.
    totals = table.read_at("token_logit", rows) - table.read_at("token_logprob", rows)
    for (ids, logits), total, chosen in zip(found, totals, table.read_at("token", rows), strict=True):
        names, probabilities = token_names(run, ids.astype(int).tolist()), plain_numbers(np.exp(logits - total), 4)
        yield list(zip(names, probabilities, (ids == chosen).tolist(), strict=True))


def row_labels(shown_run: ShownRun) -> list[str]:
    """Return the labels of the rows of `attribution`."""
    if not shown_run.has_dla:
        return []
    heads = [f"head {head}" for head in range(max(shown_run.reader.model.n_heads))]
    return [*(heads if shown_run.has_heads else ["attention"]), "MLP"]
