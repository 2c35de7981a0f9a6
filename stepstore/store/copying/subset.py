"""The part of a run that an export keeps."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from stepstore.arguments.checks import require_choice
from stepstore.selection.own_columns import OwnColumn, renumbered
from stepstore.selection.rows import Bounds, Rows, Selection
from stepstore.store.folders.overlapping import map_requests
from stepstore.store.format.array_records import LOGITS
from stepstore.store.format.arrays import ArraySpec, Index, region
from stepstore.store.format.attributes import CopyAttributes, Json, RunOutline, RunSettings, Summation
from stepstore.store.format.layout import (
    Prefill,
    RunLayout,
    Tile,
    cells_covering,
    first_step,
    is_prefill,
    is_small,
    own_name,
    prefill_lengths,
    prompt_depth,
    steps_written,
)
from stepstore.store.format.private_paths import without_paths
from stepstore.store.format.sites import STORED_SITES, resolve_sites
from stepstore.store.reading.edit_records import renumbered_edits
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.sources import RowSource, fetched_together
from stepstore.store.writing.bands import Ending
from stepstore.store.writing.run_writer import RunInputs

_DLA = "dla"


def _with_only(run: RunReader, sites: str | Sequence[str] | None) -> RunSettings:
    """Return a run's settings with only some of its sites, among which its stored attribution counts too."""
    settings = run.settings
    if sites is None:
        return replace(settings, sites=[site.name for site in run.sources.sites])
    names = [sites] if isinstance(sites, str) else list(sites)
    known = [*STORED_SITES, *settings.derive]
    if settings.dla:
        known.append(_DLA)
    for name in [] if names == ["none"] else names:
        require_choice("site", name, known)
        if name != _DLA:
            run.sources.require_any_form(name)
    return replace(
        settings,
        sites=[name for name in STORED_SITES if name in names],
        dla=_DLA in names,
        derive={name: each for name, each in settings.derive.items() if name in names},
    )


def _at_layers(run: RunReader, settings: RunSettings, layers: Sequence[int] | None) -> RunSettings:
    """Narrow the sites and functions down to some layers. A function that has none of them is left out."""
    if layers is None:
        return settings
    wanted, derive = run.sources.resolve_layers(layers), {}
    for name, site in settings.feature_sites.items():
        if own := [layer for layer in site.layers if layer in wanted or not site.has_layers]:
            derive[name] = settings.derive[name] | {"layers": own}
    of_functions = {layer for each in derive.values() for layer in each["layers"]}
    of_sites = [layer for layer in wanted if layer in settings.layers or layer not in of_functions]
    if not of_sites and any(site.has_layers for site in resolve_sites(settings.sites, STORED_SITES)):
        of_sites = wanted
    return replace(settings, layers=run.sources.pick_layers(of_sites or None), derive=derive)


def _without_idle_pools(settings: RunSettings) -> RunSettings:
    """Leave out the settings for pooling what is no longer among the sites and functions."""
    pool = {name: how for name, how in settings.pool.items() if name in (*settings.sites, *settings.derive)}
    if not pool:
        return replace(settings, pool={}, pool_by=None, pool_steps=None)
    return replace(settings, pool=pool)


@dataclass(frozen=True)
class Subset:
    """Some prompts, sites and layers of a run, with the layout that their copy will have."""

    run: RunReader
    layout: RunLayout
    settings: RunSettings
    """The run's settings, changed to describe only what is kept."""
    has_weights: bool

    @classmethod
    def of(
        cls,
        run: RunReader,
        sites: Sequence[str] | None,
        layers: Sequence[int] | None,
        *,
        logits: bool,
        weights: bool,
        full: bool,
    ) -> "Subset":
        """Choose from a run. A compact one stays compact only with all its sites and layers, which its sums need."""
        settings = replace(
            _without_idle_pools(_at_layers(run, _with_only(run, sites), layers)),
            logits=run.settings.logits if logits else "none",
            prompts=run.settings.prompts if run.table.is_whole else f"part of {run.settings.prompts}",
        )
        has_all = (set(settings.sites), settings.layers) == (set(run.settings.sites), run.sources.layers)
        settings = replace(settings, compact=settings.compact and has_all and not full)
        whole = run.sources.arrays.layout() if settings.compact else run.sources.arrays.full_layout()
        outline = RunOutline(run.model, settings)
        dropped = [name for name in whole.widths if not whole.records[name].is_recorded(outline)]
        kept = whole.without(dropped)
        functions = {name: kept.records[name].layers_named_for for name in kept.own_layers}
        own_layers = {name: settings.derive[function]["layers"] for name, function in functions.items() if function}
        tile = Tile(min(whole.tile.prompts, len(run.table.prompts)), whole.tile.steps)
        layout = replace(
            kept,
            own_layers={**kept.own_layers, **own_layers},
            n_prompts=len(run.table.prompts),
            tile=tile,
            prefill=Prefill.choose(
                settings.prompt_steps, settings.sites, run.table.read("n_input"), run.model.width, tile.prompts
            ),
            layers=settings.layers,
        )
        return cls(run, layout, settings, weights and not run.lacks_weights)

    @property
    def labels(self) -> dict[str, OwnColumn]:
        """The run's labels, for the prompts of the copy."""
        return renumbered(self.run.table.labels, self.run.table.prompts)

    @property
    def derived(self) -> list[str]:
        """The arrays of the copy that do not hold exactly what the model gave. A compact run's sums are exact."""
        arrays = self.run.sources.arrays
        if LOGITS.name in self.layout.widths and arrays.is_derived(arrays.specs[LOGITS.name]):
            return [LOGITS.name]
        return []

    @cached_property
    def attrs(self) -> Json:
        """The attributes of the copy. They start from the stored JSON, so that keys unknown to us are kept."""
        table = self.run.table
        stored: Json = self.run.attrs | {"edits": renumbered_edits([(self.run.attrs["edits"], table)], table)}
        attrs = {name: value for name, value in without_paths(stored).items() if name != "derived"}
        group = self.run.sources.arrays.group
        was_changed = group is None or group.attributes_as(CopyAttributes).exported == "changed"
        is_whole = not was_changed and self.settings == self.run.settings and attrs["edits"] == stored["edits"]
        attrs |= {
            "settings": stored["settings"] | asdict(self.settings),
            "summation": asdict(self.run.attributes.summation if self.settings.compact else Summation()),
            "without_weights": not self.has_weights,
            "original_column": self.run.table.next_original_column,
            "exported": "whole" if is_whole else "changed",
        }
        return attrs | ({"derived": self.derived} if self.derived else {})

    @property
    def inputs(self) -> RunInputs:
        run = self.run
        per_prompt = run.table.read_given() | {"n_input": run.table.read("n_input")} | run.table.read_original()
        return RunInputs(per_prompt, lambda prompts: run.table.narrowed(run.table.prompts[prompts]).read_ids())

    def narrowed(self, prompts: range) -> "Subset":
        """Return the subset of the prompts that have these numbers in the copy."""
        return replace(self, run=self.run.narrowed(self.run.table.prompts[prompts.start : prompts.stop]))

    def endings(self) -> list[Ending]:
        """Return each prompt's small arrays."""
        specs = list(filter(is_small, self.layout.band_specs()))

        def read(spec: ArraySpec) -> Any:
            if "step" in spec.dims:
                return self.run.table.read_steps(own_name(spec), self.bounds_in(spec))
            return self.run.table.read(spec.name)

        by_name = dict(zip((spec.name for spec in specs), map_requests(self.run.folder, read, specs), strict=True))
        return [dict(zip(by_name, values, strict=True)) for values in zip(*by_name.values(), strict=True)]

    def pooled_chunk(self, spec: ArraySpec, index: Index) -> np.ndarray:
        """Return one chunk of a pooled array of the copy."""
        arrays = self.run.sources.arrays
        picks: list[Any] = list(region(index, spec.chunks))
        picks[0] = self.run.table.prompts[picks[0]]
        if layers := self.layout.layers_of(spec.name):
            picks[-2] = [arrays.layers_of(spec.dims[-2]).index(layer) for layer in layers[picks[-2]]]
        return arrays.view(arrays.specs[spec.name])[tuple(picks)]

    def bounds_in(self, spec: ArraySpec) -> Bounds:
        """Return the steps that each prompt has in an array of the copy."""
        table, zeros = self.run.table, np.zeros(len(self.run.table), np.int64)
        if is_prefill(spec):
            return zeros - prefill_lengths(spec, self.settings.prompt_steps, table.read("n_input") - 1), zeros
        return zeros, zeros + table.n_steps

    def tiles(self, specs: Sequence[ArraySpec]) -> Iterator[tuple[Rows, dict[str, np.ndarray]]]:
        """Yield the rows of each tile in turn, with their (row, [layer,] unit) values in some arrays of the copy.

        Call this on a subset of one block. The rows have their numbers in the original.
        """
        alike: dict[int, list[ArraySpec]] = defaultdict(list)
        for spec in specs:
            alike[prompt_depth(self.settings.prompt_steps, [own_name(spec)]) if is_prefill(spec) else 0].append(spec)
        for together in alike.values():
            size = together[0].chunks[0]
            for start in range(0, len(self.run.table), size):
                yield from self.narrowed(range(start, start + size))._tiles(together)

    def _sources_of(self, name: str) -> list[RowSource]:
        of_array = self.run.sources.of_array
        return [of_array(name, layer) for layer in self.layout.layers_of(name) or ()] or [of_array(name)]

    def _tiles(self, specs: Sequence[ArraySpec]) -> Iterator[tuple[Rows, dict[str, np.ndarray]]]:
        """Do the same for the prompts of one chunk, and for arrays that have the same steps."""

        sources = {spec.name: self._sources_of(own_name(spec)) for spec in specs}

        def values(spec: ArraySpec, rows: Rows) -> np.ndarray:
            by_layer = [source.read(rows) for source in sources[spec.name]]
            return (np.stack(by_layer, axis=1) if by_layer[1:] else by_layer[0]).reshape(len(rows), *spec.shape[2:])

        like, (starts, stops) = specs[0], self.bounds_in(specs[0])
        for tile in cells_covering(steps_written(like, int((stops - starts).max())), like.chunks[1]):
            first = first_step(like) + tile * like.chunks[1]
            rows = Selection(self.run.table.prompts, starts, stops).within(first, first + like.chunks[1]).rows()
            with fetched_together(itertools.chain(*sources.values()), rows):
                by_name = {spec.name: values(spec, rows) for spec in specs}
            yield rows, by_name
