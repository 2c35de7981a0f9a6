"""The reader behind an open run, which the rest of the package works with."""

import copy
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from stepstore.columns import COLUMN_PREFIX, PromptTable
from stepstore.errors import StepstoreError, require_choice
from stepstore.sites import SITES, Site, resolve_layers, site_named
from stepstore.store.format.attributes import RunAttributes, WeightsAttributes
from stepstore.store.format.blocks import read_progress
from stepstore.store.format.group import Group
from stepstore.store.reading.array_view import ArrayView
from stepstore.store.reading.rows import Rows, parse_steps
from stepstore.store.reading.sources import RowSource, StoredSource
from stepstore.store.reading.weights import open_weights
from stepstore.text import count_words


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
        starts = np.arange(0, len(self.committed), group.specs["n_steps"].chunks[0])
        self.block_steps = np.where(self.committed[starts], np.maximum.reduceat(self._all_steps, starts), -1)
        """For each block, the length of its longest generation, or -1 if it has no commit."""

    def __str__(self) -> str:
        return str(self.group.folder)

    def __len__(self) -> int:
        return len(self.prompts)

    def narrowed(self, prompts: np.ndarray) -> "RunReader":
        """Return a reader of the same run that selects these prompts, which must be sorted."""
        other = copy.copy(self)
        other.prompts = prompts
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

    @cached_property
    def weights(self) -> Group:
        return open_weights(self.group)

    @cached_property
    def constants(self) -> WeightsAttributes:
        """The constants of the model's final norm and logits."""
        return self.weights.attributes_as(WeightsAttributes)

    @cached_property
    def layers(self) -> list[int]:
        """The layers that were recorded."""
        return list(self.group.read("layer").tolist())

    @cached_property
    def edit_layers(self) -> list[int]:
        """The layers that the array `edit` has, if there is one."""
        return list(self.group.read("edit_layer").tolist()) if self.has("edit") else []

    def layers_edited_at(self, site: Site) -> set[int]:
        return {edit["layer"] for edit in self.edits if edit["site"] == site.name}

    @property
    def sites(self) -> list[Site]:
        """The sites that were recorded."""
        return [site for site in SITES.values() if self.has(site.name)]

    def has(self, name: str) -> bool:
        """Tell whether the run can give the values of a site or array."""
        return name in self.group.specs

    def require(self, *needed: Site | str) -> None:
        """Refuse to go on without these sites or arrays, and name the option that records them."""
        for name in (each.name if isinstance(each, Site) else each for each in needed):
            if self.has(name):
                continue
            options = {site: f"{site} among --sites" for site in SITES}
            options |= {"logits": "--logits full", "top_token": "--logits K", "top_logit": "--logits K"}
            require_choice("array", name, {**self.group.specs, **options})
            raise StepstoreError(f"{self} did not record {name}; extract a run with {options[name]}.")

    def pick_layers(self, layers: int | Iterable[int] | None) -> list[int]:
        """Check that the layers which a user named were recorded, and return them. None means all recorded layers."""
        wanted = self.layers if layers is None else resolve_layers(layers, self.model.n_layers)
        if absent := sorted(set(wanted) - set(self.layers)):
            raise StepstoreError(f"{self} did not record layer {absent[0]}; extract a run with it among --layers.")
        return wanted

    def pick_site(self, name: str) -> Site:
        """Look up a site that a user named, and check that it was recorded."""
        site = site_named(name)
        self.require(site)
        return site

    def pick_place(self, site_name: str, layer: int) -> tuple[Site, int]:
        """Check that a site was recorded at a layer, and return the site and the layer's number counted from 0."""
        site = self.pick_site(site_name)
        return site, self.pick_layers(layer)[0] if site.has_layers else 0

    def source(self, site: Site, layer: int = 0) -> RowSource:
        """Return the source of a site's activations in one layer. Every analysis gets its activations here."""
        index = self.layers.index(layer) if site.has_layers else None
        return StoredSource(self.group, site.name, index, site.width(self.model, layer))

    def array_source(self, name: str, layer: int | None = None) -> RowSource:
        """Return a source for any array with a vector at each step, such as `logits` or `edit`, exactly as stored."""
        layers = self.edit_layers if name == "edit" else self.layers
        index = None if layer is None else layers.index(layer)
        return StoredSource(self.group, name, index, self.group.specs[name].shape[-1])

    def read(self, name: str) -> np.ndarray:
        """Read a small array or a built-in column, for the selected prompts."""
        if name == "words":
            return np.array([count_words(text) for text in self.read("completion")], np.int64)
        return self.n_steps if name == "n_steps" else ArrayView(self.group, name, self.block_steps)[self.prompts]

    def read_given(self) -> dict[str, np.ndarray]:
        """Read what the user supplied for each selected prompt: its text, its repeat number and their own columns."""
        names = ["prompt_text", "repeat", *(COLUMN_PREFIX + name for name in self.user_columns)]
        return {name: self.read(name) for name in names}

    def at(self, per_prompt: np.ndarray, rows: Rows) -> np.ndarray:
        """Look up each row's value in a (prompt) or (prompt, step) array of the selected prompts."""
        position = np.searchsorted(self.prompts, rows.prompt)
        return per_prompt[position, rows.step] if per_prompt.ndim == 2 else per_prompt[position]

    def rows(self, steps: str | slice | None = None) -> Rows:
        """Return the rows of the selected prompts, at all steps or at a range of them."""
        rows = Rows.of(self.group, self.prompts, self.n_steps)
        if steps is None:
            return rows
        start, stop = parse_steps(steps)
        return rows[(rows.step >= start) & (rows.step < (np.inf if stop is None else stop))]

    @property
    def user_columns(self) -> list[str]:
        return [name.removeprefix(COLUMN_PREFIX) for name in self.group.specs if name.startswith(COLUMN_PREFIX)]

    @property
    def built_in_columns(self) -> list[str]:
        return ["prompt_text", "completion", "finish_reason", "words", "n_steps", "n_input", "repeat"]
