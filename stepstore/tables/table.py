"""The rows of a user's table, and the columns that it must have."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from stepstore.columns import fold
from stepstore.errors import StepstoreError

MAX_ROWS = 1_000_000

Record = dict[str, Any]
Numbered = Iterator[tuple[int, Record]]
Needs = Sequence[Sequence[str]]
"""Alternative sets of column names. A table must have all the columns of at least one set."""


class Table:
    """The rows of a user's table, each with its row number in the source, for error messages.

    Column names that differ only in letter case or spacing count as one, and keep the spelling that came first.
    """

    def __init__(self, source: str, numbered: Iterable[tuple[int, Record]]) -> None:
        self.source = source
        self.numbers: list[int] = []
        self.records: list[Record] = []
        self._spellings: dict[str, str] = {}
        for number, record in numbered:
            if len(self.records) == MAX_ROWS:
                raise StepstoreError(f"{source} has over {MAX_ROWS:,} rows; split it, or pass --limit.")
            refuse_twins(source, number, record)
            self.numbers.append(number)
            self.records.append({self._spellings.setdefault(fold(k), k.strip()): v for k, v in record.items()})

    @property
    def columns(self) -> list[str]:
        return list(self._spellings.values())

    def spelling(self, name: str) -> str | None:
        """Return a column's name as the table spells it, or None if there is no such column."""
        return self._spellings.get(fold(name))

    def column(self, name: str) -> list[Any]:
        key = self.spelling(name)
        if key is None:
            raise StepstoreError(f"{self.source} has no column {name!r}; use one of: {', '.join(self.columns)}.")
        return [record.get(key) for record in self.records]

    def where(self, index: int) -> str:
        """Describe where a record came from, to begin an error message with."""
        return f"{self.source}, row {self.numbers[index]}"


def satisfies(columns: Iterable[str], needs: Needs) -> bool:
    present = set(map(fold, columns))
    return any(present.issuperset(map(fold, option)) for option in needs)


def refuse_twins(source: str, number: int, names: Iterable[str]) -> None:
    """Refuse a row in which two column names differ only in letter case or spacing."""
    seen: set[str] = set()
    for name in names:
        if fold(name) in seen:
            raise StepstoreError(f"{source}, row {number}, has the column {name.strip()!r} twice; rename one.")
        seen.add(fold(name))
