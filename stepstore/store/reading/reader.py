"""The reader behind an open run, which the rest of the package works with."""

import copy
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from stepstore.columns import find_column
from stepstore.errors import StepstoreError, require_choice
from stepstore.store.format.arrays import Json
from stepstore.store.format.blocks import read_progress
from stepstore.store.format.group import Group
from stepstore.store.format.layout import COLUMN_PREFIX, SITES, resolve_layers, site_width
from stepstore.store.reading.array_view import ArrayView
from stepstore.store.reading.rows import Rows, parse_steps
from stepstore.store.reading.weights import open_weights
from stepstore.text import count_words

_BUILT_IN_COLUMNS = ("prompt_text", "completion", "finish_reason", "n_steps", "n_input", "repeat")


class RunReader:
    """What the package itself asks of a run. `Run` is its public face."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._all_steps, self.committed = read_progress(group)
        self.prompts = np.flatnonzero(self.committed)
        starts = np.arange(0, len(self.committed), group.specs["n_steps"].chunks[0])
        self.block_steps = np.where(self.committed[starts], np.maximum.reduceat(self._all_steps, starts), -1)

    def __str__(self) -> str:
        return str(self.group.folder)

    def narrowed(self, prompts: np.ndarray) -> "RunReader":
        other = copy.copy(self)
        other.prompts = prompts
        return other

    @property
    def full_name(self) -> str:
        """`MODEL/RUN`."""
        return f"{self.group.folder.parent.name}/{self.group.folder.name}"

    @property
    def is_whole(self) -> bool:
        return len(self.prompts) == len(self.committed)

    @property
    def n_steps(self) -> np.ndarray:
        return self._all_steps[self.prompts]

    @property
    def model(self) -> Json:
        return dict(self.group.attrs["model"])

    @property
    def settings(self) -> Json:
        return dict(self.group.attrs["settings"])

    @cached_property
    def weights(self) -> Group:
        return open_weights(self.group)

    @cached_property
    def layers(self) -> list[int]:
        return list(self.group.read("layer").tolist())

    @property
    def sites(self) -> list[str]:
        return [site for site in SITES if site in self.group.specs]

    def require(self, *names: str) -> None:
        """Refuse to go on without these arrays, naming the option that records them."""
        for name in names:
            if name in self.group.specs:
                continue
            options = {site: f"{site} among --sites" for site in SITES}
            options |= {"logits": "--logits full", "top_token": "--logits K", "top_logit": "--logits K"}
            require_choice("array", name, {**self.group.specs, **options})
            raise StepstoreError(f"{self} did not record {name}; extract a run with {options[name]}.")

    def pick_layers(self, layers: int | Iterable[int] | None) -> list[int]:
        wanted = self.layers if layers is None else resolve_layers(layers, self.model["n_layers"])
        if absent := sorted(set(wanted) - set(self.layers)):
            raise StepstoreError(f"{self} did not record layer {absent[0]}; extract a run with it among --layers.")
        return wanted

    def pick_place(self, site: str, layer: int) -> int:
        """Check that a site was recorded at a layer, and return that layer's true number."""
        require_choice("site", site, SITES)
        self.require(site)
        return 0 if site == "embed" else self.pick_layers(layer)[0]

    def site_width(self, site: str, layer: int) -> int:
        return site_width(self.model, site, layer)

    def layer_index(self, site: str, layer: int) -> int | None:
        return None if site == "embed" else self.layers.index(layer)

    def read(self, name: str) -> np.ndarray:
        """Read a small array for the selected prompts."""
        return ArrayView(self.group, name, self.block_steps)[self.prompts]

    def read_given(self) -> dict[str, np.ndarray]:
        """What was given for each selected prompt: its text, its repeat and the user's columns."""
        names = ["prompt_text", "repeat", *(COLUMN_PREFIX + name for name in self.user_columns)]
        return {name: self.read(name) for name in names}

    def at(self, per_prompt: np.ndarray, rows: Rows) -> np.ndarray:
        """Spread (prompt) or (prompt, step) values of the selected prompts over rows."""
        position = np.searchsorted(self.prompts, rows.prompt)
        return per_prompt[position, rows.step] if per_prompt.ndim == 2 else per_prompt[position]

    def rows(self, steps: str | slice | None = None) -> Rows:
        rows = Rows.of(self.group, self.prompts, self.n_steps)
        if steps is None:
            return rows
        start, stop = parse_steps(steps)
        return rows[(rows.step >= start) & (rows.step < (np.inf if stop is None else stop))]

    @property
    def user_columns(self) -> list[str]:
        return [name.removeprefix(COLUMN_PREFIX) for name in self.group.specs if name.startswith(COLUMN_PREFIX)]

    @property
    def column_names(self) -> list[str]:
        return list(dict.fromkeys([*_BUILT_IN_COLUMNS[:3], "words", *_BUILT_IN_COLUMNS[3:], *self.user_columns]))

    def column(self, name: str) -> np.ndarray:
        """Read one value for each selected prompt. A user's column wins over a built-in one of the same name."""
        if name in self.group.specs and name.startswith(COLUMN_PREFIX):
            return self.read(name)
        name = find_column(name, self.column_names, self)
        if name in self.user_columns:
            return self.read(COLUMN_PREFIX + name)
        if name == "words":
            return np.array([count_words(text) for text in self.read("completion")], np.int64)
        return self.n_steps if name == "n_steps" else self.read(name)
