"""The runs that the explorer shows. They are looked for again now and then, since a store may be growing."""

import re
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from stepstore.analysis.probes.fitted_probe import load_function
from stepstore.errors import StepstoreError
from stepstore.report.overview import overview
from stepstore.report.shown import ShownRun, comparable, in_page_order, with_targets
from stepstore.report.site_meanings import Saved
from stepstore.store.folders.base import Folder
from stepstore.store.folders.locations import Location
from stepstore.store.folders.overlapping import map_requests
from stepstore.store.format import catalog
from stepstore.store.format.attributes import Json
from stepstore.store.format.group import open_group
from stepstore.store.reading.deriving import derive_site
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import Run, RunLike, reader_of, run_if_joined

_FEWEST_SECONDS = 2


def load_saved(given: Iterable[Location | Saved]) -> dict[str, Saved]:
    """Read directions and probes, and give each a name that a derived site may have."""
    named: dict[str, Saved] = {}
    for number, each in enumerate(given, 1):
        saved = each if isinstance(each, Saved) else load_function(each)
        stem = str(number) if isinstance(each, Saved) else re.sub(r"[^\w .-]", "_", Path(each).stem)
        name = f"{type(saved).__name__.lower()} {stem}"
        named[f"{name} {number}" if name in named else name] = saved
    return named


class Library:
    """Gives the runs by name. A name from a request is only ever looked up here, and never made into a path."""

    def __init__(self, source: RunLike, target: str | None, saved: dict[str, Saved]) -> None:
        source = run_if_joined(source)
        self._given = reader_of(source) if isinstance(source, Run) else None
        self.folder = reader_of(source).folder if isinstance(source, Run) else catalog.locate(source)
        self._target, self._saved, self._lock = target, saved, threading.Lock()
        self.runs: dict[str, ShownRun] = {}
        self._look()
        for name in saved:
            if any(len(each.reader.table) for each in self.runs.values()) and not any(
                name in each.reader.sources.derived for each in self.runs.values()
            ):
                raise StepstoreError(
                    f"The {name} reads {saved[name].site} in layer {saved[name].layer}, which no run here has recorded "
                    "at its width; leave it out."
                )

    def __getitem__(self, name: str) -> ShownRun:
        if name not in self.runs:
            raise StepstoreError(f"There is no run {name!r} here; choose one from the list.")
        return self.runs[name]

    def named_or_all(self, name: str) -> tuple[ShownRun, ...]:
        return (self[name],) if name else tuple(self.runs.values())

    def sweep_of(self, shown_run: ShownRun) -> list[ShownRun]:
        """Return the runs that differ from one only in their edits, and that one. Unedited runs come first."""
        return next((sweep for sweep in self._sweeps if shown_run in sweep), [shown_run])

    def described(self) -> Json:
        """Describe the runs as they are now. Looking for changes takes at most a tenth of the time."""
        with self._lock:
            if time.monotonic() > self._next_look:
                self._look()
            return self._description

    def _look(self) -> None:
        start = time.monotonic()
        folders = [] if self._given else catalog.find_runs(self.folder)
        found = [self._shown(self._given)] if self._given else list(map_requests(self.folder, self._open, folders))
        shown_runs = in_page_order(each for each in found if isinstance(each, ShownRun))
        if self._target and not self.runs and shown_runs:
            with_targets([each.reader for each in shown_runs], self._target)  # This refuses a column that none has.
        self.runs = {each.reader.full_name: each for each in shown_runs}
        self._sweeps = comparable(shown_runs, may_be_unfinished=True)
        description = overview(shown_runs, self._sweeps, [each for each in found if isinstance(each, str)], self._saved)
        for entry, shown_run in zip(description["runs"], shown_runs, strict=True):
            entry["planned"] = entry["total"] if self._given else shown_run.reader.table.n_planned
        self._description = description
        self._next_look = time.monotonic() + max(_FEWEST_SECONDS, 10 * (time.monotonic() - start))

    def _open(self, folder: Folder) -> ShownRun | str:
        """Open a run, or else say why that fails. A run that has not changed keeps all that was read of it."""
        try:
            group, known = open_group(folder), self.runs.get(f"{folder.parent.name}/{folder.name}")
            is_same = known is not None and known.reader.is_still(group)
            if known and is_same and known.reader.table.is_whole:
                return known
            reader = RunReader(group)
            return known if known and is_same and len(reader.table) == len(known.reader.table) else self._shown(reader)
        except (StepstoreError, OSError) as error:
            return str(error)

    def _shown(self, reader: RunReader) -> ShownRun:
        shown_run = ShownRun.of(reader, self._target)
        for name, saved in self._saved.items():
            with suppress(StepstoreError):  # Not every run has recorded its site.
                reader = reader.with_site(derive_site(reader, name, saved, None, None, any_model=True))
        return replace(shown_run, reader=reader)
