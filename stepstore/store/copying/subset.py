"""The part of a run that an export keeps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stepstore.store.format.arrays import Json
from stepstore.store.format.layout import COLUMN_PREFIX, SITES, RunLayout, Tile, resolve_sites, tile_of
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.rows import Rows, read_rows
from stepstore.store.writing.run_writer import RunInputs

_LOGITS = ("logits", "top_token", "top_logit")


@dataclass(frozen=True)
class Subset:
    run: RunReader
    layout: RunLayout

    @classmethod
    def of(cls, run: RunReader, sites: Sequence[str] | None, layers: Sequence[int] | None, logits: bool) -> "Subset":
        specs = run.group.specs
        names = run.sites if sites is None else resolve_sites(sites)
        run.require(*names)
        if "edit" in specs and "mlp_out" in names:
            names.append("edit")
        names += [name for name in _LOGITS if logits and name in specs]
        tile = tile_of(specs)
        layout = RunLayout(
            n_prompts=len(run.prompts),
            max_steps=specs["token"].shape[1],
            tile=Tile(min(tile.prompts, len(run.prompts)), tile.steps),
            widths={name: specs[name].shape[-1] for name in names},
            layers=run.pick_layers(layers),
            edit_layers=run.group.read("edit_layer").tolist() if "edit" in names else [],
        )
        return cls(run, layout)

    @property
    def attrs(self) -> Json:
        widths, settings = self.layout.widths, self.run.settings
        settings["sites"] = [site for site in SITES if site in widths]
        settings["layers"] = list(self.layout.layers)
        settings["logits"] = settings["logits"] if widths.keys() & _LOGITS else "none"
        if not self.run.is_whole:
            settings["prompts"] = f"part of {settings['prompts']}"
        return {**self.run.group.attrs, "settings": settings}

    @property
    def inputs(self) -> RunInputs:
        run = self.run
        per_prompt = run.read_given() | {"n_input": run.read("n_input")}
        if not run.is_whole:
            per_prompt.setdefault(f"{COLUMN_PREFIX}original_prompt", run.prompts)
        longest = slice(0, int(per_prompt["n_input"].max()))
        return RunInputs(per_prompt, lambda prompts: run.group.read("input_ids", run.prompts[prompts], longest))

    def blocks(self) -> Iterator[tuple[int, "Subset"]]:
        """Each block of the copy: the number of its first prompt there, and its part of the run."""
        for start in range(0, self.layout.n_prompts, self.layout.tile.prompts):
            prompts = self.run.prompts[start : start + self.layout.tile.prompts]
            yield start, replace(self, run=self.run.narrowed(prompts))

    def tiles(self) -> Iterator[tuple[Rows, dict[str, np.ndarray]]]:
        """The valid rows, one tile of steps at a time, with each kept array as (row, [layer,] unit)."""
        rows, size = self.run.rows(), self.layout.tile.steps
        for start in range(0, int(self.run.n_steps.max()), size):
            here = rows[(rows.step >= start) & (rows.step < start + size)]
            yield here, {name: self._values(name, here) for name in self.layout.widths}

    def _values(self, name: str, rows: Rows) -> np.ndarray:
        group = self.run.group
        if len(group.specs[name].dims) == 3:
            return read_rows(group, name, rows)
        kept = [self.run.layers.index(layer) for layer in self.layout.layers]
        indices = range(len(self.layout.edit_layers)) if name == "edit" else kept
        return np.stack([read_rows(group, name, rows, index) for index in indices], axis=1)
