"""The table of a run: its prompts, texts, columns and the small arrays with a value for each step."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pandas as pd

from stepstore.selection.columns import BUILT_IN_COLUMNS, COLUMN_PREFIX, REASONING_COLUMNS, PromptTable
from stepstore.selection.prompt_places import column_of, steps_of_texts
from stepstore.selection.ragged import Ragged
from stepstore.selection.rows import Bounds, Rows, Selection
from stepstore.selection.step_columns import STEP_COLUMNS
from stepstore.selection.text_spans import texts_at
from stepstore.store.format.arrays import positions_by_key
from stepstore.store.format.attributes import RunSettings
from stepstore.store.format.bands import prompt_lengths, read_progress
from stepstore.store.format.earlier_releases import original_column
from stepstore.store.format.group import Group
from stepstore.store.format.layout import cells_covering, first_step, in_prefill
from stepstore.store.reading.weights import open_weights
from stepstore.text.words import count_words, ends_a_sentence


class RunTable(PromptTable):
    """All that a run holds apart from its activations, for a selection of its prompts."""

    def __init__(self, group: Group, settings: RunSettings) -> None:
        self._group, self.settings = group, settings
        self._all_steps, self._committed = read_progress(group)
        self.prompts = np.flatnonzero(self._committed)
        self.as_given = self.prompts
        """The same prompts in the order in which the user named them, and as often. Patching pairs them that way."""
        self.n_planned = len(self._committed)
        """How many prompts the run has once it is finished."""
        self.decoded = "replay" if settings.replay else "sampled" if settings.temperature else "greedy"
        self.reasoning = settings.reasoning
        self.user_columns = [name.removeprefix(COLUMN_PREFIX) for name in group.specs if name.startswith(COLUMN_PREFIX)]
        self.original_column = original_column(group.attrs, self.user_columns, group.read)
        self.built_in_columns = list(BUILT_IN_COLUMNS)
        if settings.reasoning:
            self.built_in_columns += REASONING_COLUMNS
        if settings.exact:
            self.built_in_columns.append("missed")
        self.step_columns = STEP_COLUMNS

    def __str__(self) -> str:
        return str(self._group.folder)

    def narrowed(self, prompts: np.ndarray) -> "RunTable":
        """Return the table of these prompts of the run."""
        other = copy.copy(self)
        other.prompts, other.as_given = np.unique(prompts), prompts
        return other

    def widened(self) -> "RunTable":
        """Return the table of all the run's committed prompts, whichever are selected here."""
        return self.narrowed(np.flatnonzero(self._committed))

    @property
    def is_whole(self) -> bool:
        """Whether every prompt of the run is committed and selected."""
        return len(self.prompts) == self.n_planned

    @property
    def is_selection(self) -> bool:
        return not self.is_whole or self.original_column is not None

    def read(self, name: str) -> np.ndarray:
        if name in _COMPUTED:
            return _COMPUTED[name](self)
        if name == "n_steps":
            return self._all_steps[self.prompts]
        if name == "n_input":
            return prompt_lengths(self._group)[self.prompts]
        return self._group.read(name, self.prompts)

    def read_ids(self) -> Iterator[np.ndarray]:
        """Yield the token ids of each prompt."""
        n_input = self.read("n_input")
        for part in np.array_split(np.arange(len(self)), 1 + len(self) // 1024):
            padded = self._group.read("input_ids", self.prompts[part], slice(n_input[part].max(initial=1)))
            yield from (row[:length] for row, length in zip(padded, n_input[part], strict=True))

    def read_steps(self, name: str, bounds: Bounds | None = None) -> Ragged:
        starts, stops = bounds or (np.zeros(len(self), np.int64), self.n_steps)
        out = Ragged.empty(starts, stops, self._group.specs[name].dtype)
        self._read_into(out, name, np.maximum(starts, 0), stops)
        if starts.min(initial=0) < 0:
            self._read_into(out, in_prefill(name), starts, np.minimum(stops, 0))
        return out

    def _read_into(self, out: Ragged, name: str, starts: np.ndarray, stops: np.ndarray) -> None:
        spec, has_any = self._group.specs[name], np.flatnonzero(starts < stops)
        (n_prompts, size), first = spec.chunks, first_step(spec)
        members = {block: has_any[here] for block, here in positions_by_key(self.prompts[has_any] // n_prompts).items()}
        wanted = {
            block: range(starts[here].min() - first, stops[here].max() - first) for block, here in members.items()
        }
        indices = [(block, number) for block in members for number in cells_covering(wanted[block], size)]
        for (block, number), chunk in self._group.chunks(spec, indices):
            steps = first + np.arange(number * size, min((number + 1) * size, wanted[block].stop))
            exists, places = out.locate(members[block], steps)
            out.values[places] = chunk[self.prompts[members[block]] % n_prompts, : len(steps)][exists]

    def read_at(self, name: str, rows: Rows) -> np.ndarray:
        """Read an array with one value for each step, at some rows."""
        return self.at(self.read_steps(name, Selection.of_rows(self.prompts, rows).bounds), rows)

    def answer_words(self) -> np.ndarray:
        """Count the words of each answer, which is the whole text unless the run records reasoning."""
        return self.read("answer_words" if self.reasoning else "words")

    def read_given(self) -> dict[str, np.ndarray]:
        """Read what the user supplied for each prompt: its text, its repeat number and their own columns."""
        names = ["prompt_text", "repeat", *(COLUMN_PREFIX + name for name in self.user_columns)]
        return {name: self.read(name) for name in names}

    @property
    def next_original_column(self) -> str | None:
        """The `original_column` of a new run of only the selected prompts."""
        if self.original_column or self.is_whole:
            return self.original_column
        name = "original_prompt"
        while name in self.user_columns:
            name += "_number"
        return name

    def read_original(self) -> dict[str, np.ndarray]:
        """Return the column that such a run gains, unless this one has it already."""
        name = self.next_original_column
        return {COLUMN_PREFIX + name: self.prompts} if name and not self.original_column else {}

    def column_steps(self, place: str) -> np.ndarray:
        cells, vocabulary = self.column(column_of(place)), open_weights(self._group).spellings
        return steps_of_texts(place, cells, self.prompts, self.read("prompt_text"), self.read_ids(), vocabulary)

    def prompt_groups(self) -> np.ndarray:
        groups = pd.factorize(self.read("prompt_text"))[0]
        first = np.unique(groups, return_index=True)[1]
        if not self.read("repeat")[first].any():
            return groups
        # Some prompt is the first with its text, but not with its ids. A chat template may have trimmed it, say.
        hashes = [hash(ids.tobytes()) for ids in self.narrowed(self.prompts[first]).read_ids()]
        return np.asarray(pd.factorize(np.array(hashes))[0][groups])


def _words(table: RunTable, steps: str | None) -> np.ndarray:
    return np.array([count_words(text) for text in texts_at(table, steps)], np.int64)


def _missed(table: RunTable) -> np.ndarray:
    """Tell for which texts the exact search found no whole sentence that ends at the target."""
    is_off = table.answer_words() != table.read(f"{COLUMN_PREFIX}{table.settings.exact}").astype(float)
    return np.asarray(is_off | [not ends_a_sentence(text) for text in table.read("completion")], bool)


_COMPUTED: dict[str, Callable[[RunTable], np.ndarray]] = {
    "words": partial(_words, steps=None),
    "answer_words": partial(_words, steps="answer"),
    "reasoning_text": partial(texts_at, steps="reasoning"),
    "answer_text": partial(texts_at, steps="answer"),
    "missed": _missed,
}
"""The built-in columns that are worked out from the texts, and not stored."""
