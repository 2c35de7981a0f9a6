"""The runs that a report shows: their target columns, what they can give, and which of them can be compared."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from stepstore.analysis.text.metrics import default_column
from stepstore.errors import StepstoreError
from stepstore.report.component_maps import ComponentMap, maps_of
from stepstore.selection.values import as_numbers
from stepstore.store.format.sites import RESID_POST, SITES
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import Run
from stepstore.store.reading.table import RunTable

_USUAL_TARGETS = ("n", "keep")
_GRID_STEPS = 16_384  # A sample's number of prompts is this divided by the longest generation, and at least 16.


@dataclass(frozen=True, eq=False)
class ShownRun:
    """A run in a report, and what the report can show about it."""

    reader: RunReader
    target: str | None
    """The column of requested lengths in words."""

    @classmethod
    def of(cls, reader: RunReader, target: str | None) -> "ShownRun":
        """Find the run's column of requested lengths: the one that the user named, or else a usual one."""
        columns = (_numeric(reader.table, name) for name in (_USUAL_TARGETS if target is None else [target]))
        return cls(reader, next(filter(None, columns), None))

    @property
    def is_edited(self) -> bool:
        return bool(self.reader.edits)

    @property
    def measured(self) -> str | None:
        """The steps whose length and quality are measured. Those are the answer's, if the model reasons."""
        return "answer" if self.reader.table.reasoning else None

    @cached_property
    def maps(self) -> dict[str, ComponentMap]:
        return maps_of(self.reader)

    @property
    def has_lens(self) -> bool:
        return RESID_POST in self.reader.sources.step_sites and not self.reader.lacks_weights

    @property
    def has_alternatives(self) -> bool:
        return self.reader.settings.logits != "none" and not self.reader.lacks_weights

    @property
    def can_be_probed(self) -> bool:
        return any(site.name in SITES for site in self.reader.sources.step_sites)

    def outcomes(self, parent: "ShownRun | None") -> list[str]:
        """Return the columns for which `influence` can draw a map. A label may have been added to the parent alone."""
        if "effect" not in self.maps or not self.reader.table.was_sampled:
            return []
        tables = [self.reader.table, *([parent.reader.table] if parent else [])]
        labels = (name for table in tables for name, label in table.labels.items() if not label.is_by_step)
        return list(dict.fromkeys(["answer_words" if self.measured else "words", *labels, "n_steps"]))

    def shuffled(self) -> np.ndarray:
        """Return the prompts in the order in which they are sampled. Runs with the same prompts get the same order."""
        return np.random.default_rng(0).permutation(self.reader.table.prompts)

    def sample(self, count: int) -> Run:
        return Run(self.reader.narrowed(np.sort(self.shuffled()[:count])))

    def bounded_sample(self) -> tuple[Run, str]:
        """Return a sample of the prompts, and a sentence for captions that says how large it is."""
        run = self.sample(max(16, _GRID_STEPS // self.reader.table.n_steps.max(initial=1)))
        total = len(self.reader.table)
        part = " Lengths are those of the answers." if self.measured else ""
        return run, f"From {'all' if len(run) == total else f'a random {len(run):,} of'} {total:,} generations.{part}"


def with_targets(readers: Sequence[RunReader], target: str | None) -> list[ShownRun]:
    """Find each run's column of requested lengths. One that the user named must be in at least one."""
    shown_runs = [ShownRun.of(run, target) for run in readers]
    if target is not None and not any(shown_run.target for shown_run in shown_runs):
        as_numbers(readers[0].table.column(target), target)  # This raises an error that says what is wrong with it.
        raise StepstoreError(f"{target!r} is no column of the prompts; name one of theirs as `target=`.")
    return shown_runs


def in_page_order(shown_runs: Iterable[ShownRun]) -> list[ShownRun]:
    """Put the runs first of which most can be shown, and the unedited ones, since the page opens on the first."""

    def place(shown_run: ShownRun) -> tuple[bool, ...]:
        has_activations = shown_run.can_be_probed or "dla" in shown_run.maps or shown_run.reader.sources.derived
        return not has_activations, not shown_run.maps, shown_run.is_edited, shown_run.reader.table.decoded == "replay"

    return sorted(shown_runs, key=place)


def _numeric(run: RunTable, name: str) -> str | None:
    column = default_column(run, None, name)
    is_numeric = column is not None and np.isfinite(pd.to_numeric(run.column(column), errors="coerce")).all()
    return column if is_numeric else None


def comparable(shown_runs: Sequence[ShownRun], *, may_be_unfinished: bool = False) -> list[list[ShownRun]]:
    """Find the sets of runs that differ only in their edits. Each begins with an unedited run, if there is one."""
    sweeps: dict[object, list[ShownRun]] = {}
    for shown_run in sorted(shown_runs, key=lambda each: (each.is_edited, each.reader.name != "main")):
        run = shown_run.reader
        settings = json.dumps(run.settings.of_generation())
        prompts = run.table.n_planned if may_be_unfinished else run.table.prompts.tobytes()
        sweeps.setdefault((run.model_name, settings, prompts), []).append(shown_run)
    kept = ([first, *(each for each in others if each.is_edited)] for first, *others in sweeps.values())
    return [sweep for sweep in kept if len(sweep) > 1]
