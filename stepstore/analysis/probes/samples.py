"""The rows that a probe learns from: their targets, and their split into training and held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from stepstore.analysis.probes.splits import check_folds, deal_folds, group_rows, hold_out, one_sided_classes
from stepstore.analysis.text.cut_off import require_same_limits
from stepstore.arguments.checks import require_positive, require_seed
from stepstore.errors import StepstoreError
from stepstore.messages.notes import warn
from stepstore.reducing.pooling import Pooling
from stepstore.selection.columns import BUILT_IN_PREFIX
from stepstore.selection.endings import is_cut_off, is_length, note_lengths
from stepstore.selection.rows import TiledRows
from stepstore.selection.step_columns import plain_name
from stepstore.selection.values import as_labels, as_numbers, is_empty
from stepstore.store.reading.table import RunTable

DEFAULT_TARGET = f"{BUILT_IN_PREFIX}step"
"""The number of the step, even if the user has a column of that name."""
IN_MEMORY_BYTES = 256 << 20
_VALIDATION_FRACTION = 0.2


def target_labels(run: RunTable, name: str) -> dict[str, str | int]:
    """Return the attributes with which a result names its target, and counts the cut-off texts if it is a length."""
    cut_off = {"n_cut_off": int(is_cut_off(run).sum())} if is_length(run, name) else {}
    return {"target": plain_name(name), **cut_off}


def require_comparable_lengths(runs: Sequence[RunTable], target: str) -> None:
    if any(is_length(run, target) for run in runs):
        require_same_limits(runs)


def known_targets(run: RunTable, pooling: Pooling, name: str, *, classes: bool) -> tuple[TiledRows, np.ndarray]:
    """Return the rows that have a value for a target, and those values as labels or numbers."""
    rows = pooling.rows()
    values, is_step_label = pooling.values_at(run, name, rows), run.step_label(name) is not None
    note_lengths(run, name)
    if (empty := is_empty(values)).any() and plain_name(name) != "remaining":
        which = f"{empty.sum():,} rows" if is_step_label else f"{len(np.unique(rows.prompt[empty]))} prompts"
        warn(f"{which} of {run} have an empty {name!r}, and are left out.")
    return rows[~empty], as_labels(values[~empty]) if classes else as_numbers(values[~empty], name)


@dataclass(frozen=True)
class Sample:
    """The rows that a probe uses, with their target values and their split."""

    rows: TiledRows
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

    @cached_property
    def shuffled_target(self) -> np.ndarray:
        order, shuffled = self.rows.order(), np.empty_like(self.target)
        shuffled[order] = np.random.default_rng([self.seed, 1]).permutation(self.target[order])
        return shuffled

    def validation(self) -> np.ndarray:
        """Mark the rows that a penalty is chosen on: a fifth of the first fold's training set, or else one fold."""
        if self.n_folds > 2:
            return np.asarray(self.fold == 1)
        keys = np.unique(self.split_key[self.fold != 0])
        return np.isin(self.split_key, keys[: max(1, round(_VALIDATION_FRACTION * len(keys)))])

    def at_most(self, n_rows: int) -> "Sample":
        """Keep a random choice of at most this many rows."""
        if len(self.rows) <= n_rows:
            return self
        drawn = np.random.default_rng([self.seed, 2]).choice(len(self.rows), n_rows, replace=False)
        return self[np.sort(self.rows.order()[drawn])]

    def __getitem__(self, kept: np.ndarray) -> "Sample":
        return replace(self, **{name: getattr(self, name)[kept] for name in ("rows", "target", "split_key", "fold")})

    @property
    def size_labels(self) -> dict[str, int]:
        """The attributes with which a result says how many rows it used, and of how many if that is not all."""
        is_sampled = len(self.rows) < self.n_available
        return {"n_rows": len(self.rows)} | ({"sampled_from": self.n_available} if is_sampled else {})


def draw_sample(
    run: RunTable,
    pooling: Pooling,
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
    """Choose among the rows of a pooling for a probe, and split them. The options are those of `probe`.

    With `width_in_memory`, only as many rows are kept as fit in memory at that width. With `classes`, the target is
    turned into labels, and otherwise it must be numeric. `scores_held_out` is false for a score that ignores `fold`.
    """
    require_positive(max_rows=max_rows, folds=folds if isinstance(folds, int) else None)
    require_seed(seed)
    if not 0 < holdout < 1:
        raise StepstoreError(f"`holdout=` is {holdout}; give a fraction between 0 and 1.")
    rows, values = known_targets(run, pooling, target, classes=classes)
    sample = Sample(rows, values, np.arange(len(rows)), np.full(len(rows), -1), seed, len(rows))
    sample, target = sample.at_most(max_rows or len(rows)), plain_name(target)
    if len(sample.rows) < 10:
        which = " of generations that ended by themselves" if target == "remaining" else ""
        raise StepstoreError(f"{run} gives only {len(sample.rows)} rows{which}; a probe needs at least 10.")
    needs_variance = scores_held_out and not classes
    sample = _split(run, sample, split, holdout, folds, needs_variance)
    if width_in_memory and len(sample.rows) > (most := IN_MEMORY_BYTES // (4 * width_in_memory)):
        warn(f"A layer's {len(sample.rows):,} rows do not fit in memory at once; using {most:,} at random.")
        if len(np.unique((sample := sample.at_most(most)).fold)) < (folds or 2):
            raise StepstoreError("The rows that fit in memory leave one side of a split empty; use fewer `folds=`.")
    must_vary = {"rows": sample.target}
    if needs_variance:
        must_vary["held-out rows"] = sample.target[sample.held_out]
    for name, part in must_vary.items():
        if (part == part[0]).all():
            remedy = (
                "label the other steps too, with `fill=`" if run.step_label(target) else "choose another, or more rows"
            )
            raise StepstoreError(f"The target {target!r} is constant over the {name}; {remedy}.")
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


def _split(run: RunTable, sample: Sample, split: str, holdout: float, folds: int | None, must_vary: bool) -> Sample:
    """Give each row of a sample its side or its fold."""
    groups, labels = group_rows(run, sample.rows, sample.target, split), sample.target if sample.classes else None
    if folds is None:
        keys, fold_of_row = hold_out(groups, holdout, sample.seed, labels)
        if must_vary and len(tested := set(sample.target[fold_of_row == 0])) == 1:  # A rare value was missed.
            keys, fold_of_row = hold_out(groups, holdout, sample.seed, sample.target == tested.pop())
    else:
        keys, fold_of_row = deal_folds(groups, folds, sample.seed, labels)
    return replace(sample, split_key=keys, fold=fold_of_row)
