"""Finding a column of the prompts by the name that a user typed, and selecting prompts by its values."""

import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd

from stepstore.errors import StepstoreError

COLUMN_PREFIX = "col_"
"""A user's column is stored as an array with this prefix, so that it cannot collide with an array of ours."""
_COMPARISONS = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}


def fold(name: str) -> str:
    """Normalise a column's name, so that names compare equal whatever their letter case and spacing."""
    return "_".join(name.casefold().split())


def find_column(name: str, names: Iterable[str], owner: object) -> str:
    """Return the one of `names` that a user means. `owner` is named in the error if there is none."""
    known = list(names)
    matches = [name] if name in known else [other for other in known if fold(other) == fold(name)]
    if len(matches) != 1:
        raise StepstoreError(f"{owner} has no column {name!r}; use one of: {', '.join(known) or '(it has none)'}.")
    return matches[0]


def as_numbers(values: np.ndarray, name: str) -> np.ndarray:
    """Convert a column to floats, and refuse any value that is not a finite number."""
    numbers = pd.to_numeric(pd.Series(values), errors="coerce").to_numpy(float)
    if not np.isfinite(numbers).all():
        bad = values[~np.isfinite(numbers)].tolist()[0]
        raise StepstoreError(
            f"Column {name!r} holds {bad!r} where a number is needed; mend it, or leave those prompts out."
        )
    return numbers


def matches(condition: str, column: Callable[[str], np.ndarray]) -> np.ndarray:
    """Test a condition such as `keep>=5` on every value of its column. The user's text is never evaluated as code."""
    parts = re.fullmatch(rf"(.+?)({'|'.join(_COMPARISONS)})(.*)", condition, flags=re.DOTALL)
    if parts is None:
        raise StepstoreError(f"{condition!r} is no condition; write it as 'keep>=5' or 'language=en'.")
    name, compare, text = parts[1].strip(), _COMPARISONS[parts[2]], parts[3].strip()
    values = column(name)
    if values.dtype.kind in "iuf":
        try:
            return np.asarray(compare(values, float(text)))
        except ValueError:
            raise StepstoreError(f"Column {name!r} holds numbers, and {text!r} is none; give a number.") from None
    if parts[2][0] in "<>" and re.fullmatch(r"-?[\d.]+", text):  # Compared as text, "12" would come before "5".
        return np.asarray(compare(as_numbers(values, name), pd.to_numeric(text, errors="coerce")))
    if values.dtype == bool:
        return np.asarray(compare(values, text.lower() in ("true", "1", "yes")))
    return np.asarray(compare(values, text), bool)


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
    def column_names(self) -> list[str]:
        return list(dict.fromkeys([*self.built_in_columns, *self.user_columns]))

    def column(self, name: str) -> np.ndarray:
        """Read the column that a user named. Their own column wins over a built-in one of the same name."""
        bare = name.removeprefix(COLUMN_PREFIX)
        if bare != name and (bare in self.user_columns or fold(name) not in map(fold, self.column_names)):
            name = bare
        name = find_column(name, self.column_names, self)
        return self.read(COLUMN_PREFIX + name if name in self.user_columns else name)

    def meets(self, conditions: Sequence[str]) -> np.ndarray:
        """Return for each prompt whether it meets all the conditions. It is an error if none does."""
        kept = np.ones(len(self), bool)
        for condition in conditions:
            kept &= matches(condition, self.column)
        if conditions and not kept.any():
            raise StepstoreError(f"No prompt of {self} has {' and '.join(conditions)}; loosen the condition.")
        return kept
