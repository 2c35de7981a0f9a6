"""Lining up two runs that have the same token ids, so that the rows of the first can be read from both."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from stepstore.analysis.common.evidence import find_pairs
from stepstore.errors import StepstoreError
from stepstore.selection.own_columns import Splice
from stepstore.selection.rows import Rows
from stepstore.store.reading.joined_parts import JoinedSource
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.sources import RowSource, StoredRead
from stepstore.store.reading.table import RunTable

_Text = tuple[np.ndarray, np.ndarray]
"""The ids of a prompt, and those of its completion."""


@dataclass(frozen=True)
class AlignedRuns:
    """Two runs, narrowed to the prompts that they share."""

    a: RunReader
    b: RunReader
    numbers_in_b: Splice

    @classmethod
    def of(cls, a: RunReader, b: RunReader) -> "AlignedRuns":
        """Pair the prompts of two runs, and refuse the runs if any pair has other ids."""
        pairs = find_pairs(a.table, b.table)
        if pairs is None and len(a.table) == len(b.table):  # Other texts may still have given the same ids.
            pairs = np.arange(len(a.table)), np.arange(len(b.table))
        if pairs is None:
            raise StepstoreError(f"{a} and {b} have other prompts; {_remedy(a, b)}.")
        runs = cls.unchecked(a, b, a.table.prompts[pairs[0]], b.table.prompts[pairs[1]])
        for prompt, ((ids, tokens), (other_ids, others)) in zip(runs.a.table.prompts, runs.texts(), strict=True):
            if not np.array_equal(ids, other_ids):
                raise StepstoreError(f"{a} and {b} have other ids in the input of prompt {prompt}; {_remedy(a, b)}.")
            if (step := parting_step(tokens, others)) is not None:
                place = f"prompt {prompt} from step {step} on"
                raise StepstoreError(f"{a} and {b} have other tokens in {place}; {_remedy(a, b)}.")
        return runs

    @classmethod
    def unchecked(cls, a: RunReader, b: RunReader, in_a: np.ndarray, in_b: np.ndarray) -> "AlignedRuns":
        """Pair the prompts `in_a` with the prompts `in_b`, whatever their ids are."""
        numbers = np.zeros(a.table.n_planned, np.int64)
        numbers[in_a] = in_b
        return cls(a.narrowed(in_a), b.narrowed(in_b), Splice.of([numbers]))

    def texts(self) -> Iterator[tuple[_Text, _Text]]:
        """Yield the two texts of each pair, in the order of the first run."""
        for piece in self.a.table.in_pieces():
            partners = self.numbers_in_b.number[piece.prompts]
            theirs = _texts(self.b.table.narrowed(partners))
            yield from zip(_texts(piece).values(), (theirs[prompt] for prompt in partners.tolist()), strict=True)

    def renumbered(self, source: RowSource) -> RowSource:
        """Make a source of the second run take the rows of the first."""
        return JoinedSource([source], self.numbers_in_b)


def _texts(table: RunTable) -> dict[int, _Text]:
    texts = zip(table.read_ids(), table.read_steps("token"), strict=True)
    return dict(zip(table.prompts.tolist(), texts, strict=True))


def parting_step(tokens: np.ndarray, others: np.ndarray) -> int | None:
    """Return the first step at which two texts differ, or at which one of them is over. None means they are equal."""
    if np.array_equal(tokens, others):
        return None
    n_both = min(len(tokens), len(others))
    return int(np.append(tokens[:n_both] != others[:n_both], True).argmax())


def _remedy(a: RunReader, b: RunReader) -> str:
    """Name the call that records the model of one run on the tokens of the other."""
    # Edits cannot be written into a message, so it is the edited run whose tokens are replayed.
    kept, redone = (b, a) if b.edits and not a.edits else (a, b)
    arguments = [repr(str(kept.folder)), f"name={f'on-{kept.model_name}-{kept.name}'!r}"]
    if kept.model.difference(redone.model):
        fields = {name: getattr(redone.model, name) for name in ("dtype", "revision", "adapter", "quantize")}
        spec = [repr(redone.model.id), *(f"{name}={value!r}" for name, value in fields.items() if value)]
        arguments += [f"model=ModelSpec({', '.join(spec)})", f"model_name={redone.model_name!r}"]
    elif kept.edits:
        arguments.append("keep_edits=False")
    with_edits = ", if you give it that run's edits too, in Python" if redone.edits else ""
    return f"`replay({', '.join(arguments)})` makes a run to compare in place of {redone.full_name}{with_edits}"


@dataclass(frozen=True)
class Beside:
    """A `RowSource` whose vectors are those of one source followed by those of another."""

    first: RowSource
    second: RowSource

    @property
    def width(self) -> int:
        return self.first.width + self.second.width

    def stored_reads(self, rows: Rows) -> Iterable[StoredRead]:
        return [*self.first.stored_reads(rows), *self.second.stored_reads(rows)]

    def read(self, rows: Rows, units: np.ndarray | None = None) -> np.ndarray:
        values = np.hstack([self.first.read(rows), self.second.read(rows)])
        return values if units is None else values[:, units]

    def split(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return values[:, : self.first.width], values[:, self.first.width :]
