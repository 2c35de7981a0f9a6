"""Turning results into tidy tables, which have one row for each value."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from stepstore.analysis.common.step_grid import pieces
from stepstore.errors import StepstoreError
from stepstore.selection.columns import COLUMN_PREFIX

COMPONENTS = ("embed", "attn", "attn_bias", "mlp", "layer_embed", "edit", "bias", "softcap", "remainder")
"""The variables of a DLA or CWA result, in the order of their table."""
KEPT_BY_STEP = ("token", "token_logprob", "end_prob", "char_end")
KEPT_BY_PROMPT = ("n_steps", "prompt_text", "completion", "finish_reason", "repeat", "n_input", "words")
_RUN_COORDINATES = (*KEPT_BY_STEP, *KEPT_BY_PROMPT, "missed", "answer_step", "answer_words", "prompt_group")
"""The arrays of a run that come along with its DLA, so that `cwa` can do without the run."""
_INTEGERS = ("prompt", "step", "layer", "head", "unit", "rank", "rank_low", "rank_high", "top_token", "count")
_DIMENSIONS = ("prompt", "step", "site", "layer", "head", "unit", "component", "metric")
_PATTERN = ("prompt", "step", "layer", "head", "position")
_UNIT_SCORES = ("r2", "rank", "rank_low", "rank_high", "r2_low", "r2_high")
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
    analysis = result.attrs.get("analysis")
    if analysis is None:
        raise StepstoreError("This is no result of a stepstore analysis; use its own to_dataframe().")
    for piece in _value_pieces(result, analysis):
        yield _with_coordinates(piece, result, analysis)


def _value_pieces(result: xr.Dataset, analysis: str) -> Iterator[pd.DataFrame]:
    # A selection such as `sel(prompt=0)` has turned a dimension into a single value. It becomes a column again.
    picked = [dim for dim in _DIMENSIONS if dim in result.coords and not result[dim].ndim]
    if analysis == "attention" and {"value", "n_input", *_PATTERN} <= set(result.variables):
        yield from _pattern_pieces(result)
        return
    if analysis == "pca" and "value" in result:
        result = result.drop_vars(["explained", "loading", "mean", "unit"], errors="ignore")
    if picked or analysis not in ("dla", "lens", "pca") or not result.sizes.get("prompt"):
        yield _table(
            result.drop_vars(["held_out", "fold"] if analysis == "probe" else [], errors="ignore").compute(),
            analysis,
            picked,
        )
        return
    for lazy in pieces(result):
        piece, n_prompts = lazy.compute(), lazy.sizes["prompt"]
        size = max(1, _PIECE_VALUES * n_prompts // max(1, sum(values.size for values in piece.values())))
        for start in range(0, n_prompts, size):
            yield _table(piece.isel(prompt=slice(start, start + size)), analysis)


def _is_incidental(name: str, result: xr.Dataset, analysis: str) -> bool:
    """Tell whether a coordinate only comes along with a result, and labels none of its values."""
    if name in ("model", "run"):  # In the result of a list of runs, the fingerprint is no coordinate.
        return "fingerprint" in result.coords and not result["fingerprint"].ndim
    if analysis in ("dla", "cwa", "attention") and "prompt" in result.coords:
        return name == "fingerprint" or name in _RUN_COORDINATES or name.startswith(COLUMN_PREFIX)
    return name in ("fingerprint", "n_units") or (analysis == "probe" and name in ("held_out", "fold"))


def _with_coordinates(table: pd.DataFrame, result: xr.Dataset, analysis: str) -> pd.DataFrame:
    """Put before a table the coordinates that it lacks: those of a selection, and the user's own."""
    renamed = {"model": "model_name"} if analysis == "units" else {}
    added = {}
    for name, coordinate in result.coords.items():
        column, *keys = (renamed.get(str(each), str(each)) for each in (name, *coordinate.dims))
        if column in table or not set(keys) <= set(table) or _is_incidental(str(name), result, analysis):
            continue
        places = {
            dim: xr.Variable("row", result.get_index(dim).get_indexer(pd.Index(table[key])))
            for dim, key in zip(coordinate.dims, keys, strict=True)
        }
        cells = pd.Series(np.broadcast_to(coordinate.variable.isel(places).to_numpy(), len(table)), table.index)
        added[column] = cells.where(table[keys].notna().all(axis=1))  # The row of `embed` has no layer, for example.
    if not added:
        return table
    table = pd.concat([pd.DataFrame(added), table], axis=1)
    runs = [name for name in (renamed.get("model", "model"), "run") if name in table]
    return table[[*runs, *table.columns.drop(runs)]]


def _pattern_pieces(result: xr.Dataset) -> Iterator[pd.DataFrame]:
    """Yield the table of attention weights a chunk at a time. It leaves out the positions after a step's own."""
    for lazy in pieces(result) if result.sizes.get("prompt") else [result]:
        values = lazy["value"].expand_dims([dim for dim in _PATTERN if dim not in lazy.dims]).transpose(*_PATTERN)
        sizes = values.chunks or [(size,) for size in values.shape]
        for region in itertools.product(*(itertools.pairwise(np.cumsum([0, *each])) for each in sizes)):
            chunk = values[tuple(slice(*ends) for ends in region)].compute()
            cells = np.nonzero((chunk.notnull() & (chunk["position"] < chunk["n_input"] + chunk["step"])).to_numpy())
            columns = {dim: chunk[dim].to_numpy()[here] for dim, here in zip(_PATTERN, cells, strict=True)}
            yield pd.DataFrame(columns | {"value": chunk.to_numpy()[cells]})


def _frame(values: xr.Dataset) -> pd.DataFrame:
    values = values.reset_coords(drop=True)
    if not values.dims:
        return pd.DataFrame([{name: value.item() for name, value in values.data_vars.items()}])
    widest = max(values.data_vars.values(), key=lambda variable: variable.ndim)
    return values.to_dataframe(dim_order=widest.dims).reset_index()


def _with_dimensions(result: xr.Dataset, analysis: str, picked: Sequence[str]) -> xr.Dataset:
    """Give the variables back the dimensions from which one value was picked."""
    restored = {}
    for name, values in result.items():
        own = [dim for dim in picked if _has_dimension(str(name), dim, analysis)]
        values = values.reset_coords(drop=True).expand_dims({dim: [result[dim].item()] for dim in own})
        restored[name] = values.transpose(..., *(dim for dim in _DIMENSIONS if dim in values.dims))
    others = {name: coord.variable for name, coord in result.coords.items() if name not in picked}
    return xr.Dataset(restored, others, result.attrs)


def _has_dimension(variable: str, dim: str, analysis: str) -> bool:
    if analysis not in ("dla", "cwa") or dim in ("prompt", "step"):
        return True
    by_dimension = {"layer": ("attn", "attn_bias", "mlp", "layer_embed", "edit"), "head": ("attn",)}
    return variable.removesuffix("_low").removesuffix("_high") in by_dimension.get(dim, ("embed", "attn", "mlp"))


def _table(result: xr.Dataset, analysis: str, picked: Sequence[str] = ()) -> pd.DataFrame:
    result = _with_dimensions(result, analysis, picked) if picked else result
    if analysis in ("dla", "cwa"):
        table = _components(result, analysis)
    elif analysis == "units" and set(_UNIT_SCORES) <= set(result):
        flat = result.reset_coords(
            [name for name in ("site", "fingerprint") if name in set(result.coords) - set(result.dims)]
        )
        table = _frame(flat[[*_UNIT_SCORES, "site", "fingerprint"]]).dropna(subset="r2")
        runs = [dim for dim in ("model", "run") if dim in result.dims]
        table = table.sort_values([*runs, "rank"])[[*runs, "site", "layer", "unit", *_UNIT_SCORES, "fingerprint"]]
        table = table.rename(columns={"model": "model_name", "fingerprint": "model"})
    elif analysis == "scan" and {"value", "baseline"} <= set(result):
        table = _frame(result[["value", "baseline"]]).dropna(subset="value")
    else:
        shown = result.drop_vars(["fingerprint", "n_units"], errors="ignore")
        shown = shown.drop_dims(["prompt", "step"], errors="ignore") if analysis == "probe" else shown
        table = _frame(shown).dropna(subset=str(next(iter(shown.data_vars))))
    return with_whole_numbers(table)


def with_whole_numbers(table: pd.DataFrame) -> pd.DataFrame:
    integers = [name for name in _INTEGERS if name in table and table[name].dtype.kind in "iuf"]
    integers = [name for name in integers if not (table[name] % 1).any()]  # A user's column may have such a name.
    return table.astype(dict.fromkeys(integers, "Int64")).reset_index(drop=True)


def _components(result: xr.Dataset, analysis: str) -> pd.DataFrame:
    """Return the table of a DLA or CWA result, in which the column `component` names the variable."""
    frames = []
    for name in (name for name in COMPONENTS if name in result.data_vars):
        columns = {"value": name, "low": f"{name}_low", "high": f"{name}_high"}
        columns |= {name: name for name in ("count", "cut_off", "fingerprint")} if analysis == "cwa" else {}
        values = xr.Dataset(
            {column: result[source].reset_coords(drop=True) for column, source in columns.items() if source in result}
        )
        frames.append(_frame(values).dropna(subset="value").assign(component=name.removeprefix("attn_")))
    table = pd.concat(frames, ignore_index=True)
    inner = [dim for dim in ("layer", "head", "unit") if dim in table]
    outer = [str(dim) for dim in max(result.values(), key=lambda each: each.ndim).dims if dim not in inner]
    table = table[
        [
            *outer,
            "component",
            *inner,
            *(c for c in ("value", "low", "high", "count", "cut_off", "fingerprint") if c in table),
        ]
    ]
    return table.sort_values(outer, kind="stable") if outer else table
