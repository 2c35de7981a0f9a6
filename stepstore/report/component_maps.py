"""The page's maps of a step by layer and component: its direct logit attribution, and its total effects."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from stepstore.analysis.attribution.dla import dla
from stepstore.report.site_meanings import metric_in_words
from stepstore.report.step_values import as_slice, at_steps, by_step
from stepstore.store.format.attributes import Json
from stepstore.store.format.sites import ATTN_OUT, HEAD_EFFECT, HEAD_OUT, MLP_EFFECT, MLP_OUT
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import Run


@dataclass(frozen=True)
class ComponentMap(ABC):
    """A map has a column for each layer. Its rows are the heads or else all attention, and then the MLP."""

    layers: list[int]
    n_heads: int
    """The number of rows for heads, which is 0 if attention is not split."""

    @property
    def has_heads(self) -> bool:
        return self.n_heads > 0

    @property
    def rows(self) -> list[str]:
        return [*([f"head {head}" for head in range(self.n_heads)] or ["attention"]), "MLP"]

    @abstractmethod
    def values(self, run: RunReader, steps: range, layers: Sequence[int], *, only_mlp: bool = False) -> Any:
        """Return an array by (prompt, step, layer, row), which may be lazy. With `only_mlp`, it has the last row."""

    def described(self, run: RunReader) -> Json:
        return {"layers": self.layers, "rows": self.rows}


class _Attribution(ComponentMap):
    def values(self, run: RunReader, steps: range, layers: Sequence[int], *, only_mlp: bool = False) -> Any:
        # Splitting by head reads every output projection, so it is avoided where the run allows that.
        heads = self.has_heads and not (only_mlp and ATTN_OUT in run.sources.step_sites)
        result = dla(Run(run), heads=heads, layers=layers, steps=as_slice(steps))
        attn, mlp = at_steps(result["attn"], steps), at_steps(result["mlp"], steps).expand_dims("head", axis=3)
        if only_mlp:
            return mlp.data
        return xr.concat([attn.drop_vars("head") if heads else attn.expand_dims("head", axis=3), mlp], "head").data


class _Effects(ComponentMap):
    def values(self, run: RunReader, steps: range, layers: Sequence[int], *, only_mlp: bool = False) -> Any:
        out = np.full((len(run.table), len(steps), len(layers), self.n_heads + 1), np.nan, np.float32)
        rows = run.select(as_slice(steps)).rows()
        for column, layer in enumerate(layers):
            heads, mlp = (run.sources.of_site(site, layer).read(rows) for site in (HEAD_EFFECT, MLP_EFFECT))
            out[:, :, column, : heads.shape[1]] = by_step(run, steps, rows, heads)
            out[:, :, column, -1:] = by_step(run, steps, rows, mlp)
        return out[..., -1:] if only_mlp else out

    def described(self, run: RunReader) -> Json:
        return super().described(run) | {"metric": metric_in_words(run)}


def maps_of(run: RunReader) -> dict[str, ComponentMap]:
    """Return the maps that a run can give, under the names `dla` and `effect`."""
    sites, n_heads = run.sources.step_sites, max(run.model.n_heads)
    # If the attention term was edited, the heads do not sum to it, and DLA needs `attn_out` for the difference.
    has_heads = HEAD_OUT in sites and (ATTN_OUT in sites or not run.layers_edited_at(ATTN_OUT))
    has_terms = MLP_OUT in sites and (ATTN_OUT in sites or has_heads)
    maps: dict[str, ComponentMap] = {}
    if run.settings.dla:
        maps["dla"] = _Attribution(run.sources.resolve_layers(None), n_heads)
    elif has_terms and run.settings.logprobs and not run.lacks_weights:
        maps["dla"] = _Attribution(run.sources.layers, n_heads if has_heads else 0)
    if HEAD_EFFECT in sites and MLP_EFFECT in sites:
        maps["effect"] = _Effects(run.sources.layers, n_heads)
    return maps
