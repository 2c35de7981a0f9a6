"""The rows that a probe learns from: their targets, and their split into training and held-out rows."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from stepstore.analysis.common.graphs import BATCH_BYTES
from stepstore.analysis.text.lengths import length_grid
from stepstore.columns import as_numbers
from stepstore.errors import StepstoreError, require_choice, require_positive
from stepstore.store.format.group import Group
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.rows import Rows, read_rows

SPLITS = ("prompt", "row")
STEP_TARGETS = ("step", "remaining", "words", "position")
IN_MEMORY_BYTES = 256 << 20


def row_values(run: RunReader, rows: Rows, name: str) -> np.ndarray:
    """A quantity of each step, or a column of its prompt."""
    if name == "step":
        return rows.step
    if name == "position":
        return run.at(run.read("n_input"), rows) - 1 + rows.step
    if name == "words":  # before the step's own token, which its activations have not seen
        return np.where(rows.step > 0, run.at(np.roll(length_grid(run, "words"), 1, axis=1), rows), 0)
    if name == "remaining":  # unknown where the model did not end by itself
        return run.at(np.where(run.read("finish_reason") == "eos", run.n_steps - 1, np.nan), rows) - rows.step
    try:
        return run.at(run.column(name), rows)
    except StepstoreError as error:
        if type(error) is not StepstoreError:
            raise
        raise StepstoreError(f"{str(error).rstrip('.')}, or {', '.join(STEP_TARGETS)}.") from None


@dataclass(frozen=True)
class Sample:
    rows: Rows
    target: np.ndarray
    position: np.ndarray
    group: np.ndarray
    """Rows of one group are never parted. Groups are numbered from 0 in random order."""
    n_held_out_groups: int
    seed: int

    @property
    def held_out(self) -> np.ndarray:
        return self.group < self.n_held_out_groups

    @property
    def shuffled_target(self) -> np.ndarray:
        return np.random.default_rng([self.seed, 1]).permutation(self.target)

    def at_most(self, n_rows: int) -> "Sample":
        if len(self.rows) <= n_rows:
            return self
        kept = np.sort(np.random.default_rng([self.seed, 2]).choice(len(self.rows), n_rows, replace=False))
        return replace(
            self, rows=self.rows[kept], target=self.target[kept], position=self.position[kept], group=self.group[kept]
        )

    def fitting_in_memory(self, width: int) -> "Sample":
        most = IN_MEMORY_BYTES // (4 * width)
        if len(self.rows) > most:
            message = f"A layer's {len(self.rows):,} rows do not fit in memory at once; using {most:,} at random."
            warnings.warn(message, stacklevel=2)
        return self.at_most(most)


def draw_sample(
    run: RunReader,
    target: str,
    *,
    split: str,
    holdout: float,
    steps: str | slice | None,
    max_rows: int | None,
    seed: int,
    classes: bool = False,
) -> Sample:
    require_choice("split", split, SPLITS)
    require_positive(max_rows=max_rows)
    if not 0 < holdout < 1 or seed < 0:
        raise StepstoreError(f"--holdout is {holdout} and --seed {seed}; give a share between 0 and 1, and 0 or more.")
    rows = run.rows(steps)
    values = row_values(run, rows, target)
    if target == "remaining":
        rows, values = rows[~np.isnan(values)], values[~np.isnan(values)]
    values = values if classes else as_numbers(values, target)
    sample = Sample(rows, values, row_values(run, rows, "position"), np.arange(len(rows)), 0, seed)
    sample = sample.at_most(max_rows or len(rows))
    if len(sample.rows) < 10:
        which = " of generations that ended by themselves" if target == "remaining" else ""
        raise StepstoreError(f"{run} gives only {len(sample.rows)} steps{which}; a probe needs at least 10.")
    keys = sample.group if split == "row" else run.at(pd.factorize(run.read("prompt_text"))[0], sample.rows)
    distinct, group = np.unique(keys, return_inverse=True)
    if len(distinct) < 3:
        raise StepstoreError(f"{run} has too few different prompts to hold some out; add more, or pass --split row.")
    n_held_out = min(max(1, round(holdout * len(distinct))), len(distinct) - 2)
    sample = replace(
        sample, group=np.random.default_rng(seed).permutation(len(distinct))[group], n_held_out_groups=n_held_out
    )
    for name, part in (("", sample.target), *(() if classes else [(" held-out", sample.target[sample.held_out])])):
        if (part == part[0]).all():
            raise StepstoreError(
                f"The target {target!r} is constant over the{name} rows; choose another, or more rows."
            )
    return sample


@dataclass(frozen=True)
class Features:
    """Where a probe's inputs come from: one site and layer, or with `group` None the absolute position."""

    group: Group | None
    site: str = ""
    index: int | None = None
    width: int = 1

    @classmethod
    def of(cls, run: RunReader, site: str, layer: int) -> "Features":
        return cls(run.group, site, run.layer_index(site, layer), run.site_width(site, layer))

    def read(self, sample: Sample, batch: slice | np.ndarray = slice(None)) -> np.ndarray:
        if self.group is None:
            return sample.position[batch, None].astype(np.float32)
        return read_rows(self.group, self.site, sample.rows[batch], self.index)[:, : self.width]

    def batches(self, sample: Sample) -> Iterator[tuple[slice, np.ndarray]]:
        for batch in sample.rows.batches(max(1024, BATCH_BYTES // (4 * self.width))):
            yield batch, self.read(sample, batch)
