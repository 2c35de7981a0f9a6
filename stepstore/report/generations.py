"""Describing generations for the page: their texts, their columns and their tokens."""

from collections.abc import Iterator

import numpy as np

from stepstore.analysis.text.lengths import lengths_within, prose_signs
from stepstore.report.columns import COUNTS
from stepstore.report.sections import plain_numbers, shortened
from stepstore.report.shown import ShownRun
from stepstore.report.spelling import completion_pieces, spelled_pieces, token_names
from stepstore.selection.ragged import Ragged
from stepstore.selection.rows import Bounds, Selection
from stepstore.selection.values import as_cells, as_numbers
from stepstore.store.format.attributes import Json
from stepstore.store.reading.reader import RunReader
from stepstore.text.words import count_words


def shown_steps(run: RunReader, most: int, *sites: str) -> Selection:
    """Return each generation's recorded steps, prompt positions included, but at most so many on each side of 0."""
    return run.recorded_steps(*sites).within(-most, most)


def steps_of_one(run: RunReader, most: int, *sites: str) -> range:
    """Return the same as a range, for a run of one prompt."""
    (start,), (stop,) = shown_steps(run, most, *sites).bounds
    return range(start, stop)


def _scores(run: RunReader, name: str, bounds: Bounds) -> Ragged:
    if run.settings.logprobs:
        return run.table.read_steps(name, bounds)
    starts, stops = bounds
    return Ragged(np.full((stops - starts).sum(), np.nan), stops - starts, starts)


def describe(shown_run: ShownRun, run: RunReader, most: int) -> Iterator[Json]:
    """Yield what the page shows first of each generation of `run`, which is a selection of `shown_run`.

    Its lists have an entry for the token that each step chose, from the step `first` on. That is one before the first
    recorded step, whose activations belong to the reading of that token.
    """
    starts, stops = bounds = shown_steps(run, most, *run.settings.sites).bounds
    tokens, char_ends = run.table.read_steps("token"), run.table.read_steps("char_end")
    logprobs, logits = (_scores(run, name, bounds) for name in ("token_logprob", "token_logit"))
    texts, asked, reasons = (run.table.read(name) for name in ("completion", "prompt_text", "finish_reason"))
    cells = {name: as_cells(values) for name, values in run.table.read_own_columns().items()}
    targets = as_numbers(run.table.column(shown_run.target), shown_run.target) if shown_run.target else None
    counts = {name: as_cells(run.table.read(name)) for name in COUNTS if name in run.table.built_in_columns}
    whole_starts = run.recorded_steps(*run.settings.sites).starts
    measured = list(lengths_within(run.table, "words", shown_run.measured))
    origins = run.table.original_prompts().tolist()
    for row, (prompt, n_steps, text, ids) in enumerate(
        zip(run.table.prompts, run.table.n_steps, texts, run.table.read_ids(), strict=True)
    ):
        first, stop = int(starts[row]) - 1, int(stops[row])
        early, late = ids[first:].tolist(), tokens[row][:stop].tolist()
        pieces = [""] * len(early) if run.lacks_weights else spelled_pieces(run, ids.tolist())[first:]
        pieces += completion_pieces(run, late, text, char_ends[row][:stop].tolist())
        entry: Json = {
            "prompt": int(prompt),
            "origin": origins[row],
            "asked": shortened(asked[row], 8 * most),
            "text": shortened(text, 8 * most),
            "reason": reasons[row],
            "steps": int(n_steps),
            "words": count_words(text),
            "columns": [[name, shortened(values[row], 300)] for name, values in cells.items()],
            "counts": {name: values[row] for name, values in counts.items()},
            "isCut": bool(stop < n_steps or starts[row] > whole_starts[row]),
            "first": first,
            "pieces": pieces,
            "names": {at: name for at, name in enumerate(token_names(run, early + late)) if name != pieces[at]},
            "p": [None, *plain_numbers(np.exp(logprobs[row]), 4)],
            "logit": [None, *plain_numbers(logits[row], 2)],
        }
        if targets is not None and n_steps:
            signs, (span, lengths, ended) = np.zeros(n_steps, int), measured[row]
            signs[span] = prose_signs(lengths, targets[row], ended) if len(lengths) else 0
            entry |= {"target": targets[row], "signs": [None] * len(early) + signs[:stop].tolist()}
        yield entry
