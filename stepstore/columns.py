"""Finding a column of the prompts by the name that a user typed, and selecting prompts by the columns."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from stepstore.errors import StepstoreError
from stepstore.messages import warn
from stepstore.values import as_list, matches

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


def find_column(name: str, names: Iterable[str], owner: object, also: Sequence[str] = ()) -> str:
    """Return the one of `names` that a user means. If there is none, the error names `owner` and offers `also`."""
    known = list(names)
    matches = [name] if name in known else [other for other in known if fold(other) == fold(name)]
    if len(matches) != 1:
        choices = (", ".join(known) or "(it has none)") + (f", or {', '.join(also)}" if also else "")
        raise StepstoreError(f"{owner} has no column {name!r}; use one of: {choices}.")
    return matches[0]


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
        """All columns as a table shows them. A user's column gets its prefix if one of ours has the same name."""
        ours = self.built_in_columns
        return [*ours, *(COLUMN_PREFIX + name if name in ours else name for name in self.user_columns)]

    def shown_column(self, name: str) -> np.ndarray:
        """Read one of `column_names`."""
        if name in self.built_in_columns:
            return self.read(name)
        return self.read(COLUMN_PREFIX + name if name in self.user_columns else name)

    def column(self, name: str, *, also: Sequence[str] = ()) -> np.ndarray:
        """Read the column that a user named in an option. Their own wins over one of ours with the same name.

        `also` has the other values that the option takes, for the error if there is no such column.
        """
        return self.read(self._array_named(name, also))

    def _array_named(self, name: str, also: Sequence[str]) -> str:
        ours, theirs = self.built_in_columns, self.user_columns
        bare = name.removeprefix(COLUMN_PREFIX)
        if bare != name and (bare in theirs or fold(name) not in map(fold, theirs)):
            return COLUMN_PREFIX + find_column(bare, theirs, self, also)
        if fold(name) in map(fold, theirs):
            found = find_column(name, theirs, self, also)
            if fold(found) in ours:
                warn(
                    f"{name!r} is taken for your own column; write {COLUMN_PREFIX}{found} to say so, or "
                    f"{BUILT_IN_PREFIX}{fold(found)} for the run's."
                )
            return COLUMN_PREFIX + found
        bare = name.removeprefix(BUILT_IN_PREFIX)
        return find_column(bare if bare in ours else name, self.column_names, self, also)

    def meets(self, conditions: str | Sequence[str]) -> np.ndarray:
        """Return for each prompt whether it meets all the conditions. It is an error if none does."""
        kept, conditions = np.ones(len(self), bool), as_list(conditions)
        for condition in conditions:
            kept &= matches(condition, self.column)
        if conditions and not kept.any():
            raise StepstoreError(f"No prompt of {self} has {' and '.join(conditions)}; loosen the condition.")
        return kept
