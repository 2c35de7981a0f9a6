"""Lining up two runs that have the same token ids, so that the rows of the first can be read from both."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from stepstore.analysis.common.evidence import find_pairs
from stepstore.errors import StepstoreError
from stepstore.selection.own_columns import Splice
from stepstore.selection.rows import Rows
from stepstore.store.reading.joined_parts import JoinedSource
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.sources import RowSource, StoredRead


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
        in_a, in_b = a.table.prompts[pairs[0]], b.table.prompts[pairs[1]]
        a, b = a.narrowed(in_a), b.narrowed(in_b)
        if difference := first_difference(a, b):
            raise StepstoreError(f"{a} and {b} have other tokens {difference}; {_remedy(a, b)}.")
        numbers = np.zeros(a.table.n_planned, np.int64)
        numbers[in_a] = in_b
        return cls(a, b, Splice.of([numbers]))

    def renumbered(self, source: RowSource) -> RowSource:
        """Make a source of the second run take the rows of the first."""
        return JoinedSource([source], self.numbers_in_b)


def first_difference(a: RunReader, b: RunReader) -> str | None:
    """Say where the ids of two runs first differ. Their prompts are paired in the order in which they were selected."""
    tokens_of_b = dict(zip(b.table.prompts.tolist(), b.table.read_steps("token"), strict=True))
    ids_of_b = dict(zip(b.table.prompts.tolist(), (hash(ids.tobytes()) for ids in b.table.read_ids()), strict=True))
    partner = dict(zip(a.table.as_given.tolist(), b.table.as_given.tolist(), strict=True))
    for prompt, ids, own in zip(a.table.prompts.tolist(), a.table.read_ids(), a.table.read_steps("token"), strict=True):
        if hash(ids.tobytes()) != ids_of_b[partner[prompt]]:
            return f"in the input of prompt {prompt}"
        if (step := parting_step(own, tokens_of_b[partner[prompt]])) is not None:
            return f"in prompt {prompt} from step {step} on"
    return None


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
    with_edits = ", in Python with the edits of that run as well" if redone.edits else ""
    return f"in place of {redone.full_name}, compare the run that `replay({', '.join(arguments)})` makes{with_edits}"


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
