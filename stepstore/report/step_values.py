"""What the page shows about single steps. Each function takes some generations, and a range of their recorded steps."""

from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr

from stepstore.analysis.attribution.lens import logit_lens
from stepstore.reducing.loop import map_rows
from stepstore.report.sections import plain_numbers
from stepstore.report.spelling import token_names
from stepstore.selection.rows import Rows, TiledRows
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import Run

_ALTERNATIVES = 5
Unit = tuple[str, int, int]
"""A site's name, a layer and a unit."""


def as_slice(steps: range) -> slice:
    return slice(steps.start, steps.stop)


def at_steps(values: xr.DataArray, steps: range) -> xr.DataArray:
    """Cut a result to some steps, with NaN at those that no text has."""
    return values.sel(step=slice(steps.start, steps.stop - 1)).reset_coords(drop=True).reindex(step=steps)


def by_step(run: RunReader, steps: range, rows: Rows, values: np.ndarray) -> np.ndarray:
    """Turn (row, ...) values into (prompt, step, ...) values, with NaN where a text lacks a step."""
    out = np.full((len(run.table), len(steps), *values.shape[1:]), np.nan, np.float32)
    out[np.searchsorted(run.table.prompts, rows.prompt), rows.step - steps.start] = values
    return out


def lens_logits(run: RunReader, steps: range) -> xr.DataArray:
    """Return the chosen token's logit after each layer, lazily, by (prompt, step, layer)."""
    return at_steps(logit_lens(Run(run), steps=as_slice(steps))["logit"], steps)


def unit_values(run: RunReader, steps: range, units: Sequence[Unit]) -> np.ndarray:
    """Return a (prompt, step, unit) array, with NaN where a text lacks a step."""
    rows = run.select(as_slice(steps), *(unit[0] for unit in units)).rows()
    values = np.empty((len(rows), len(units)), np.float32)
    for place in dict.fromkeys(unit[:2] for unit in units):
        columns = [column for column, unit in enumerate(units) if unit[:2] == place]
        values[:, columns] = run.sources.pick(*place).read(rows, np.array([units[column][2] for column in columns]))
    return by_step(run, steps, rows, values)


def alternatives(run: RunReader, rows: TiledRows) -> Iterator[list[tuple[str, float | None, bool]]]:
    """Yield for each row the likeliest tokens as (text, probability, whether it was chosen), and the chosen one."""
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
    logprobs = table.read_at("token_logprob", rows)
    totals = table.read_at("token_logit", rows) - logprobs
    for (ids, logits), total, chosen, logprob in zip(
        found, totals, table.read_at("token", rows), logprobs, strict=True
    ):
        listed = dict(zip(ids.astype(int).tolist(), logits - total, strict=True))
        listed.setdefault(int(chosen), logprob)
        names, probabilities = token_names(run, listed), plain_numbers(np.exp(list(listed.values())), 4)
        yield list(zip(names, probabilities, (bool(token == chosen) for token in listed), strict=True))
