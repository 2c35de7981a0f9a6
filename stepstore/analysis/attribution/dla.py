"""Direct logit attribution: what each layer, head or unit adds to a token's logit."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import dask
import numpy as np
import xarray as xr

from stepstore.analysis.attribution.tokens import Readout, Token, readout, resolve_token, soft_capped
from stepstore.analysis.common.comparing import Runs, for_each, labelled
from stepstore.analysis.common.graphs import once, over_parts, split_into_parts
from stepstore.analysis.common.resources import task_resources
from stepstore.errors import StepstoreError, require_choice
from stepstore.store.format.layout import COLUMN_PREFIX
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.rows import read_rows

NORMS = ("final", "none")
_GRID = ("prompt", "step")
_KEPT = (
    "token",
    "token_logprob",
    "end_prob",
    "char_end",
    "n_steps",
    "prompt_text",
    "completion",
    "finish_reason",
    "repeat",
    "n_input",
)


def dla(
    runs: Runs,
    *,
    heads: bool = False,
    units: bool = False,
    norm: str = "final",
    token: Token = "chosen",
    minus: Token | None = None,
    layers: Sequence[int] | None = None,
) -> xr.Dataset:
    """Attribute a token's logit to the components that wrote the stream, lazily.

    The variables `attn` and `mlp` are (prompt, step, layer); `embed`, `bias` and `remainder` are (prompt, step).
    With `norm="final"` they sum to `logit`. The run's small arrays come along as coordinates, so `cwa` can take
    the result in place of the run.

    Args:
        heads: Split `attn` by head, with the projection's bias in `attn_bias`.
        units: Split `embed`, `attn` and `mlp` by unit of the stream.
        norm: `final` goes through the final norm with its divisor frozen; `none` uses the bare unembedding.
        token: An id, one token's text, `"end"`, or `"chosen"` for each step's own.
        minus: Attribute the difference of `token`'s logit and this one's.
        layers: By default all that were recorded. The others end up in `remainder`.
    """
    require_choice("norm", norm, NORMS)
    if heads and units:
        raise StepstoreError("Both --heads and --units are given; keep one.")

    def analyse(run: RunReader) -> xr.Dataset:
        run.require("head_out" if heads else "attn_out", "mlp_out")
        chosen = run.pick_layers(layers)
        if norm == "final" and layers is None and (len(chosen) < run.model["n_layers"] or "embed" not in run.sites):
            warnings.warn(f"{run} lacks embed or some layers, so `remainder` includes them.", stacklevel=2)
        attribute = partial(_attribute, run, chosen, heads, units, norm)
        result = attribute(resolve_token(run, token))
        if minus is not None:
            result = result - attribute(resolve_token(run, minus))
        names = (*_KEPT, *(COLUMN_PREFIX + name for name in run.user_columns))
        kept = {name: (run.group.specs[name].dims, run.read(name)) for name in names}
        kept["words"] = (("prompt",), run.column("words"))
        return labelled(
            result.assign_coords(kept),
            run,
            "dla",
            norm=norm,
            of_token=str(token),
            minus="" if minus is None else str(minus),
        )

    return for_each(runs, analyse)


def _attribute(run: RunReader, layers: list[int], heads: bool, units: bool, norm: str, token: int | None) -> xr.Dataset:
    attrs = run.weights.attrs  # also refuses a run whose weights are missing, before any work
    parts = split_into_parts(run)
    states = [dask.delayed(readout)(once(part), token, norm) for part in parts]
    unit_dim, width = (("unit",), (run.model["width"],)) if units else ((), ())

    def term(site: str, by_layer: list[int] | None = layers, by_unit: bool = units) -> xr.DataArray:
        values = over_parts(parts, states, _term, site, by_unit, layers=by_layer, trailing=width if by_unit else ())
        dims = (*_GRID, *(["layer"] if by_layer else []), *(unit_dim if by_unit else ()))
        return xr.DataArray(values, {"layer": by_layer} if by_layer else {}, dims)

    found: dict[str, Any] = {"embed": term("embed", None)} if "embed" in run.sites else {}
    edits = []
    if heads:
        n_heads = max(run.model["n_heads"])
        split = over_parts(parts, states, _heads, n_heads, layers=layers, trailing=(n_heads + 1,))
        found["attn"] = xr.DataArray(
            split[..., :-1], {"layer": layers, "head": range(n_heads)}, (*_GRID, "layer", "head")
        )
        found["attn_bias"] = xr.DataArray(split[..., -1], {"layer": layers}, (*_GRID, "layer"))
        # An edit of the attention term comes after the heads, so it belongs to none of them.
        if edited := sorted({e["layer"] for e in run.group.attrs["edits"] if e["site"] == "attn_out"} & set(layers)):
            run.require("attn_out")
            edits.append(term("attn_out", edited) - found["attn"].sum("head") - found["attn_bias"])
    else:
        found["attn"] = term("attn_out")
    found["mlp"] = term("mlp_out")
    if "edit" in run.group.specs and (edited := sorted(set(run.group.read("edit_layer").tolist()) & set(layers))):
        edits.append(term("edit", edited, by_unit=False))
    if edits:
        found["edit"] = xr.concat(edits, "kind", join="outer").sum("kind", min_count=1).reindex(layer=layers)
    if norm == "final":
        found["bias"] = xr.DataArray(over_parts(parts, states, _offset), dims=_GRID)
        total = sum(
            values.sum([dim for dim in values.dims if dim not in _GRID]) for values in found.values() if values.ndim > 2
        )
        total = total + sum(values for values in found.values() if values.ndim == 2)
        capped = soft_capped(run.weights, total)
        if attrs["softcap"]:
            found["softcap"] = capped - total
        if token is None or "logits" in run.group.specs:
            found["logit"] = xr.DataArray(over_parts(parts, states, _logit, token), dims=_GRID)
            found["remainder"] = found["logit"] - capped
    coords = {"prompt": run.prompts, "step": range(parts[0].max_steps)}
    return xr.Dataset(found, coords | ({"unit": range(run.model["width"])} if units else {}))


def _term(state: Readout, site: str, by_unit: bool, layer: int = 0) -> np.ndarray:
    run = state.part.run
    index = run.group.read("edit_layer").tolist().index(layer) if site == "edit" else run.layer_index(site, layer)
    out = np.empty(state.vector.shape if by_unit else len(state.rows), np.float32)
    for batch, values in state.read(site, index):
        out[batch] = values * state.vector[batch] if by_unit else np.einsum("ru,ru->r", values, state.vector[batch])
    return state.on_grid(out)


def _heads(state: Readout, most_heads: int, layer: int) -> np.ndarray:
    """(prompt, step, head), with the projection's bias as one more head."""
    run, weights = state.part.run, state.part.run.weights
    n_heads, n_units = run.model["n_heads"][layer], run.model["head_units"][layer]
    out = np.full((len(state.rows), most_heads + 1), np.nan, np.float32)
    with task_resources(run.model["n_layers"], 12 * n_units * run.model["width"]):
        projection, bias = weights.read("out_proj", [layer])[0, :n_units], weights.read("out_bias")[layer]
        for batch, values in state.read("head_out", run.layer_index("head_out", layer)):
            vector, values = state.vector[batch], values[:, :n_units]
            if "out_norm_gain" in weights.specs:  # through the post-norm, with its divisor frozen too
                squares = np.square(values @ projection + bias).mean(axis=1, keepdims=True)
                vector = (
                    vector * weights.read("out_norm_gain")[layer] / np.sqrt(squares + weights.attrs["out_norm_eps"])
                )
            shape = (len(values), n_heads, -1)
            out[batch, :n_heads] = np.einsum(
                "rhu,rhu->rh", values.reshape(shape), (vector @ projection.T).reshape(shape)
            )
            out[batch, -1] = vector @ bias
    return state.on_grid(out)


def _offset(state: Readout) -> np.ndarray:
    return state.on_grid(state.offset)


def _logit(state: Readout, token: int | None) -> np.ndarray:
    run = state.part.run
    if token is None:
        return run.read("token_logit")
    return state.on_grid(read_rows(run.group, "logits", state.rows, columns=np.array([token]))[:, 0])
