"""The activations that a run offers: its sites and layers, and the source of each."""

import copy
from collections.abc import Iterable, Mapping

from stepstore.arguments.checks import require_choice
from stepstore.errors import StepstoreError
from stepstore.store.format.array_records import ARRAYS, EDIT, layer_dimension
from stepstore.store.format.attributes import RunAttributes
from stepstore.store.format.layout import prompt_depth
from stepstore.store.format.sites import EFFECT_SITES, STORED_SITES, FeatureSite, Site, resolve_layer, resolve_layers
from stepstore.store.reading.derived_sites import DerivedSite, MappedSource
from stepstore.store.reading.reduced_sources import OnlyPooled, SparseSource, only_pooled
from stepstore.store.reading.run_arrays import RunArrays
from stepstore.store.reading.sources import RowSource


class RunSources:
    """Checks the sites and layers that users name, and gives their sources. It does not depend on selected prompts."""

    def __init__(self, arrays: RunArrays, attributes: RunAttributes) -> None:
        self.arrays = arrays
        self.tiling = arrays.tiling
        self.is_remote = arrays.is_remote
        self.derived: Mapping[str, FeatureSite] = attributes.settings.feature_sites
        """The user's functions of sites, whether they are stored or computed as they are read."""
        self.pooled = attributes.settings.pool
        """How each site is pooled that the run has only in that form."""
        self._attributes = attributes

    def __str__(self) -> str:
        return self.arrays.name

    def with_site(self, site: DerivedSite) -> "RunSources":
        other = copy.copy(self)
        other.derived = {**self.derived, site.name: site}
        return other

    @property
    def sites(self) -> list[Site]:
        """The sites that were recorded."""
        return [site for site in STORED_SITES.values() if self.has(site.name)]

    @property
    def step_sites(self) -> list[Site]:
        """Those of them that have a value at each step."""
        return [site for site in self.sites if site.name not in self.pooled]

    @property
    def step_features(self) -> list[FeatureSite]:
        """The derived sites that have a value at each step."""
        return [site for site in self.derived.values() if site.name not in self.pooled]

    @property
    def layers(self) -> list[int]:
        """The layers that were recorded."""
        return self.arrays.layers_of("layer")

    @property
    def edit_layers(self) -> list[int]:
        """The layers that the array `edit` has, if there is one."""
        return self.arrays.layers_of(layer_dimension(EDIT.name))

    def depth(self, *sites: str) -> int:
        """Return how many positions before step 0 are recorded of any of these sites, or else of the usual ones."""
        return prompt_depth(self._attributes.settings.prompt_steps, sites)

    def has(self, name: str) -> bool:
        """Tell whether the run can give the values of a site or array, at least pooled."""
        return name in self.arrays.specs

    def require(self, *needed: Site | str) -> None:
        """Refuse to go on without these sites or arrays at each step, and name the option that records them."""
        for name in (each.name if isinstance(each, Site) else each for each in needed):
            if name in self.pooled:
                raise only_pooled(str(self), name, self._attributes.settings)
            self.require_any_form(name)

    def require_any_form(self, name: str) -> None:
        if self.has(name) or name in self.derived:
            return
        options = {record.name: record.option for record in ARRAYS.values() if record.option}
        require_choice("array", name, {**self.arrays.specs, **options})
        verb = "make" if name in EFFECT_SITES else "extract or replay"
        raise StepstoreError(f"{self} did not record {name}; {verb} a run with {options[name]}.")

    def resolve_layers(self, layers: int | Iterable[int] | None) -> list[int]:
        """Return the layers of the model that a user named, whether or not they were recorded. None means all."""
        return resolve_layers(layers, self._attributes.model.n_layers)

    def pick_layers(self, layers: int | Iterable[int] | None) -> list[int]:
        """Check that the layers which a user named were recorded, and return them. None means all recorded layers."""
        wanted = self.layers if layers is None else self.resolve_layers(layers)
        if absent := sorted(set(wanted) - set(self.layers)):
            raise StepstoreError(
                f"{self} did not record layer {absent[0]}; extract a run with it among `Recording.layers`."
            )
        return wanted

    def pick_site(self, name: str) -> Site:
        """Look up a site that a user named, and check that it was recorded or derived."""
        if name not in (known := [*STORED_SITES, *self.derived]):
            raise StepstoreError(f"Unknown site {name!r}; use one of: {', '.join(known)}, or derive it in {self}.")
        if name in self.derived:
            return self.derived[name]
        self.require_any_form(name)
        return STORED_SITES[name]

    def pick_site_layers(self, site: Site, layers: int | Iterable[int] | None) -> list[int]:
        """Check that a site has the layers which a user named, and return them. None means all that it has."""
        if not site.has_layers:
            return [0]
        if not isinstance(site, FeatureSite):
            return self.pick_layers(layers)
        wanted = list(site.layers) if layers is None else self.resolve_layers(layers)
        if absent := sorted(set(wanted) - set(site.layers)):
            raise StepstoreError(
                f"{site.name!r} was derived at layer {', '.join(map(str, site.layers))}, not {absent[0]}; use that."
            )
        return wanted

    def pick_place(self, site_name: str, layer: int | None) -> tuple[Site, int]:
        """Return a site and a layer's number counted from 0. The layer may be left out if the site has only one."""
        site = self.pick_site(site_name)
        if layer is not None and site.has_layers:
            layer = resolve_layer(layer, self._attributes.model.n_layers)
        first, *others = self.pick_site_layers(site, layer)
        if others:
            raise StepstoreError(f"{self} has {site.name} in {1 + len(others)} layers; choose one with `layer=`.")
        return site, first

    def pick(self, site_name: str, layer: int | None) -> RowSource:
        """Return the source of the site and layer that a user named, which must have a value at each step."""
        place = self.pick_place(site_name, layer)
        self.require(site_name)
        return self.of_site(*place)

    def of_site(self, site: Site, layer: int = 0) -> RowSource:
        """Return the source of a site's activations in one layer. Every analysis gets its activations here."""
        if isinstance(site, DerivedSite):
            return MappedSource(self.of_site(site.base, layer), site.function, site.n_features)
        width, own_layer = site.width(self._attributes.model, layer), layer if site.has_layers else None
        if isinstance(site, FeatureSite) and site.top:
            index, value, _ = site.sparse_arrays
            return SparseSource(self.arrays.source(index, own_layer), self.arrays.source(value, own_layer), width)
        source = self.arrays.source(site.name, own_layer, width)
        if site.name in self.pooled:
            return OnlyPooled(source, str(self), site.name, self._attributes.settings)
        return source

    def of_array(self, name: str, layer: int | None = None) -> RowSource:
        """Return a source for any array with a vector at each step, such as `logits` or `edit`, in its full width."""
        return self.arrays.source(name, layer)
