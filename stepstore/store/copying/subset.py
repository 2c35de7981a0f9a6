"""The part of a run that an export keeps."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from stepstore.columns import COLUMN_PREFIX
from stepstore.sites import MLP_OUT, SITES, resolve_sites
from stepstore.store.format.attributes import Json, RunSettings
from stepstore.store.format.layout import RunLayout, Tile, tile_of
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.rows import Rows
from stepstore.store.writing.run_writer import RunInputs

_LOGITS = ("logits", "top_token", "top_logit")


@dataclass(frozen=True)
class Subset:
    """Some prompts, sites and layers of a run, with the layout that their copy will have."""

    run: RunReader
    layout: RunLayout

    @classmethod
    def of(cls, run: RunReader, sites: Sequence[str] | None, layers: Sequence[int] | None, logits: bool) -> "Subset":
        specs = run.group.specs
        kept = run.sites if sites is None else resolve_sites(sites)
        run.require(*kept)
        names = [site.name for site in kept] + (["edit"] if run.edit_layers and MLP_OUT in kept else [])
        names += [name for name in _LOGITS if logits and name in specs]
        tile = tile_of(specs)
        layout = RunLayout(
            n_prompts=len(run.prompts),
            max_steps=specs["token"].shape[1],
            tile=Tile(min(tile.prompts, len(run.prompts)), tile.steps),
            widths={name: specs[name].shape[-1] for name in names},
            layers=run.pick_layers(layers),
            edit_layers=run.edit_layers if "edit" in names else [],
        )
        return cls(run, layout)

    @property
    def settings(self) -> RunSettings:
        """The run's settings, changed to describe only what is kept."""
        widths, settings = self.layout.widths, self.run.settings
        return replace(
            settings,
            sites=[name for name in SITES if name in widths],
            layers=list(self.layout.layers),
            logits=settings.logits if widths.keys() & _LOGITS else "none",
            prompts=settings.prompts if self.run.is_whole else f"part of {settings.prompts}",
        )

    @property
    def attrs(self) -> Json:
        """The attributes of the copy. They start from the stored JSON, so that keys unknown to us are kept."""
        stored = self.run.group.attrs
        return stored | {"settings": stored["settings"] | asdict(self.settings)}

    @property
    def inputs(self) -> RunInputs:
        run = self.run
        per_prompt = run.read_given() | {"n_input": run.read("n_input")}
        if not run.is_whole:
            per_prompt.setdefault(f"{COLUMN_PREFIX}original_prompt", run.prompts)
        longest = slice(0, int(per_prompt["n_input"].max()))
        return RunInputs(per_prompt, lambda prompts: run.group.read("input_ids", run.prompts[prompts], longest))

    def blocks(self) -> Iterator[tuple[int, "Subset"]]:
        """Yield each block of the copy, as the number of its first prompt there and the subset that it holds."""
        for start in range(0, self.layout.n_prompts, self.layout.tile.prompts):
            prompts = self.run.prompts[start : start + self.layout.tile.prompts]
            yield start, replace(self, run=self.run.narrowed(prompts))

    def tiles(self) -> Iterator[tuple[Rows, dict[str, np.ndarray]]]:
        """Yield the rows of each tile in turn, with their (row, [layer,] unit) values in each array that is kept.

        Call this on a subset from `blocks`, since it divides the rows only by step.
        """
        rows, size = self.run.rows(), self.layout.tile.steps
        for start in range(0, int(self.run.n_steps.max()), size):
            here = rows[(rows.step >= start) & (rows.step < start + size)]
            yield here, {name: self._values(name, here) for name in self.layout.widths}

    def _values(self, name: str, rows: Rows) -> np.ndarray:
        if len(self.run.group.specs[name].dims) == 3:
            return self.run.array_source(name).read(rows)
        layers = self.layout.edit_layers if name == "edit" else self.layout.layers
        return np.stack([self.run.array_source(name, layer).read(rows) for layer in layers], axis=1)
