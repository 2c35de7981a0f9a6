"""Sites that a user derives from a recorded one with a function, and that are computed as they are read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.selection.rows import Rows
from stepstore.store.format.array_records import layer_dimension
from stepstore.store.format.arrays import ArraySpec
from stepstore.store.format.attributes import Json
from stepstore.store.format.layout import own_name
from stepstore.store.format.sites import FeatureSite, Site
from stepstore.store.reading.function_identity import same_function
from stepstore.store.reading.row_function import RowFunction
from stepstore.store.reading.sources import RowSource, StoredRead

_CALL_BYTES, _FEWEST_CALL_ROWS = 32 << 20, 512


@dataclass(frozen=True, kw_only=True, eq=False)
class DerivedSite(FeatureSite):
    """Features whose function is at hand, so that they can be computed."""

    function: RowFunction

    @property
    def fingerprint(self) -> Json:
        return self.function.fingerprint

    @property
    def recorded(self) -> Site:
        """The site in the store that all values come from."""
        return self.base.recorded if isinstance(self.base, DerivedSite) else self.base

    def with_recorded(self, recorded: Site) -> "DerivedSite":
        """Return the same functions of another run's site, which that run may hold in another form."""
        base = self.base.with_recorded(recorded) if isinstance(self.base, DerivedSite) else recorded
        return replace(self, base=base)

    @property
    def array(self) -> str:
        return self.base.array if isinstance(self.base, FeatureSite) else self.base.name


def dense_spec(site: FeatureSite, stored: ArraySpec) -> ArraySpec:
    """Describe features as an array, given the stored one that has the same rows."""
    # Each dimension has its size and that of a chunk. Other arrays have other sizes, so the names are its own.
    own = {layer_dimension(site.name): (len(site.layers), 1)} if site.has_layers else {}
    own[str(site.unit_dim)] = (site.n_features, site.n_features)
    shape = (*stored.shape[:2], *(size for size, _ in own.values()))
    chunks = (*stored.chunks[:2], *(size for _, size in own.values()))
    name = stored.name.removesuffix(own_name(stored)) + site.name
    return replace(stored, name=name, dims=(*stored.dims[:2], *own), shape=shape, chunks=chunks, shards=None)


def derivation_of(site: Site) -> list[Json]:
    """Return how a site comes from one of the model's: the input and the fingerprint of each function, in order."""
    if not isinstance(site, FeatureSite):
        return []
    return [*derivation_of(site.base), {"of": site.root.name, **site.fingerprint}]


def is_derived_as(site: Site, wanted: Sequence[Json]) -> bool:
    """Tell whether a site has this derivation."""
    own = derivation_of(site)
    return len(own) == len(wanted) and all(
        ours["of"] == theirs["of"] and same_function(ours, theirs) for ours, theirs in zip(own, wanted, strict=True)
    )


@dataclass(frozen=True)
class MappedSource:
    """The values of a derived site in one layer."""

    base: RowSource
    function: RowFunction
    width: int

    def stored_reads(self, rows: Rows) -> Iterable[StoredRead]:
        return self.base.stored_reads(rows)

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
