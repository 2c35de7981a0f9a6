"""The rows that a probe learns from: their targets, and their split into training and held-out rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from stepstore.analysis.probes.splits import check_classes, group_rows, order_groups
from stepstore.analysis.text.lengths import lengths_of
from stepstore.columns import COLUMN_PREFIX, fold
from stepstore.errors import StepstoreError, require_positive
from stepstore.messages import warn
from stepstore.steps import Steps
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.rows import Rows
from stepstore.store.reading.sources import RowSource, read_in_batches
from stepstore.values import as_labels, as_numbers, is_empty

STEP_TARGETS = ("step", "remaining", "words", "position")
IN_MEMORY_BYTES = 256 << 20


@dataclass(frozen=True)
class Position:
    """A derived `RowSource` with one unit: the absolute position in the text, prompt included."""

    prompts: np.ndarray
    n_input: np.ndarray
    width: int = 1

    @classmethod
    def of(cls, run: RunReader) -> "Position":
        return cls(run.prompts, run.read("n_input"))

    def at(self, rows: Rows) -> np.ndarray:
        """Return each row's position as an integer."""
        return np.asarray(self.n_input[np.searchsorted(self.prompts, rows.prompt)] - 1 + rows.step)

    def read(self, rows: Rows, units: np.ndarray | None = None) -> np.ndarray:
        return self.at(rows)[:, None].astype(np.float32)


def row_values(run: RunReader, rows: Rows, name: str) -> np.ndarray:
    """Return a target's value for each row. The target is one of `STEP_TARGETS`, or a column of the prompts."""
    if name in STEP_TARGETS and name in map(fold, run.user_columns):
        warn(f"{name!r} is taken for the quantity of each step; write {COLUMN_PREFIX}{name} for your own column.")
    if name == "step":
        return rows.step
    if name == "position":
        return Position.of(run).at(rows)
    if name == "words":  # The step's own token is not counted, since its activations have not seen it.
        return np.where(
            rows.step > 0, run.at(lengths_of(run, "words"), replace(rows, step=np.maximum(rows.step - 1, 0))), 0
        )
    if name == "remaining":  # The number is unknown if the model did not end the text by itself.
        return run.at(np.where(run.read("finish_reason") == "eos", run.n_steps - 1, np.nan), rows) - rows.step
    return run.at(run.column(name, also=STEP_TARGETS), rows)


def known_targets(run: RunReader, rows: Rows, name: str, *, classes: bool) -> tuple[Rows, np.ndarray]:
    """Return the rows that have a value for a target, and those values as labels or numbers."""
    values = row_values(run, rows, name)
    if (empty := is_empty(values)).any() and name != "remaining":
        warn(f"{len(np.unique(rows.prompt[empty]))} prompts of {run} have an empty {name!r}, and are left out.")
    return rows[~empty], as_labels(values[~empty]) if classes else as_numbers(values[~empty], name)


@dataclass(frozen=True)
class Sample:
    """The rows that a probe uses, with their target values and their split."""

    rows: Rows
    target: np.ndarray
    split_key: np.ndarray
    """Rows with the same key stay on the same side of every split. Keys count from 0, in random order."""
    n_held_out_keys: int
    """The rows whose key is below this number are held out."""
    seed: int

    @property
    def held_out(self) -> np.ndarray:
        return self.split_key < self.n_held_out_keys

    @property
    def shuffled_target(self) -> np.ndarray:
        return np.random.default_rng([self.seed, 1]).permutation(self.target)

    def batches(self, source: RowSource) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of the rows with their values. A batch has enough rows to keep matrix products fast."""
        return read_in_batches(source, self.rows, fewest_rows=1024)

    def at_most(self, n_rows: int) -> "Sample":
        """Keep a random choice of at most this many rows."""
        if len(self.rows) <= n_rows:
            return self
        kept = np.sort(np.random.default_rng([self.seed, 2]).choice(len(self.rows), n_rows, replace=False))
        return replace(self, rows=self.rows[kept], target=self.target[kept], split_key=self.split_key[kept])

    def limited_to_memory(self, width: int) -> "Sample":
        """Keep as many rows as fit in memory at this width, and warn if that is not all of them."""
        most = IN_MEMORY_BYTES // (4 * width)
        if len(self.rows) > most:
            message = f"A layer's {len(self.rows):,} rows do not fit in memory at once; using {most:,} at random."
            warn(message)
        return self.at_most(most)


def draw_sample(
    run: RunReader,
    target: str,
    *,
    split: str,
    holdout: float,
    steps: Steps | None,
    max_rows: int | None,
    seed: int,
    classes: bool = False,
    scores_held_out: bool = True,
) -> Sample:
    """Choose the rows for a probe and split them. The options are those of `probe`.

    With `classes`, the target is turned into labels. Otherwise it must be numeric. `scores_held_out` is
    false for a score that is cross-validated over all rows.
    """
    require_positive(max_rows=max_rows)
    if not 0 < holdout < 1 or seed < 0:
        raise StepstoreError(
            f"--holdout is {holdout} and --seed {seed}; give a fraction between 0 and 1, and 0 or more."
        )
    rows, values = known_targets(run, run.rows(steps), target, classes=classes)
    sample = Sample(rows, values, np.arange(len(rows)), 0, seed)
    sample = sample.at_most(max_rows or len(rows))
    if len(sample.rows) < 10:
        which = " of generations that ended by themselves" if target == "remaining" else ""
        raise StepstoreError(f"{run} gives only {len(sample.rows)} steps{which}; a probe needs at least 10.")
    groups = group_rows(run, sample.rows, sample.target, split)
    keys, n_held_out = order_groups(groups, holdout, seed, sample.target if classes else None)
    needs_variance = scores_held_out and not classes
    if needs_variance and len(tested := set(sample.target[keys < n_held_out])) == 1:  # A rare value was missed.
        keys, n_held_out = order_groups(groups, holdout, seed, sample.target == tested.pop())
    sample = replace(sample, split_key=keys, n_held_out_keys=n_held_out)
    for name, part in (("", sample.target), *[(" held-out", sample.target[sample.held_out])] * needs_variance):
        if (part == part[0]).all():
            raise StepstoreError(
                f"The target {target!r} is constant over the{name} rows; choose another, or more rows."
            )
    if classes:
        check_classes(sample.target, sample.held_out)
    return sample
