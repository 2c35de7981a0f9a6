"""A stored run, open for reading."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from stepstore.errors import StepstoreError
from stepstore.store.folders.locations import Location, open_folder
from stepstore.store.format import catalog, records
from stepstore.store.format.attributes import Json
from stepstore.store.format.group import open_group
from stepstore.store.reading.reader import RunReader

if TYPE_CHECKING:
    import xarray as xr


class Run:
    """One prompt set, one decoding setting and one set of edits. Get one from `open_run` or `extract`.

    `run["resid_post"]` is a lazy array, `run.dataset` holds them all, and `run.table()` lists the generations.
    """

    def __init__(self, reader: RunReader) -> None:
        self._reader = reader

    @property
    def path(self) -> str:
        return str(self._reader)

    @property
    def name(self) -> str:
        return self._reader.group.folder.name

    @property
    def model_name(self) -> str:
        return self._reader.group.folder.parent.name

    @property
    def attrs(self) -> Json:
        """The model, settings, edits and library versions, as docs/format.md lists them."""
        return copy.deepcopy(self._reader.group.attrs)

    @cached_property
    def dataset(self) -> xr.Dataset:
        """Every array, lazily. Unlike plain `xarray.open_zarr`, it raises on a missing chunk."""
        from stepstore.store.reading.dataset import lazy_dataset

        dataset = lazy_dataset(self._reader.group, self._reader.block_steps)
        return dataset if self._reader.is_whole else dataset.isel(prompt=self._reader.prompts)

    @cached_property
    def weights(self) -> xr.Dataset:
        """The model's unembedding, final norm, output projections and vocabulary, lazily."""
        from stepstore.store.reading.dataset import lazy_dataset

        return lazy_dataset(self._reader.weights)

    def __getitem__(self, name: str) -> xr.DataArray:
        self._reader.require(name)
        return self.dataset[name]

    def __len__(self) -> int:
        return len(self._reader.prompts)

    def table(self) -> pd.DataFrame:
        """Read one row for each prompt: its text, completion, lengths and columns."""
        columns = {name: self._reader.column(name) for name in self._reader.column_names}
        return pd.DataFrame(columns, index=pd.Index(self._reader.prompts, name="prompt"))

    def where(self, *conditions: str) -> Run:
        """Keep the prompts that meet every condition on a column of `table()`, such as `"keep>=5"`."""
        return Run(self._reader.narrowed(self._reader.prompts[self._reader.meets(conditions)]))

    def select(self, prompts: Iterable[int]) -> Run:
        """Keep these prompts, which keep their numbers."""
        wanted = np.unique(np.fromiter(prompts, np.int64))
        absent = np.setdiff1d(wanted, self._reader.prompts)
        if len(absent) or not len(wanted):
            which = f"prompt {absent[0]}" if len(absent) else "prompt selected"
            raise StepstoreError(f"{self.path} has no {which}; it has {len(self)}, counting from 0.")
        return Run(self._reader.narrowed(wanted))

    def __repr__(self) -> str:
        steps = int(self._reader.n_steps.sum())
        return f"<Run {self.model_name}/{self.name}: {len(self):,} prompts, {steps:,} steps>"

    def _repr_html_(self) -> str:
        shown = self.select(self._reader.prompts[:5]).table() if len(self) else pd.DataFrame()
        title = pd.Series({"run": self.path, "prompts": len(self), "steps": self._reader.n_steps.sum()})
        return title.to_frame().to_html(header=False) + shown.to_html() + self.dataset._repr_html_()


RunLike = Run | Location


def open_run(path: Location, *, partial: bool = False) -> Run:
    """Open `STORE/MODEL/RUN`: a folder, a path into a zip file, or an s3://, http(s):// or hf:// URL.

    Reads only metadata. An unfinished run is refused unless `partial`, which gives the prompts committed so far.
    """
    folder = open_folder(path)
    kind = records.kind_of(folder)
    if kind != "run":
        parent = folder if kind else folder.parent
        runs = catalog.find_runs(parent) if parent.listable and records.kind_of(parent) else []
        remedy = f"use one of: {', '.join(map(str, runs[:8]))}" if runs else "give STORE/MODEL/RUN"
        raise StepstoreError(f"No run at {folder}; {remedy}.")
    reader = RunReader(open_group(folder))
    if not reader.is_whole and not partial:
        raise StepstoreError(
            f"{folder} is unfinished, with {len(reader.prompts)} of {len(reader.committed)} prompts; "
            "run the command that started it again to resume, or pass --partial."
        )
    return Run(reader)


def reader_of(run: RunLike) -> RunReader:
    """The reader of an open run or of a path, for an analysis, which needs at least one prompt."""
    reader = (run if isinstance(run, Run) else open_run(run))._reader
    if not len(reader.prompts):
        raise StepstoreError(f"{reader} has no committed prompt yet; let the extraction go on, or resume it.")
    return reader
