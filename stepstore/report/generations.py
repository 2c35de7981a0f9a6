"""Gathering the generations that a report shows token by token, as many as fit the page."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from jinja2.utils import htmlsafe_json_dumps

from stepstore.analysis.attribution.dla import dla
from stepstore.analysis.text.lengths import lengths_within, prose_signs
from stepstore.progress import progress_bar
from stepstore.report.sections import shortened
from stepstore.report.shown import ShownRun
from stepstore.store.format.attributes import Json
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import Run
from stepstore.store.reading.sources import read_in_batches
from stepstore.text import count_words, format_cell, word_changes
from stepstore.values import as_numbers

MOST_STEPS = 512
_MOST_GENERATIONS = 1000
_ALTERNATIVES = 5
_GRID_VALUES = 16 << 20
_FULL_SCALE, _ABSENT = 32767, -32768


def as_json(value: Any) -> str:
    """Write JSON that is safe inside a script element. It is ASCII, so its length is also its size in bytes."""
    return str(htmlsafe_json_dumps(value, separators=(",", ":"), allow_nan=False))


def map_rows(shown_run: ShownRun) -> list[str]:
    """Return the labels of one layer's components in the map of a token's DLA."""
    if not shown_run.has_dla:
        return []
    heads = [f"head {head}" for head in range(max(shown_run.reader.model.n_heads))]
    return [*(heads if shown_run.has_heads else ["attention"]), "MLP"]


def sample_generations(
    shown_runs: Sequence[ShownRun], baselines: Mapping[ShownRun, ShownRun], budget: int, progress: bool
) -> list[list[Json]]:
    """Describe a random sample of each run's generations, so that all together take at most `budget` bytes as JSON."""
    guesses = [_guessed_sizes(shown_run) for shown_run in shown_runs]
    sampled = []
    with progress_bar("Reading generations", len(shown_runs), show=progress) as advance:
        for shown_run, count in zip(shown_runs, _fitting_counts(guesses, budget), strict=True):
            chosen = shown_run.shuffled()[:count]
            described = _describe(shown_run, np.sort(chosen), baselines.get(shown_run)) if count else {}
            sampled.append([described[prompt] for prompt in chosen])
            advance(1)
    counts = _fitting_counts([[len(as_json(each)) + 1 for each in run] for run in sampled], budget)
    return [sorted(run[:count], key=lambda each: each["prompt"]) for run, count in zip(sampled, counts, strict=True)]


def _fitting_counts(sizes: Sequence[Sequence[int]], budget: int) -> list[int]:
    """Return how many generations of each run fit. The runs take turns to add one, until one does not fit."""
    counts = [0] * len(sizes)
    for _, run, size in sorted((turn, run, size) for run, own in enumerate(sizes) for turn, size in enumerate(own)):
        if (budget := budget - size) < 0:
            break
        counts[run] += 1
    return counts


def _guessed_sizes(shown_run: ShownRun) -> list[int]:
    """Underestimate each generation's size as JSON, to avoid the work of describing those that cannot fit."""
    run = shown_run.reader
    # A DLA value has 2 bytes, which are 2.67 characters in base64.
    per_step = 20 + 2.67 * len(map_rows(shown_run)) * len(run.layers) + 60 * (run.settings.logits != "none")
    n_steps = run.n_steps[np.searchsorted(run.prompts, shown_run.shuffled()[:_MOST_GENERATIONS])]
    return list(200 + (per_step * n_steps.clip(max=MOST_STEPS)).astype(int))


def _describe(shown_run: ShownRun, prompts: np.ndarray, baseline: ShownRun | None) -> dict[int, Json]:
    """Return all that the page's script shows about each of these generations, by the number of its prompt."""
    run = shown_run.reader.narrowed(prompts)
    vocabulary = _vocabulary(run)
    tokens, char_ends, logprobs, logits = map(run.read_steps, ("token", "char_end", "token_logprob", "token_logit"))
    texts, asked, reasons = (run.read(name) for name in ("completion", "prompt_text", "finish_reason"))
    columns = {name: run.shown_column(name) for name in run.column_names if name not in run.built_in_columns}
    targets = as_numbers(run.column(shown_run.target), shown_run.target) if shown_run.target else None
    before = baseline.reader.narrowed(prompts).read("completion") if baseline else None
    described, measure = {}, lengths_within(run, "words", shown_run.measured)
    for row, (prompt, n_steps, text) in enumerate(zip(prompts.tolist(), run.n_steps.tolist(), texts, strict=True)):
        shown = slice(min(n_steps, MOST_STEPS))
        ends = char_ends[row][shown].tolist()
        pieces = [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        described[prompt] = entry = {
            "prompt": prompt,
            "asked": shortened(asked[row]),
            "text": shortened(text),
            "reason": reasons[row],
            "steps": n_steps,
            "words": count_words(text),
            "columns": [[name, shortened(format_cell(values[row]), 300)] for name, values in columns.items()],
            "pieces": pieces,
            # An end token, or part of a character, adds nothing to the text.
            "silent": {step: vocabulary[tokens[row][step]] for step, piece in enumerate(pieces) if not piece},
            "p": _rounded(np.exp(logprobs[row][shown]), 4),
            "logit": _rounded(logits[row][shown], 2),
        }
        if targets is not None and n_steps:
            signs, (span, lengths, ended) = np.zeros(n_steps, int), measure(row, char_ends[row])
            signs[span] = prose_signs(lengths, targets[row], ended) if len(lengths) else 0
            entry |= {"target": targets[row], "signs": signs[shown].tolist()}
        if before is not None:
            entry["changes"] = list(word_changes(shortened(before[row]), shortened(text)))
    for prompt, alternatives in _alternatives(run, vocabulary):
        described[prompt].setdefault("alternatives", []).append(alternatives)
    for prompt, attribution in _attributions(shown_run, run):
        described[prompt] |= attribution
    return described


def _vocabulary(run: RunReader) -> np.ndarray:
    """Return each token's text. Without the weights, its id has to do."""
    if run.lacks_weights:
        return np.array([f"token {token}" for token in range(run.model.vocab)], object)
    return run.weights.read("token_text")


def _rounded(values: np.ndarray, digits: int) -> list[float]:
    return list(values.astype(float).round(digits).tolist())


def _alternatives(run: RunReader, vocabulary: np.ndarray) -> Iterator[tuple[int, list[tuple[str, float, bool]]]]:
    """Yield for each step its prompt, and the likeliest tokens as (text, probability, whether it was chosen)."""
    if run.settings.logits == "none" or run.lacks_weights:
        return
    rows, is_full = run.rows(slice(0, MOST_STEPS)), run.has("logits")
    # This is the log-sum-exp of all logits, so probabilities can be computed even if only the top K are stored.
    totals = run.at(run.read_steps("token_logit"), rows) - run.at(run.read_steps("token_logprob"), rows)
    chosen = run.at(run.read_steps("token"), rows)
    for batch, logits in read_in_batches(run.array_source("logits" if is_full else "top_logit"), rows):
        ids = None if is_full else run.array_source("top_token").read(rows[batch])
        for row, (prompt, total, own) in enumerate(zip(rows.prompt[batch], totals[batch], chosen[batch], strict=True)):
            count = min(_ALTERNATIVES, logits.shape[1])
            best = np.argpartition(-logits[row], count - 1)[:count]
            best = best[np.argsort(-logits[row, best])]
            tokens = best if ids is None else ids[row, best]
            probabilities = _rounded(np.exp(logits[row, best] - total), 4)
            yield prompt, list(zip(vocabulary[tokens], probabilities, (tokens == own).tolist(), strict=True))


def _attributions(shown_run: ShownRun, run: RunReader) -> Iterator[tuple[int, Json]]:
    """Yield each generation's DLA by (step, layer, component), as 16-bit integers that `scale` turns into logits."""
    if not shown_run.has_dla:
        return
    longest = max(1, min(MOST_STEPS, run.n_steps.max()))
    per_prompt = longest * len(run.layers) * len(map_rows(shown_run))
    for prompts in np.array_split(
        run.prompts, min(len(run.prompts), 1 + len(run.prompts) * per_prompt // _GRID_VALUES)
    ):
        part = run.narrowed(prompts)
        result: xr.Dataset = dla(Run(part), heads=shown_run.has_heads, layers=run.layers)[["attn", "mlp"]]
        result = result.isel(step=slice(longest)).compute()
        attn, mlp = result["attn"].to_numpy(), result["mlp"].to_numpy()[..., None]
        grid = np.concatenate([attn if shown_run.has_heads else attn[..., None], mlp], axis=3)
        for prompt, n_steps, values in zip(prompts, part.n_steps, grid, strict=True):
            values = values[: min(n_steps, MOST_STEPS)]
            is_known = np.isfinite(values)
            scale = float(np.abs(values[is_known]).max(initial=0)) / _FULL_SCALE or 1.0
            packed = np.where(is_known, np.round(values / scale), _ABSENT).astype("<i2")
            yield prompt, {"dla": base64.b64encode(packed.tobytes()).decode(), "scale": scale}
