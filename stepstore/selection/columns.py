"""Finding a column of the prompts by the name that a user typed, and selecting prompts by the columns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.selection.cells import MAX_DEPTH, field_of, typed_column
from stepstore.selection.values import as_list, matches

COLUMN_PREFIX = "col_"
"""A user's column is stored as an array with this prefix, so that it cannot collide with an array of ours."""
BUILT_IN_PREFIX = "run_"
"""With this prefix, a name means our column even if the user has one of the same name."""
ORIGINAL_PROMPT = ("original_prompt", "original_prompt_number")
"""A run that was made from a selection keeps its prompts' old numbers in the first of these columns that is free."""
BUILT_IN_COLUMNS = ("prompt_text", "completion", "finish_reason", "words", "n_steps", "n_input", "repeat")
REASONING_COLUMNS = ("reasoning_text", "answer_text", "answer_words", "answer_step")


def fold(name: str) -> str:
    """Normalise a column's name, so that names compare equal whatever their letter case and spacing."""
    return "_".join(name.casefold().split())


def _spelling(name: str, names: Iterable[str]) -> str | None:
    """Return the one of `names` that is `name`, or else the only one that differs from it just in case or spacing."""
    alike = [other for other in names if fold(other) == fold(name)]
    if name in alike:
        return name
    return alike[0] if len(alike) == 1 else None


def nested_names(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to read a name such as `fact.subject` as a column, and the path to a field inside its cells."""
    pieces = name.split(".", MAX_DEPTH)
    return ((".".join(pieces[:cut]), ".".join(pieces[cut:])) for cut in range(len(pieces) - 1, 0, -1))


def user_column(name: str, names: Sequence[str], read: Callable[[str], np.ndarray]) -> tuple[str, np.ndarray] | None:
    """Return the name and the values of one of a user's columns, or of a field inside one, or None if there is neither.

    `read` takes the name of a column's array. `col_words` means `words` even if there is a column of that longer name.
    """
    candidates = dict.fromkeys([name.removeprefix(COLUMN_PREFIX), name])
    for candidate in candidates:
        if found := _spelling(candidate, names):
            return found, read(COLUMN_PREFIX + found)
    for column, path in (pair for candidate in candidates for pair in nested_names(candidate)):
        if found := _spelling(column, names):
            cells = [field_of(cell, path) for cell in read(COLUMN_PREFIX + found)]
            if any(cell is not None for cell in cells):
                return f"{found}.{path}", typed_column(cells)
    return None


def missing_column(name: str, names: Iterable[str], owner: object, also: Sequence[str] = ()) -> StepstoreError:
    choices = (", ".join(names) or "(it has none)") + (f", or {', '.join(also)}" if also else "")
    return StepstoreError(f"{owner} has no column {name!r}; use one of: {choices}.")


class PromptTable(ABC):
    """Anything with one value for each prompt in named columns: a stored run, or an attribution that came from one.

    Subclasses supply the arrays. Finding a column by the name that a user typed is the same for all of them.
    """

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of prompts."""

    @property
    @abstractmethod
    def user_columns(self) -> list[str]:
        """The names of the columns that came with the user's prompts."""

    @property
    @abstractmethod
    def built_in_columns(self) -> list[str]:
        """The names of the columns that stepstore provides."""

    @abstractmethod
    def read(self, name: str) -> np.ndarray:
        """Read a built-in column by its exact name, or a user's column by its name with `COLUMN_PREFIX`."""

    @property
    @abstractmethod
    def numbers(self) -> np.ndarray:
        """The prompts' numbers in their run."""

    @property
    @abstractmethod
    def decoded(self) -> str:
        """How the texts came about: `greedy`, `sampled` or `replay`."""

    @property
    @abstractmethod
    def reasoning(self) -> str | None:
        """The name of the marks around the model's reasoning, if the run records where that ends."""

    @property
    @abstractmethod
    def is_selection(self) -> bool:
        """Whether these may be only some of the prompts of a run."""

    @abstractmethod
    def prompt_groups(self) -> np.ndarray:
        """Return a key for each prompt, which is the same for its repeats and duplicates."""

    def kept_numbers(self) -> np.ndarray | None:
        """Return the numbers that the prompts had in a run that they were selected from, if there is one."""
        columns = (self.read(COLUMN_PREFIX + name) for name in ORIGINAL_PROMPT[::-1] if name in self.user_columns)
        return next((kept for kept in columns if kept.dtype.kind == "i" and len(set(kept)) == len(kept)), None)

    def original_prompts(self) -> np.ndarray:
        kept = self.kept_numbers()
        return self.numbers if kept is None else kept

    @property
    def column_names(self) -> list[str]:
        """All columns as a table shows them. A user's column gets its prefix if its own name would mean another."""
        ours, theirs = self.built_in_columns, self.user_columns
        taken = {*ours, *(COLUMN_PREFIX + name for name in theirs)}
        return [*ours, *(COLUMN_PREFIX + name if name in taken else name for name in theirs)]

    def shown_column(self, name: str) -> np.ndarray:
        """Read one of `column_names`."""
        if name in self.built_in_columns:
            return self.read(name)
        is_prefixed = name.startswith(COLUMN_PREFIX) and name.removeprefix(COLUMN_PREFIX) in self.user_columns
        return self.read(name if is_prefixed else COLUMN_PREFIX + name)

    def column(self, name: str, *, also: Sequence[str] = ()) -> np.ndarray:
        """Read the column that a user named in an option. A name that could mean two different columns is refused.

        `also` has the other values that the option takes, for the error if there is no such column.
        """
        ours, theirs = self.built_in_columns, self.user_columns
        found, built_in = user_column(name, theirs, self.read), _spelling(name, ours)
        if found is None:
            if built_in := built_in or _spelling(name.removeprefix(BUILT_IN_PREFIX), ours):
                return self.read(built_in)
            raise missing_column(name, self.column_names, self, also)
        own_name, values = found
        # A table shows the user's Words beside our words, so that exact spelling can only be theirs.
        is_only_theirs = built_in is None or (name == own_name and name != built_in)
        if is_only_theirs or np.array_equal(values, self.read(fold(name))):
            return values
        raise StepstoreError(
            f"{self} has two columns {name!r}; write {COLUMN_PREFIX}{own_name} for your own, or "
            f"{BUILT_IN_PREFIX}{built_in} for the run's."
        )

    def meets(self, conditions: str | Sequence[str]) -> np.ndarray:
        """Return for each prompt whether it meets all the conditions. It is an error if none does."""
        kept, conditions = np.ones(len(self), bool), as_list(conditions)
        for condition in conditions:
            kept &= matches(condition, self.column)
        if conditions and not kept.any():
            raise StepstoreError(f"No prompt of {self} has {' and '.join(conditions)}; loosen the condition.")
        return kept
