"""Lining up two runs that have the same token ids, so that the rows of the first can be read from both."""

import hashlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from stepstore.analysis.common.evidence import find_pairs
from stepstore.errors import StepstoreError
from stepstore.selection.own_columns import Splice
from stepstore.selection.rows import Rows
from stepstore.store.format.sites import RESID_POST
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
        difference: str | None = "other prompts"
        if pairs := find_pairs(a.table, b.table) or _overlap(a.table, b.table):
            runs = cls.unchecked(a, b, a.table.prompts[pairs[0]], b.table.prompts[pairs[1]])
            if (difference := runs._first_difference()) is None:
                return runs
        if same := _same_texts(a.table, b.table):
            return cls.unchecked(a, b, *same)
        raise StepstoreError(f"{a} and {b} have {difference}; {_remedy(a, b)}.")

    def _first_difference(self) -> str | None:
        for prompt, ((ids, tokens), (other_ids, others)) in zip(self.a.table.prompts, self.texts(), strict=True):
            if not np.array_equal(ids, other_ids):
                return f"other ids in the input of prompt {prompt}"
            if (step := parting_step(tokens, others)) is not None:
                return f"other tokens in prompt {prompt} from step {step} on"
        return None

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


def _overlap(a: RunTable, b: RunTable) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the positions of the prompts that two selections of one set of prompts have in common."""
    _, in_a, in_b = np.intersect1d(a.original_prompts(), b.original_prompts(), return_indices=True)
    are_selections = a.is_selection and b.is_selection and len(in_a) > 0
    if are_selections and np.array_equal(a.read("prompt_text")[in_a], b.read("prompt_text")[in_b]):
        return in_a, in_b
    return None


def _same_texts(a: RunTable, b: RunTable) -> tuple[np.ndarray, np.ndarray] | None:
    """Pair prompts by their ids alone, if every text of the smaller run is in the other. Joined runs need this."""
    waiting: dict[bytes, deque[int]] = defaultdict(deque)
    for prompt, digest in _digests(b):
        waiting[digest].append(prompt)
    pairs = [(prompt, waiting[digest].popleft()) for prompt, digest in _digests(a) if waiting[digest]]
    if not pairs or len(pairs) < min(len(a), len(b)):
        return None
    in_a, in_b = np.transpose(pairs)
    return in_a, in_b


def _digests(table: RunTable) -> Iterator[tuple[int, bytes]]:
    for piece in table.in_pieces():
        for prompt, (ids, tokens) in _texts(piece).items():
            yield prompt, hashlib.sha256(np.concatenate([ids, [-1], tokens]).tobytes()).digest()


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
    changes = []
    if kept.model.difference(redone.model):
        fields = {name: getattr(redone.model, name) for name in ("dtype", "revision", "adapter", "quantize")}
        spec = [repr(redone.model.id), *(f"{name}={value!r}" for name, value in fields.items() if value)]
        changes = [f"model=ModelSpec({', '.join(spec)})", f"model_name={redone.model_name!r}"]
    elif kept.edits:
        changes = ["keep_edits=False"]
    call = _replay_call(kept, f"on-{kept.model_name}-{kept.name}", changes)
    remedy = f"{call} makes a run to compare in place of {redone.full_name}"
    if redone.edits:
        remedy += ", if you give it that run's edits too, in Python"
    if kept.settings.logits != "full" and RESID_POST not in kept.sources.step_sites:
        remedy += (
            f", and {_replay_call(kept, f'{kept.name}-recorded', [])} one with the activations of {kept.full_name}"
        )
    return remedy


def _replay_call(run: RunReader, name: str, changes: list[str]) -> str:
    arguments = [repr(str(run.folder)), f"name={name!r}", *changes]
    if run.settings.prompt_steps:
        arguments.append(f"recording=Recording(prompt_steps={run.settings.prompt_steps!r})")
    return f"`replay({', '.join(arguments)})`"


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
