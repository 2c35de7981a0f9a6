"""The rows that a probe learns from: their targets, and their split into training and held-out rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stepstore.analysis.probes.splits import check_folds, deal_folds, group_rows, hold_out, one_sided_classes
from stepstore.analysis.text.cut_off import is_cut_off, note_cut_off, require_same_limits
from stepstore.analysis.text.lengths import lengths_of
from stepstore.arguments.checks import require_positive, require_seed
from stepstore.errors import StepstoreError
from stepstore.messages.wording import warn
from stepstore.selection.columns import BUILT_IN_PREFIX, COLUMN_PREFIX, fold
from stepstore.selection.rows import Rows
from stepstore.selection.values import as_labels, as_numbers, is_empty
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.sources import RowSource, read_in_batches

STEP_TARGETS = ("step", "remaining", "words_so_far", "position")
DEFAULT_TARGET = f"{BUILT_IN_PREFIX}step"
"""The number of the step, even if the user has a column of that name."""
_LENGTHS = ("remaining", "words", "answer_words", "n_steps")
IN_MEMORY_BYTES = 256 << 20
_VALIDATION_FRACTION = 0.2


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


def plain_target(name: str) -> str:
    """Return the name under which a result records a target. The user's column of such a name keeps its prefix."""
    bare = name.removeprefix(BUILT_IN_PREFIX)
    return bare if bare in STEP_TARGETS else name


def _require_one_meaning(run: RunReader, name: str) -> None:
    columns = [column for column in run.user_columns if fold(column) == fold(name)]
    own = [f"{COLUMN_PREFIX}{column} for your own column" for column in columns]
    if fold(name) == "words":
        choices = ["words_so_far for those before each step", f"{BUILT_IN_PREFIX}words for the whole text's", *own]
    elif own and name in STEP_TARGETS:
        choices = [f"{BUILT_IN_PREFIX}{name} for the quantity of each step", *own]
    else:
        return
    raise StepstoreError(f"{name!r} is ambiguous here; write {', or '.join(choices)}.")


def row_values(run: RunReader, rows: Rows, name: str) -> np.ndarray:
    """Return a target's value for each row. The target is one of `STEP_TARGETS`, or a column of the prompts."""
    _require_one_meaning(run, name)
    name = plain_target(name)
    if name == "step":
        return rows.step
    if name == "position":
        return Position.of(run).at(rows)
    if name == "words_so_far":  # The step's own token is not counted, since its activations have not seen it.
        return np.where(
            rows.step > 0, run.at(lengths_of(run, "words"), replace(rows, step=np.maximum(rows.step - 1, 0))), 0
        )
    if name == "remaining":  # The number is unknown if the model did not end the text by itself.
        return run.at(np.where(is_cut_off(run), np.nan, run.n_steps - 1), rows) - rows.step
    return run.at(run.column(name, also=STEP_TARGETS), rows)


def is_length(run: RunReader, name: str) -> bool:
    """Tell whether a target depends on where the texts end."""
    return fold(name).removeprefix(BUILT_IN_PREFIX) in _LENGTHS and fold(name) not in map(fold, run.user_columns)


def note_lengths(run: RunReader, name: str) -> None:
    """Say how many texts were cut off, if a target depends on where they end."""
    if plain_target(name) == "remaining":
        note_cut_off(run, "they have no known 'remaining' and are left out, so the result is of the shorter texts")
    elif is_length(run, name):
        note_cut_off(run)


def target_labels(run: RunReader, name: str) -> dict[str, str | int]:
    """Return the attributes with which a result names its target, and counts the cut-off texts if it is a length."""
    cut_off = {"n_cut_off": int(is_cut_off(run).sum())} if is_length(run, name) else {}
    return {"target": plain_target(name), **cut_off}


def require_comparable_lengths(runs: Sequence[RunReader], target: str) -> None:
    if any(is_length(run, target) for run in runs):
        require_same_limits(runs)


def known_targets(run: RunReader, rows: Rows, name: str, *, classes: bool) -> tuple[Rows, np.ndarray]:
    """Return the rows that have a value for a target, and those values as labels or numbers."""
    values = row_values(run, rows, name)
    note_lengths(run, name)
    if (empty := is_empty(values)).any() and plain_target(name) != "remaining":
        warn(f"{len(np.unique(rows.prompt[empty]))} prompts of {run} have an empty {name!r}, and are left out.")
    return rows[~empty], as_labels(values[~empty]) if classes else as_numbers(values[~empty], name)


@dataclass(frozen=True)
class Sample:
    """The rows that a probe uses, with their target values and their split."""

    rows: Rows
    target: np.ndarray
    split_key: np.ndarray
    """Rows with the same key stay on the same side of every split. Keys count from 0, in random order."""
    fold: np.ndarray
    """The fold in which each row is held out, or -1 if it is only trained on. A single split has only fold 0."""
    seed: int
    n_available: int = 0
    """How many rows there were before any were left out at random."""

    @property
    def held_out(self) -> np.ndarray:
        return self.fold >= 0

    @property
    def n_folds(self) -> int:
        return int(self.fold.max()) + 1

    @cached_property
    def classes(self) -> list[str] | None:
        """The sorted names of the classes, or None if the target is a number."""
        return sorted(set(self.target)) if self.target.dtype == object else None

    @property
    def shuffled_target(self) -> np.ndarray:
        return np.random.default_rng([self.seed, 1]).permutation(self.target)

    def validation(self) -> np.ndarray:
        """Mark the rows that a penalty is chosen on: a fifth of the first fold's training set, or else one fold."""
        if self.n_folds > 2:
            return np.asarray(self.fold == 1)
        keys = np.unique(self.split_key[self.fold != 0])
        return np.isin(self.split_key, keys[: max(1, round(_VALIDATION_FRACTION * len(keys)))])

    def batches(self, source: RowSource, fewest_rows: int = 1024) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of the rows with their values. A batch has enough rows to keep matrix products fast."""
        return read_in_batches(source, self.rows, fewest_rows=fewest_rows)

    def at_most(self, n_rows: int) -> "Sample":
        """Keep a random choice of at most this many rows."""
        if len(self.rows) <= n_rows:
            return self
        return self[np.sort(np.random.default_rng([self.seed, 2]).choice(len(self.rows), n_rows, replace=False))]

    def __getitem__(self, kept: np.ndarray) -> "Sample":
        return replace(self, **{name: getattr(self, name)[kept] for name in ("rows", "target", "split_key", "fold")})

    @property
    def size_labels(self) -> dict[str, int]:
        """The attributes with which a result says how many rows it used, and of how many if that is not all."""
        is_sampled = len(self.rows) < self.n_available
        return {"n_rows": len(self.rows)} | ({"sampled_from": self.n_available} if is_sampled else {})


def draw_sample(
    run: RunReader,
    rows: Rows,
    target: str,
    *,
    split: str,
    holdout: float,
    max_rows: int | None,
    seed: int,
    folds: int | None = None,
    width_in_memory: int | None = None,
    classes: bool = False,
    scores_held_out: bool = True,
) -> Sample:
    """Choose among some rows for a probe, and split them. The options are those of `probe`.

    With `width_in_memory`, only as many rows are kept as fit in memory at that width. With `classes`, the target is
    turned into labels, and otherwise it must be numeric. `scores_held_out` is false for a score that ignores `fold`.
    """
    require_positive(max_rows=max_rows, folds=folds if isinstance(folds, int) else None)
    require_seed(seed)
    if not 0 < holdout < 1:
        raise StepstoreError(f"--holdout is {holdout}; give a fraction between 0 and 1.")
    rows, values = known_targets(run, rows, target, classes=classes)
    sample = Sample(rows, values, np.arange(len(rows)), np.full(len(rows), -1), seed, len(rows))
    sample, target = sample.at_most(max_rows or len(rows)), plain_target(target)
    if len(sample.rows) < 10:
        which = " of generations that ended by themselves" if target == "remaining" else ""
        raise StepstoreError(f"{run} gives only {len(sample.rows)} rows{which}; a probe needs at least 10.")
    needs_variance = scores_held_out and not classes
    sample = _split(run, sample, split, holdout, folds, needs_variance)
    if width_in_memory and len(sample.rows) > (most := IN_MEMORY_BYTES // (4 * width_in_memory)):
        warn(f"A layer's {len(sample.rows):,} rows do not fit in memory at once; using {most:,} at random.")
        if len(np.unique((sample := sample.at_most(most)).fold)) < (folds or 2):
            raise StepstoreError("The rows that fit in memory leave one side of a split empty; use fewer --folds.")
    for name, part in (("", sample.target), *[(" held-out", sample.target[sample.held_out])] * needs_variance):
        if (part == part[0]).all():
            raise StepstoreError(
                f"The target {target!r} is constant over the{name} rows; choose another, or more rows."
            )
    if classes:
        left_out: list[str] = []
        while rare := one_sided_classes(sample.target, sample.fold):
            left_out += rare
            is_kept = ~np.isin(sample.target, rare)
            sample = replace(sample[is_kept], n_available=sample.n_available - int(np.count_nonzero(~is_kept)))
            sample = _split(run, sample, split, holdout, folds, needs_variance)
        if left_out:
            listed = ", ".join(map(repr, left_out[:5])) + (", ..." if left_out[5:] else "")
            warn(f"Classes with too few prompts to be both learnt and tested are left out: {listed}.")
        check_folds(sample.target, sample.fold)
    return sample


def _split(run: RunReader, sample: Sample, split: str, holdout: float, folds: int | None, must_vary: bool) -> Sample:
    """Give each row of a sample its side or its fold."""
    groups, labels = group_rows(run, sample.rows, sample.target, split), sample.target if sample.classes else None
    if folds is None:
        keys, fold_of_row = hold_out(groups, holdout, sample.seed, labels)
        if must_vary and len(tested := set(sample.target[fold_of_row == 0])) == 1:  # A rare value was missed.
            keys, fold_of_row = hold_out(groups, holdout, sample.seed, sample.target == tested.pop())
    else:
        keys, fold_of_row = deal_folds(groups, folds, sample.seed, labels)
    return replace(sample, split_key=keys, fold=fold_of_row)
