"""The reader behind an open run, which the rest of the package works with."""

import copy
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial

import numpy as np
import pandas as pd

from stepstore.arguments.checks import require_choice
from stepstore.errors import StepstoreError
from stepstore.selection.columns import BUILT_IN_COLUMNS, COLUMN_PREFIX, ORIGINAL_PROMPT, REASONING_COLUMNS, PromptTable
from stepstore.selection.ragged import Ragged
from stepstore.selection.rows import Rows
from stepstore.selection.selecting import recorded_bounds
from stepstore.selection.steps import Bounds, Steps, step_bounds, text_of_steps
from stepstore.store.format.arrays import ArraySpec, Index, positions_by_key
from stepstore.store.format.attributes import RunAttributes, WeightsAttributes
from stepstore.store.format.bands import band_digests, band_size, lengths_in, prompt_lengths, read_progress
from stepstore.store.format.catalog import has_weights
from stepstore.store.format.group import Group
from stepstore.store.format.layout import cells_covering, first_step, in_prefill, layer_dimension, own_name
from stepstore.store.format.sites import SITES, Site, resolve_layer, resolve_layers
from stepstore.store.reading.array_view import ArrayView, DerivedView, StoredView
from stepstore.store.reading.derived_sites import DerivedSite, MappedSource
from stepstore.store.reading.run_arrays import RunArrays
from stepstore.store.reading.sources import RowSource
from stepstore.store.reading.weights import open_weights
from stepstore.text.words import count_words, ends_a_sentence


class RunReader(PromptTable):
    """A run with a selection of its prompts, as the rest of the package reads it. Users get a `Run`, which wraps this.

    Arrays that it returns have one entry for each selected prompt, in the order of `prompts`.
    """

    def __init__(self, group: Group) -> None:
        self.group, self.attributes = group, group.attributes_as(RunAttributes)
        self.model, self.settings, self.edits = self.attributes.model, self.attributes.settings, self.attributes.edits
        self._all_steps, self.committed = read_progress(group)
        self.prompts = np.flatnonzero(self.committed)
        """The sorted numbers of the selected prompts."""
        self.as_given = self.prompts
        """The same prompts in the order in which the user named them, and as often. Patching pairs them that way."""
        self.arrays = RunArrays(group)
        self.derived: Mapping[str, DerivedSite] = {}
        """The sites that the user has derived. Only the methods that look a site up by its name know of them."""

    def __str__(self) -> str:
        return str(self.group.folder)

    def __len__(self) -> int:
        return len(self.prompts)

    def narrowed(self, prompts: np.ndarray) -> "RunReader":
        """Return a reader of the same run that selects these prompts."""
        other = copy.copy(self)
        other.prompts, other.as_given = np.unique(prompts), prompts
        return other

    def with_site(self, site: DerivedSite) -> "RunReader":
        """Return a reader of the same prompts that also has a derived site."""
        other = copy.copy(self)
        other.derived = {**self.derived, site.name: site}
        return other

    @property
    def full_name(self) -> str:
        """The run's name within its store, as `MODEL/RUN`."""
        return f"{self.group.folder.parent.name}/{self.group.folder.name}"

    @property
    def is_whole(self) -> bool:
        """Whether every prompt of the run is committed and selected."""
        return len(self.prompts) == len(self.committed)

    @property
    def n_steps(self) -> np.ndarray:
        return self._all_steps[self.prompts]

    def content_digest(self) -> str:
        """Hash the checksums of all that the run stores, whichever prompts are selected. No activation is read.

        The digest changes with any stored value, and with the way in which the run is cut into chunks. It is the same
        for a whole export of a run of format 2. For an unfinished run it covers the committed prompts.
        """
        group = self.group
        bands = np.flatnonzero(self.committed[:: band_size(group)]).tolist()
        listed = json.dumps([group.fixed_objects, band_digests(group, bands)], sort_keys=True)
        return hashlib.sha256(listed.encode()).hexdigest()[:32]

    @property
    def weights(self) -> Group:
        return open_weights(self.group)

    @property
    def lacks_weights(self) -> bool:
        """Whether the run was exported without weights, and none have been put beside it since."""
        return self.attributes.without_weights and not has_weights(self.group.folder.parent)

    @cached_property
    def constants(self) -> WeightsAttributes:
        """The constants of the model's final norm and logits."""
        return self.weights.attributes_as(WeightsAttributes)

    @property
    def layers(self) -> list[int]:
        """The layers that were recorded."""
        return self.arrays.layers_of("layer")

    @property
    def edit_layers(self) -> list[int]:
        """The layers that the array `edit` has, if there is one."""
        return self.arrays.layers_of(layer_dimension("edit"))

    def layers_edited_at(self, site: Site) -> set[int]:
        return {edit["layer"] for edit in self.edits if edit["site"] == site.name}

    @property
    def sites(self) -> list[Site]:
        """The sites that were recorded."""
        return [site for site in SITES.values() if self.has(site.name)]

    def has(self, name: str) -> bool:
        """Tell whether the run can give the values of a site or array."""
        return name in self.arrays.specs

    def require(self, *needed: Site | str) -> None:
        """Refuse to go on without these sites or arrays, and name the option that records them."""
        for name in (each.name if isinstance(each, Site) else each for each in needed):
            if self.has(name):
                continue
            options = {site: f"{site} among --sites" for site in SITES}
            options |= {"logits": "--logits full", "top_token": "--logits K", "top_logit": "--logits K"}
            require_choice("array", name, {**self.arrays.specs, **options})
            raise StepstoreError(f"{self} did not record {name}; extract a run with {options[name]}.")

    def pick_layers(self, layers: int | Iterable[int] | None) -> list[int]:
        """Check that the layers which a user named were recorded, and return them. None means all recorded layers."""
        wanted = self.layers if layers is None else resolve_layers(layers, self.model.n_layers)
        if absent := sorted(set(wanted) - set(self.layers)):
            raise StepstoreError(f"{self} did not record layer {absent[0]}; extract a run with it among --layers.")
        return wanted

    def pick_site(self, name: str) -> Site:
        """Look up a site that a user named, and check that it was recorded or derived."""
        if name not in (known := [*SITES, *self.derived]):
            raise StepstoreError(f"Unknown site {name!r}; use one of: {', '.join(known)}, or derive it in {self}.")
        if name in self.derived:
            return self.derived[name]
        self.require(name)
        return SITES[name]

    def pick_site_layers(self, site: Site, layers: int | Iterable[int] | None) -> list[int]:
        """Check that a site has the layers which a user named, and return them. None means all that it has."""
        if not site.has_layers:
            return [0]
        if not isinstance(site, DerivedSite):
            return self.pick_layers(layers)
        wanted = list(site.layers) if layers is None else resolve_layers(layers, self.model.n_layers)
        if absent := sorted(set(wanted) - set(site.layers)):
            raise StepstoreError(
                f"{site.name!r} was derived at layer {', '.join(map(str, site.layers))}, not {absent[0]}; use that."
            )
        return wanted

    def pick_place(self, site_name: str, layer: int | None) -> tuple[Site, int]:
        """Return a site and a layer's number counted from 0. The layer may be left out if the site has only one."""
        site = self.pick_site(site_name)
        if layer is not None and site.has_layers:
            layer = resolve_layer(layer, self.model.n_layers)
        first, *others = self.pick_site_layers(site, layer)
        if others:
            raise StepstoreError(f"{self} has {site.name} in {1 + len(others)} layers; choose one with --layer.")
        return site, first

    def source(self, site: Site, layer: int = 0) -> RowSource:
        """Return the source of a site's activations in one layer. Every analysis gets its activations here."""
        if isinstance(site, DerivedSite):
            return MappedSource(self.source(site.base, layer), site.function, site.n_features)
        return self.arrays.source(site.name, layer if site.has_layers else None, site.width(self.model, layer))

    def array_source(self, name: str, layer: int | None = None) -> RowSource:
        """Return a source for any array with a vector at each step, such as `logits` or `edit`, in its full width."""
        return self.arrays.source(name, layer)

    def holding(self, sources: Iterable[RowSource], rows: Rows) -> "RunReader":
        """Return a reader that has in memory all that these sources need for these rows.

        The layers of a tile lie next to each other, so at a URL this takes far fewer requests than reading each alone.
        """
        if not self.group.folder.is_remote:
            return self
        wanted: dict[str, dict[Index, np.ndarray]] = defaultdict(dict)
        for stored in (stored for source in sources for stored in getattr(source, "stored", ())):
            for _, source, own in stored.divided(rows):
                wanted[source.name] |= source.chunks_of(own)
        other = copy.copy(self)
        other.group, other.arrays = self.group.holding(wanted), copy.copy(self.arrays)
        other.arrays.group = other.group
        return other

    def views(self, *, prefill: bool = False) -> list[ArrayView]:
        """Return a view of each array of the run or of its prefill, for all its prompts."""

        def view(spec: ArraySpec) -> ArrayView:
            if self.group.is_fixed(spec):
                return StoredView(self.group, spec.name)
            lengths = self._lengths(spec)
            if spec.name in self.group.specs:
                return StoredView(self.group, spec.name, lengths)
            return DerivedView(self.group, spec, lengths, partial(self.arrays.source_at, own_name(spec)))

        return [view(spec) for spec in (self.arrays.prefill_specs if prefill else self.arrays.specs).values()]

    def derived_views(self, *, prefill: bool = False) -> list[ArrayView]:
        """Return the same for the sites that the user has derived."""
        specs, views = self.arrays.prefill_specs if prefill else self.arrays.specs, list[ArrayView]()
        for site in (site for site in self.derived.values() if site.recorded.name in specs):
            recorded, sources = specs[site.recorded.name], [self.source(site, layer) for layer in site.layers]
            source_at = sources.__getitem__ if site.has_layers else partial(sources.__getitem__, 0)
            views.append(DerivedView(self.group, site.spec_like(recorded), self._lengths(recorded), source_at))
        return views

    def _lengths(self, spec: ArraySpec) -> np.ndarray:
        return np.where(self.committed, lengths_in(self.group, spec, slice(None), self._all_steps), -1)

    def read(self, name: str) -> np.ndarray:
        """Read an array with a value for each prompt, or a built-in column, for the selected prompts."""
        if name in ("words", "answer_words"):
            return np.array([count_words(text) for text in self.texts(None if name == "words" else "answer")], np.int64)
        if name in ("reasoning_text", "answer_text"):
            return self.texts(name.removesuffix("_text"))
        if name == "missed":
            words = self.read("answer_words" if self.reasoning else "words")
            is_off = words != self.read(f"{COLUMN_PREFIX}{self.settings.exact}").astype(float)
            return np.asarray(is_off | [not ends_a_sentence(text) for text in self.texts(None)], bool)
        if name == "n_input":
            return prompt_lengths(self.group)[self.prompts]
        return self.n_steps if name == "n_steps" else self.group.read(name, self.prompts)

    def read_ids(self) -> Iterator[np.ndarray]:
        """Yield the token ids of each selected prompt."""
        n_input = self.read("n_input")
        for part in np.array_split(np.arange(len(self)), 1 + len(self) // 1024):
            padded = self.group.read("input_ids", self.prompts[part], slice(n_input[part].max(initial=1)))
            yield from (row[:length] for row, length in zip(padded, n_input[part], strict=True))

    def texts(self, steps: Steps | None) -> np.ndarray:
        """Return the text that each selected prompt has at these steps."""
        if steps is None:
            return self.read("completion")
        each = zip(self.read("completion"), self.read_steps("char_end"), *step_bounds(self, steps), strict=True)
        return np.array([text_of_steps(*one, steps, self.reasoning)[0] for one in each], object)

    def read_steps(self, name: str, bounds: Bounds | None = None) -> Ragged:
        """Read an array with one value for each step, such as `token`. By default all generated steps are read."""
        starts, stops = bounds or (np.zeros(len(self), np.int64), self.n_steps)
        out = Ragged(np.empty((stops - starts).sum(), self.group.specs[name].dtype), stops - starts, starts)
        self._read_into(out, name, np.maximum(starts, 0), stops)
        if starts.min(initial=0) < 0:
            self._read_into(out, in_prefill(name), starts, np.minimum(stops, 0))
        return out

    def _read_into(self, out: Ragged, name: str, starts: np.ndarray, stops: np.ndarray) -> None:
        spec, has_any = self.group.specs[name], np.flatnonzero(starts < stops)
        (n_prompts, size), first = spec.chunks, first_step(spec)
        members = {block: has_any[here] for block, here in positions_by_key(self.prompts[has_any] // n_prompts).items()}
        wanted = {
            block: range(starts[here].min() - first, stops[here].max() - first) for block, here in members.items()
        }
        indices = [(block, number) for block in members for number in cells_covering(wanted[block], size)]
        for (block, number), chunk in self.group.chunks(spec, indices):
            steps = first + np.arange(number * size, min((number + 1) * size, wanted[block].stop))
            exists, places = out.locate(members[block], steps)
            out.values[places] = chunk[self.prompts[members[block]] % n_prompts, : len(steps)][exists]

    def read_at(self, name: str, rows: Rows) -> np.ndarray:
        """Read an array with one value for each step, at some rows."""
        positions = np.searchsorted(self.prompts, rows.prompt)
        starts, stops = np.zeros((2, len(self)), np.int64)
        starts[positions] = stops[positions] = rows.step
        np.minimum.at(starts, positions, rows.step)
        np.maximum.at(stops, positions, rows.step + 1)
        return self.at(self.read_steps(name, (starts, stops)), rows)

    def read_given(self) -> dict[str, np.ndarray]:
        """Read what the user supplied for each selected prompt: its text, its repeat number and their own columns."""
        names = ["prompt_text", "repeat", *(COLUMN_PREFIX + name for name in self.user_columns)]
        return {name: self.read(name) for name in names}

    def read_original(self) -> dict[str, np.ndarray]:
        """Return the column that a new run of only the selected prompts gains, unless this one has it already."""
        free = [name for name in ORIGINAL_PROMPT if name not in self.user_columns]
        is_needed = not self.is_whole and self.kept_numbers() is None
        return {COLUMN_PREFIX + name: self.prompts for name in free[:1] if is_needed}

    def prompt_groups(self) -> np.ndarray:
        groups = pd.factorize(self.read("prompt_text"))[0]
        first = np.unique(groups, return_index=True)[1]
        if not self.read("repeat")[first].any():
            return groups
        # Some prompt is the first with its text, but not with its ids. A chat template may have trimmed it, say.
        batches = (
            self.group.read("input_ids", part) for part in np.array_split(self.prompts[first], 1 + len(first) // 1024)
        )
        return np.asarray(
            pd.factorize(np.array([hash(ids.tobytes()) for batch in batches for ids in batch]))[0][groups]
        )

    def at(self, values: np.ndarray | Ragged, rows: Rows) -> np.ndarray:
        """Look up each row's value among values for each of the selected prompts, or for each of their steps."""
        position = np.searchsorted(self.prompts, rows.prompt)
        return values.values[values.places(position, rows.step)] if isinstance(values, Ragged) else values[position]

    def rows(self, steps: Steps | None = None) -> Rows:
        """Return the rows of the selected prompts, by default from step 0 on."""
        return Rows.of(self.group, self.prompts, *recorded_bounds(self, steps))

    @property
    def numbers(self) -> np.ndarray:
        return self.prompts

    @property
    def decoded(self) -> str:
        return "replay" if self.settings.replay else "sampled" if self.settings.temperature else "greedy"

    @property
    def reasoning(self) -> str | None:
        return self.settings.reasoning

    @property
    def is_selection(self) -> bool:
        return not self.is_whole or self.kept_numbers() is not None

    @property
    def user_columns(self) -> list[str]:
        return [name.removeprefix(COLUMN_PREFIX) for name in self.group.specs if name.startswith(COLUMN_PREFIX)]

    @property
    def built_in_columns(self) -> list[str]:
        return [
            *BUILT_IN_COLUMNS,
            *(REASONING_COLUMNS if self.reasoning else ()),
            *["missed"] * bool(self.settings.exact),
        ]
