"""Sites that a user derives from a recorded one with a function. They exist only in memory."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.messages.wording import warn
from stepstore.selection.rows import Rows
from stepstore.store.format.arrays import ArraySpec
from stepstore.store.format.layout import layer_dimension, own_name
from stepstore.store.format.sites import SITES, ModelSizes, Site
from stepstore.store.reading.row_function import RowFunction
from stepstore.store.reading.sources import RowSource, StoredSource

if TYPE_CHECKING:
    from stepstore.store.reading.reader import RunReader

_TRIAL_ROWS = 11
_CALL_BYTES, _FEWEST_CALL_ROWS = 32 << 20, 512


@dataclass(frozen=True, kw_only=True, eq=False)
class DerivedSite(Site):
    """A function of another site, at some of that site's layers."""

    base: Site
    layers: Sequence[int]
    function: RowFunction
    n_features: int

    __eq__, __hash__ = object.__eq__, object.__hash__

    def width(self, sizes: ModelSizes, layer: int) -> int:
        return self.n_features

    @property
    def recorded(self) -> Site:
        """The site in the store that all values come from."""
        return self.base.recorded if isinstance(self.base, DerivedSite) else self.base

    @property
    def own_dims(self) -> dict[str, str]:
        """Its dimensions in a Dataset, where other arrays have other sizes, and their plain names."""
        return ({layer_dimension(self.name): "layer"} if self.has_layers else {}) | {self.unit_dim: "feature"}

    def spec_like(self, recorded: ArraySpec) -> ArraySpec:
        """Describe this site as an array, given that of the recorded site or of its prompt positions."""
        inner = [(len(self.layers), 1)] * self.has_layers + [(self.n_features, self.n_features)]
        shape, chunks = zip(*zip(recorded.shape[:2], recorded.chunks, strict=False), *inner, strict=True)
        name, dims = recorded.name.removesuffix(own_name(recorded)) + self.name, (*recorded.dims[:2], *self.own_dims)
        return replace(recorded, name=name, dims=dims, shape=shape, chunks=chunks, shards=None)


@dataclass(frozen=True)
class MappedSource:
    """The values of a derived site in one layer."""

    base: RowSource
    function: RowFunction
    width: int

    @property
    def stored(self) -> list[StoredSource]:
        return list(getattr(self.base, "stored", ()))

    def read(self, rows: Rows, units: np.ndarray | None = None) -> np.ndarray:
        # The function computes every feature, however few are asked for, so it gets a bounded number of rows.
        most = max(_FEWEST_CALL_ROWS, _CALL_BYTES // (4 * max(self.width, self.base.width)))
        if units is None and 0 < len(rows) < 2 * most:
            return self._features(self.base.read(rows), rows)
        columns = slice(None) if units is None else units
        out = np.empty((len(rows), self.width if units is None else len(units)), np.float32)
        for start in range(0, len(rows), most):
            part = rows[start : start + most]
            out[start : start + most] = self._features(self.base.read(part), part)[:, columns]
        return out

    def _features(self, values: np.ndarray, rows: Rows) -> np.ndarray:
        features, name = self.function(values), self.function.name
        if features.shape[1] != self.width:
            raise StepstoreError(
                f"The function of {name!r} returned {self.width} features at first, and {features.shape[1]} later; "
                "return as many for all rows."
            )
        if not np.isfinite(features).all():
            row, feature = np.argwhere(~np.isfinite(features))[0]
            raise StepstoreError(
                f"The function of {name!r} returned {features[row, feature]} for feature {feature} at prompt "
                f"{rows.prompt[row]}, step {rows.step[row]}; return finite numbers that float32 can hold."
            )
        return features


def derive_site(
    run: "RunReader",
    name: str,
    fn: Callable[[Any], Any],
    site: str | None,
    layer: int | Sequence[int] | None,
    *,
    any_model: bool = False,
) -> DerivedSite:
    """Check the arguments of `Run.derive`, and try the function on a few rows."""
    taken = {*SITES, *run.arrays.specs, *(dim for spec in run.arrays.specs.values() for dim in spec.dims), "none"}
    if not isinstance(name, str) or not re.fullmatch(r"[\w .-]+", name) or name in {*taken, "feature"}:
        raise StepstoreError(f"{name!r} cannot name a derived site; give a plain word that no site or array has.")
    if not callable(fn):
        raise StepstoreError(f"A {type(fn).__name__} cannot be called; give a function, a Direction or a Probe.")
    # A direction or a probe knows where it was found.
    own_site, own_layer = (fn.site, fn.layer) if isinstance(getattr(fn, "site", None), str) else (None, None)  # type: ignore[attr-defined]
    if not (site := site or own_site):
        raise StepstoreError(f"{name!r} needs a site to be derived from; pass it as site=.")
    if own_site and not any_model and getattr(fn, "fingerprint", None) not in (None, run.model.fingerprint):
        raise StepstoreError(
            f"The {type(fn).__name__.lower()} of {name!r} was found in another model than that of {run}; compute it "
            "from a run of this model, or pass --any-model."
        )
    if own_site and getattr(fn, "pool", None) == "max":
        warn(f"The probe of {name!r} was fitted to each unit's maximum over the steps, and is applied to single steps.")
    base = run.pick_site(site)
    layers = run.pick_site_layers(base, own_layer if layer is None else layer)
    source, rows = run.source(base, layers[0]), _trial_rows(run)
    if len({base.width(run.model, each) for each in layers}) > 1:
        raise StepstoreError(f"{base.name} has another width in each layer; derive from one layer at a time.")
    values = source.read(rows)
    function = RowFunction.tried_on(values, fn, name)
    return DerivedSite(
        name,
        base.hooked,
        base.value,
        unit_dim=f"{name}_feature",
        has_layers=base.has_layers,
        base=base,
        layers=layers,
        function=function,
        n_features=function(values.copy()).shape[1],
    )


def _trial_rows(run: "RunReader") -> Rows:
    if not run.n_steps.any():
        raise StepstoreError(f"{run} has no step to derive a site from.")
    return run.narrowed(run.prompts[run.n_steps > 0][:_TRIAL_ROWS]).rows(slice(_TRIAL_ROWS))[:_TRIAL_ROWS]
