"""Searching all generations by their texts and columns. The page's `query.js` reads what the user typed."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from stepstore.errors import StepstoreError
from stepstore.explorer.jobs import report_progress
from stepstore.report.columns import quantity_columns, step_columns
from stepstore.report.generations import shown_steps
from stepstore.report.sections import shortened
from stepstore.selection.columns import fold
from stepstore.selection.steps import NEVER
from stepstore.selection.values import COMPARISONS, TRUTH, as_cells
from stepstore.store.folders.cache import cache
from stepstore.store.format.attributes import Json
from stepstore.store.reading.reader import RunReader
from stepstore.text.words import count_words

PAGE = 50
_LISTED_CHARACTERS = 1000
_PART_PROMPTS, _PART_STEPS = 16_384, 1 << 21
# Texts count several times against the cache, so that those of long reasoning cannot fill the memory.
_WEIGHT = 3


@dataclass(frozen=True)
class Term:
    """A text to find, or with a `column` the value to compare its cells with, or else the number of a prompt."""

    text: str = ""
    number: float | None = None
    """What the text is as a number, if it is one."""
    column: str | None = None
    sign: Literal["=", "!=", "<", "<=", ">", ">="] = "="
    prompt: int | None = None


def search(runs: Sequence[RunReader], terms: Sequence[Term], page: int, holding: tuple[str, int]) -> Json:
    """Return a page of the generations that match all terms. If the run and prompt `holding` match, it is theirs."""
    found, among, searched = list[np.ndarray](), sum(len(run.table) for run in runs), 0
    for run in runs:
        kept = [np.empty(0, int)]
        for part in _parts(run) if terms else [run]:
            kept.append(part.table.prompts[_matching(part, terms, run)])
            report_progress((searched := searched + len(part.table)) / max(1, among))
        prompts = np.concatenate(kept)
        if run.full_name == holding[0] and holding[1] in prompts:
            page = (sum(map(len, found)) + int(np.searchsorted(prompts, holding[1]))) // PAGE
        found.append(prompts)
    total = sum(map(len, found))
    page = min(page, max(0, total - 1) // PAGE)
    items, skipped = list[Json](), page * PAGE
    for run, prompts in zip(runs, found, strict=True):
        items += listed_texts(run.narrowed(prompts[skipped : skipped + PAGE - len(items)]), _LISTED_CHARACTERS)
        skipped = max(0, skipped - len(prompts))
    return {"among": among, "total": total, "page": page, "pages": -(-total // PAGE), "items": items}


def counterpart(text: RunReader, run: RunReader) -> int | None:
    """Find the prompt of a run that has the text of another's only prompt. Of several, that of the same origin wins."""
    (asked,), (origin,) = text.table.read("prompt_text"), text.table.original_prompts()
    likely = run.table.prompts[run.table.original_prompts() == origin][:1]
    if len(likely) and run.narrowed(likely).table.read("prompt_text")[0] == asked:
        return int(likely[0])
    for part in _parts(run):
        hashes = cache.remembered(_key(part, "#"), partial(_prompt_hashes, part), lambda hashes: hashes.nbytes)
        if len(found := part.table.prompts[hashes == hash(asked)]):
            return int(found[0])
    return None


def _prompt_hashes(run: RunReader) -> np.ndarray:
    return np.array([hash(text) for text in run.table.read("prompt_text")])


def _parts(run: RunReader) -> Iterator[RunReader]:
    """Divide a run into parts whose texts take little memory."""
    if len(run.table):
        numbers = np.arange(len(run.table)) // _PART_PROMPTS + run.table.n_steps.cumsum() // _PART_STEPS
        yield from map(run.narrowed, np.split(run.table.prompts, 1 + np.flatnonzero(np.diff(numbers))))


def _matching(part: RunReader, terms: Sequence[Term], run: RunReader) -> np.ndarray:
    """Tell which prompts of a part of a run match all terms. Those about steps must all hold at one step."""
    kept, prompts = np.ones(len(part.table), bool), part.table.prompts
    kept_steps: np.ndarray | bool = True
    names = {fold(name): name for name in (*step_columns(run), *run.table.shown_columns)}
    for term in terms:
        if term.prompt is not None:
            kept &= prompts == term.prompt
        elif term.column is None:
            kept &= pc.match_substring_regex(_texts(part), _literal(term.text)).to_numpy(zero_copy_only=False)
        elif name := names.get(fold(term.column)):
            quantities = cache.remembered(_key(run, "#quantities"), partial(quantity_columns, run), lambda _: 1000)
            cells = _cells(part, name)
            is_met = _meets(cells.cat.categories.to_series(), name in quantities, term)[cells.cat.codes]
            if name in part.table.shown_columns:
                kept &= is_met
            else:
                kept_steps = kept_steps & is_met
                kept &= np.isin(prompts, cells.index[kept_steps])
        else:  # This run lacks the column.
            kept[:] = False
    return kept


def _meets(cells: "pd.Series[str]", is_quantity: bool, term: Term) -> np.ndarray:
    """Test some cells as `meetsCondition` in query.js does. An empty cell meets no comparison with a value."""
    texts = cells.astype(str).str.strip().str.lower()
    numbers = pd.to_numeric(texts.replace(TRUTH), errors="coerce")
    if not term.text:
        return np.asarray((numbers.notna() if is_quantity else texts != "") == (term.sign == "!="))
    is_ordered = term.sign[0] in "<>"
    if term.number is not None and (is_quantity or is_ordered):
        return np.asarray(numbers.notna() & COMPARISONS[term.sign](numbers, term.number))
    if is_quantity and is_ordered:
        raise StepstoreError(f"{term.column} is compared as a number, and {term.text} is none.")
    return np.asarray((texts != "") & COMPARISONS[term.sign](texts, term.text.strip().lower()))


def _literal(term: str) -> str:
    """Write a text as a pattern that matches only itself. Arrow finds that much faster than a plain text."""
    return "".join(f"\\x{{{ord(char):x}}}" for char in pc.utf8_lower(term).as_py())


def _key(run: RunReader, name: str) -> tuple[object, ...]:
    return run.cache_key, "search", name, hashlib.sha256(run.table.prompts.tobytes()).digest()


def _cells(run: RunReader, name: str) -> "pd.Series[str]":
    """Return a column's cells by prompt, as categories. A column of steps has one for each recorded step."""

    def read() -> "pd.Series[str]":
        if name in run.table.shown_columns:
            prompts, values = run.table.prompts, run.table.shown_columns[name].read(run.table.read)
        else:
            rows = shown_steps(run, NEVER).rows()
            prompts, values = rows.prompt, run.table.step_values(step_columns(run)[name], rows)
        return pd.Series(as_cells(values), prompts, "category")

    return cache.remembered(_key(run, f"={name}"), read, lambda cells: _WEIGHT * cells.memory_usage(deep=True))


def _texts(run: RunReader) -> pa.Array:
    """Return for each generation its prompt, its completion and the user's cells, as one text in lower case."""

    def read() -> pa.Array:
        columns = [run.table.read("prompt_text"), run.table.read("completion"), *run.table.read_own_columns().values()]
        texts = (each if each.dtype == object else as_cells(each) for each in columns)
        arrays = [pa.array(each, pa.large_string()) for each in texts]
        return pc.utf8_lower(pc.binary_join_element_wise(*arrays, pa.scalar("\n", pa.large_string())))

    return cache.remembered(_key(run, ""), read, lambda texts: _WEIGHT * texts.nbytes)


def listed_texts(run: RunReader, most_characters: int) -> list[Json]:
    if not len(run.table):
        return []
    columns = map(run.table.read, ("prompt_text", "completion"))
    return [
        {
            "run": run.full_name,
            "prompt": prompt,
            "asked": asked[:most_characters],
            "text": shortened(text, most_characters),
            "words": count_words(text),
        }
        for prompt, asked, text in zip(run.table.prompts.tolist(), *columns, strict=True)
    ]
