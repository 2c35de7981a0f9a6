"""Searching all generations by their texts and columns. `embedded.js` does the same within a report."""

import hashlib
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stepstore.explorer.jobs import report_progress
from stepstore.report.sections import shortened
from stepstore.selection.columns import fold
from stepstore.selection.values import as_cells, matches
from stepstore.store.folders.cache import cache
from stepstore.store.format.attributes import Json
from stepstore.store.reading.reader import RunReader
from stepstore.text.words import count_words

PAGE = 50
_TERM = re.compile(r'(?:"[^"]*"?|[^\s"])+')
_CONDITION = re.compile(r"([^<>=!]+)(?:[<>=!]=|[<>=])(.*)", re.DOTALL)
_PART_PROMPTS, _PART_STEPS = 16_384, 1 << 21
# Texts count several times against the cache, so that those of long reasoning cannot fill the memory.
_WEIGHT = 3


def search(runs: Sequence[RunReader], query: str, page: int) -> Json:
    """Return a page of the generations that match all terms. A term is a text to find, or a condition on a column."""
    terms, found = [term.replace('"', "") for term in _TERM.findall(query)], list[np.ndarray]()
    among, searched = sum(len(run.table) for run in runs), 0
    for run in runs:
        kept = [np.empty(0, int)]
        for part in _parts(run) if terms else [run]:
            kept.append(part.table.prompts[_matching(part, terms)])
            report_progress((searched := searched + len(part.table)) / max(1, among))
        found.append(np.concatenate(kept))
    total = sum(map(len, found))
    page = min(page, max(0, total - 1) // PAGE)
    items, skipped = list[Json](), page * PAGE
    for run, prompts in zip(runs, found, strict=True):
        items += _listed(run.narrowed(prompts[skipped : skipped + PAGE - len(items)]))
        skipped = max(0, skipped - len(prompts))
    return {"among": among, "total": total, "page": page, "pages": -(-total // PAGE), "items": items}


def _parts(run: RunReader) -> Iterator[RunReader]:
    """Divide a run into parts whose texts take little memory."""
    if len(run.table):
        numbers = np.arange(len(run.table)) // _PART_PROMPTS + run.table.n_steps.cumsum() // _PART_STEPS
        yield from map(run.narrowed, np.split(run.table.prompts, 1 + np.flatnonzero(np.diff(numbers))))


def _matching(run: RunReader, terms: Sequence[str]) -> np.ndarray:
    kept, names = np.ones(len(run.table), bool), {fold(name): name for name in run.table.shown_columns}
    for term in terms:
        if (condition := _CONDITION.fullmatch(term)) and (name := names.get(fold(condition[1]))):
            if condition[2]:  # The value may not have been typed yet.
                kept &= matches(term, lambda _, name=name: _column(run, name))  # type: ignore[misc]
        else:
            kept &= pc.match_substring_regex(_texts(run), _literal(term)).to_numpy(zero_copy_only=False)
    return kept


def _literal(term: str) -> str:
    """Write a text as a pattern that matches only itself. Arrow finds that much faster than a plain text."""
    return "".join(f"\\x{{{ord(char):x}}}" for char in pc.utf8_lower(term).as_py())


def _key(run: RunReader, name: str) -> tuple[object, ...]:
    return run.cache_key, "search", name, hashlib.sha256(run.table.prompts.tobytes()).digest()


def _column(run: RunReader, name: str) -> np.ndarray:
    def n_bytes(values: np.ndarray) -> int:
        return _WEIGHT * sum(60 + len(each) for each in values) if values.dtype == object else values.nbytes

    return cache.remembered(_key(run, name), lambda: run.table.shown_columns[name].read(run.table.read), n_bytes)


def _texts(run: RunReader) -> pa.Array:
    """Return for each generation its prompt, its completion and the user's cells, as one text in lower case."""

    def read() -> pa.Array:
        columns = [run.table.read("prompt_text"), run.table.read("completion"), *run.table.read_own_columns().values()]
        texts = (each if each.dtype == object else as_cells(each) for each in columns)
        arrays = [pa.array(each, pa.large_string()) for each in texts]
        return pc.utf8_lower(pc.binary_join_element_wise(*arrays, pa.scalar("\n", pa.large_string())))

    return cache.remembered(_key(run, ""), read, lambda texts: _WEIGHT * texts.nbytes)


def _listed(run: RunReader) -> list[Json]:
    if not len(run.table):
        return []
    each = zip(run.table.prompts.tolist(), run.table.read("prompt_text"), run.table.read("completion"), strict=True)
    return [
        {
            "run": run.full_name,
            "prompt": prompt,
            "asked": asked[:200],
            "text": shortened(text, 200),
            "words": count_words(text),
        }
        for prompt, asked, text in each
    ]
