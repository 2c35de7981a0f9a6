"""Turning results into tidy tables, which have one row for each value."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from stepstore.analysis.common.step_bounds import computed_pieces, values_in_cell
from stepstore.analysis.common.step_grid import on_grid
from stepstore.analysis.results.table_forms import FORMS, TableForm
from stepstore.errors import StepstoreError
from stepstore.selection.columns import COLUMN_PREFIX

_INTEGERS = ("prompt", "step", "layer", "head", "unit", "rank", "rank_low", "rank_high", "top_token", "count")
_DIMENSIONS = ("prompt", "step", "site", "layer", "head", "unit", "position", "component", "metric")
_INTERVAL = {"value": "", "low": "_low", "high": "_high"}
_PIECE_VALUES = 2_000_000


def to_table(result: xr.Dataset) -> pd.DataFrame:
    """Compute a result, and return it as the tidy table that `save` writes to a `.csv` file.

    Args:
        result: What an analysis such as `dla` or `probe` returned.

    Returns:
        A table with a column for each dimension, also if one value of it was selected, and for each coordinate that
        you added. Steps past the end of a generation have no rows.

    Examples:
        >>> list(ss.to_table(ss.probe(run, sites=["mlp_out"], layers=[1])))[:8]
        ['site', 'layer', 'r2', 'r2_shuffled', 'alpha', 'r2_position', 'r2_low', 'r2_high']
    """
    return pd.concat(list(table_pieces(result)), ignore_index=True)


def table_pieces(result: xr.Dataset) -> Iterator[pd.DataFrame]:
    """Yield a result's table in pieces. Results with a value for every step come a few prompts at a time."""
    if "analysis" not in result.attrs:
        raise StepstoreError("This is no result of a stepstore analysis; use its own to_dataframe().")
    form = FORMS.get(result.attrs["analysis"], TableForm())
    if not (names := _shown_variables(result, form)):
        raise StepstoreError("The result has none of its values left; select at least one of them.")
    # A selection such as `sel(prompt=0)` has turned a dimension into a single value. It becomes a column again.
    picked = [dim for dim in _DIMENSIONS if dim in result.coords and not result[dim].ndim]
    shown = result[[*names, *(name for name in form.beside if name in result.variables)]]
    shown = shown.drop_vars(set(on_grid(shown)) - {*names, *form.beside})
    for piece in _small_pieces(shown):
        table = _with_coordinates(_table(piece, names, picked, form), result, form)
        yield with_whole_numbers(table.rename(columns=form.renamed))


def with_whole_numbers(table: pd.DataFrame) -> pd.DataFrame:
    integers = [name for name in _INTEGERS if name in table and table[name].dtype.kind in "iuf"]
    integers = [name for name in integers if not (table[name] % 1).any()]  # A user's column may have such a name.
    return table.astype(dict.fromkeys(integers, "Int64")).reset_index(drop=True)


def _shown_variables(result: xr.Dataset, form: TableForm) -> list[str]:
    present = [str(name) for name in result.data_vars]
    components = [name + end for name in form.components if name in present for end in _INTERVAL.values()]
    if components:
        return [name for name in components if name in present]
    if form.values and set(form.values) <= set(present):
        return list(form.values)
    shown = [name for name in present if not form.hides(name) and name not in form.beside]
    return [name for name in shown if not name.startswith(form.summaries)] or shown


def _small_pieces(result: xr.Dataset) -> Iterator[xr.Dataset]:
    """Compute a result in pieces that fit in memory, and divide those further so that their tables do too."""
    if not on_grid(result) or not all(result.sizes.values()):
        yield result.compute()
        return
    n_steps = max(1, _PIECE_VALUES // values_in_cell(result))
    for piece in computed_pieces(result):
        n_prompts = max(1, n_steps // piece.sizes["step"])
        for first in range(0, piece.sizes["prompt"], n_prompts):
            for step in range(0, piece.sizes["step"], n_steps):
                yield piece.isel(prompt=slice(first, first + n_prompts), step=slice(step, step + n_steps))


def _table(piece: xr.Dataset, names: Sequence[str], picked: Sequence[str], form: TableForm) -> pd.DataFrame:
    beside = {name: name for name in form.beside if name in piece.variables and name not in (*piece.dims, *picked)}
    frames = []
    for name in (name for name in form.components if name in names):
        columns = {column: name + end for column, end in _INTERVAL.items() if name + end in names}
        own = [dim for dim in picked if dim not in form.keys or dim in form.components[name]]
        frames.append(_frame(piece, columns | beside, own, form).assign(component=name.removeprefix("attn_")))
    frames = frames or [_frame(piece, {name: name for name in names} | beside, picked, form)]
    table = pd.concat(frames, ignore_index=True)
    if not form.keys:
        return table
    outer = [str(column) for column in table if column in (*piece.dims, *picked) and column not in form.keys]
    keys = [column for column in form.keys if column in table]
    table = table[[*outer, *keys, *table.columns.drop([*outer, *keys])]]
    return table.sort_values([*outer, *(column for column in form.ranked_by if column in table)], kind="stable")


def _frame(piece: xr.Dataset, columns: dict[str, str], picked: Sequence[str], form: TableForm) -> pd.DataFrame:
    """Return a row for each cell in which the first of some variables has a value. `columns` gives each its column."""
    variables = {column: piece.variables[name] for column, name in columns.items()}
    widest_first = sorted(variables.values(), key=lambda values: -values.ndim)
    sizes = {str(dim): size for values in widest_first for dim, size in values.sizes.items()}
    if picked:
        sizes |= dict.fromkeys(picked, 1)
        order = [*(dim for dim in sizes if dim not in _DIMENSIONS), *(dim for dim in _DIMENSIONS if dim in sizes)]
        sizes = {dim: sizes[dim] for dim in order}
    has_row = next(iter(variables.values())).notnull()
    if form.exists:
        has_row = has_row & form.exists(piece).variable
    cells = np.flatnonzero(has_row.set_dims(sizes).to_numpy())
    places = np.unravel_index(cells, tuple(sizes.values())) if sizes else ()
    labels = {dim: _column(piece[dim].to_numpy(), here) for dim, here in zip(sizes, places, strict=True)}
    values = {column: _column(each.set_dims(sizes).to_numpy(), cells) for column, each in variables.items()}
    return pd.DataFrame(labels | values)


def _column(values: np.ndarray, places: np.ndarray) -> Any:
    """Take some values. Texts keep their type if none is taken, so that all pieces of a table agree in theirs."""
    return pd.Series(values.ravel()).array[places] if values.dtype.kind in "OU" else values.ravel()[places]


def _with_coordinates(table: pd.DataFrame, result: xr.Dataset, form: TableForm) -> pd.DataFrame:
    """Put before a table the coordinates that it lacks: those of a selection, and the user's own."""
    added = {}
    for name, coordinate in result.coords.items():
        keys = list(coordinate.dims)
        if name in table or not set(keys) <= set(table) or _only_comes_along(str(name), result, form):
            continue
        places = {dim: xr.Variable("row", result.get_index(dim).get_indexer(pd.Index(table[dim]))) for dim in keys}
        cells = pd.Series(np.broadcast_to(coordinate.variable.isel(places).to_numpy(), len(table)), table.index)
        added[name] = cells.where(table[keys].notna().all(axis=1))  # The row of `embed` has no layer, for example.
    if not added:
        return table
    table = pd.concat([pd.DataFrame(added), table], axis=1)
    runs = [name for name in ("model", "run") if name in table]
    return table[[*runs, *table.columns.drop(runs)]]


def _only_comes_along(name: str, result: xr.Dataset, form: TableForm) -> bool:
    if name in ("model", "run"):  # In the result of a list of runs, the fingerprint is no coordinate.
        return "fingerprint" in result.coords and not result["fingerprint"].ndim
    return form.hides(name) or (name.startswith(COLUMN_PREFIX) and "prompt" in result.coords)
