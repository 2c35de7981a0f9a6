"""Gathering the generations that a report holds, with the values of all their steps, as many as fit the page."""

import base64
from collections.abc import Iterable, Mapping, Sequence

import dask
import numpy as np

from stepstore.analysis.differences.divergence import gives_logits
from stepstore.messages.progress import progress_bar
from stepstore.report import step_values
from stepstore.report.columns import step_labels
from stepstore.report.differences import SharedSteps
from stepstore.report.generations import describe, shown_steps
from stepstore.report.shown import ShownRun
from stepstore.report.step_values import Unit
from stepstore.report.template import as_json
from stepstore.selection.rows import Selection, positions_by_key
from stepstore.store.format.attributes import Json
from stepstore.store.reading.reader import RunReader

MOST_STEPS = 512
_MOST_GENERATIONS = 1000
_MOST_SCORES = 16
_GRID_VALUES = 16 << 20
_FULL_SCALE, _ABSENT = 32767, -32768


def sample_generations(
    shown_runs: Sequence[ShownRun],
    units: Mapping[ShownRun, Sequence[Unit]],
    budget: int,
    progress: bool,
) -> list[list[Json]]:
    """Describe a random sample of each run's generations, so that all together take at most `budget` bytes as JSON."""
    guesses = [_guessed_sizes(shown_run) for shown_run in shown_runs]
    sampled: list[list[Json]] = []
    with progress_bar("Reading generations", len(shown_runs), show=progress) as advance:
        for shown_run, count in zip(shown_runs, _fitting_counts(guesses, budget), strict=True):
            chosen = shown_run.shuffled()[:count]
            described = _described(shown_run, chosen, units[shown_run])
            _add_differences(shown_run, described, zip(shown_runs, sampled, strict=False))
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


def _values_a_step(shown_run: ShownRun) -> int:
    of_lens = len(shown_run.reader.sources.layers) if shown_run.has_lens else 0
    return of_lens + sum(len(each.rows) * len(each.layers) for each in shown_run.maps.values())


def _guessed_sizes(shown_run: ShownRun) -> list[int]:
    """Underestimate each generation's size as JSON, to avoid the work of describing those that cannot fit."""
    run = shown_run.reader
    # A packed value has 2 bytes, which are 2.67 characters in base64.
    per_step = 20 + 2.67 * _values_a_step(shown_run) + 60 * shown_run.has_alternatives
    starts, stops = shown_steps(run, MOST_STEPS).bounds
    n_steps = (stops - starts)[np.searchsorted(run.table.prompts, shown_run.shuffled()[:_MOST_GENERATIONS])]
    return list(200 + (per_step * n_steps).astype(int))


def _described(shown_run: ShownRun, prompts: np.ndarray, units: Sequence[Unit]) -> dict[int, Json]:
    """Return all that the page's script shows about each of these generations, by the number of its prompt."""
    if not len(prompts):
        return {}
    run = shown_run.reader.narrowed(prompts)
    described = {entry["prompt"]: entry for entry in describe(shown_run, run, MOST_STEPS)}
    for prompt, labels in step_labels(run, shown_steps(run, MOST_STEPS)).items():
        described[prompt]["labels"] = labels
    if len(stepped := run.table.prompts[run.table.n_steps > 0]):
        starts, stops = shown_steps(run, MOST_STEPS).bounds
        n_values = len(stepped) * (stops.max() - starts.min()) * _values_a_step(shown_run)
        for part in np.array_split(stepped, min(len(stepped), 1 + n_values // _GRID_VALUES)):
            _add_step_values(shown_run, run.narrowed(part), units, described)
    return described


def _add_step_values(shown_run: ShownRun, run: RunReader, units: Sequence[Unit], described: dict[int, Json]) -> None:
    """Add the values of each generation's steps, from its step `start` on."""
    starts, stops = shown_steps(run, MOST_STEPS).bounds
    steps = range(starts.min(), stops.max())
    lazy = {kind: each.values(run, steps, each.layers) for kind, each in shown_run.maps.items()}
    if shown_run.has_lens:
        lazy["lens"] = step_values.lens_logits(run, steps).data
    (grids,), by_unit = dask.compute(lazy), step_values.unit_values(run, steps, units)
    for row, prompt in enumerate(run.table.prompts.tolist()):
        own = slice(starts[row] - steps.start, stops[row] - steps.start)
        described[prompt] |= {name: _packed(grid[row, own]) for name, grid in grids.items()}
        described[prompt] |= {"start": int(starts[row]), "units": [_packed(each) for each in by_unit[row, own].T]}
    if shown_run.has_alternatives:
        rows = run.sources.tiling.ordered(Selection(run.table.prompts, starts, stops).rows())
        # A prompt's rows are in the order of its steps.
        for prompt, listed in zip(rows.prompt.tolist(), step_values.alternatives(run, rows), strict=True):
            described[prompt].setdefault("alternatives", []).append(listed)


def _add_differences(
    shown_run: ShownRun, described: dict[int, Json], earlier: Iterable[tuple[ShownRun, list[Json]]]
) -> None:
    """Add how the texts differ from those of the earlier run with which they share the most steps."""
    if not gives_logits(shown_run.reader):
        return
    own, candidates = {(entry["origin"], entry["asked"]): prompt for prompt, entry in described.items()}, []
    for other, entries in earlier:
        found = ((entry["prompt"], own.get((entry["origin"], entry["asked"]))) for entry in entries)
        pairs = dict(sorted((theirs, ours) for theirs, ours in found if ours is not None))
        if pairs and gives_logits(other.reader):
            candidates.append(
                SharedSteps.of(other.reader, shown_run.reader, list(pairs), list(pairs.values()), MOST_STEPS)
            )
    shared = max(candidates, key=lambda each: each.counts.sum(), default=None)
    if shared is None or not shared.has_divergence:
        return
    rows, layers = shared.rows(), list(shared.streams)
    divergence, distances = shared.divergence(rows), shared.relative_distances(rows)
    for theirs, here in positions_by_key(rows.prompt).items():  # A prompt's rows are in the order of its steps.
        described[int(shared.runs.numbers_in_b.number[theirs])]["difference"] = {
            "from": shared.runs.a.full_name,
            "layers": layers,
            "kl": _packed(divergence[here]),
            "distance": _packed(distances[here]),
        }


def stored_scores(run: RunReader) -> list[Unit]:
    """Return the units of the derived sites that are narrow enough for a report to hold them whole."""
    narrow = (site for site in run.sources.step_features if site.n_features * len(site.layers) <= _MOST_SCORES)
    return [(site.name, layer, unit) for site in narrow for layer in site.layers for unit in range(site.n_features)]


def _packed(values: np.ndarray) -> tuple[float, str]:
    """Return a scale, and the values as 16-bit multiples of it in base64."""
    is_known = np.isfinite(values)
    scale = float(f"{np.abs(values[is_known]).max(initial=0) / (_FULL_SCALE - 4):.5g}") or 1.0
    packed = np.where(is_known, np.round(values / scale), _ABSENT).astype("<i2")
    return scale, base64.b64encode(packed.tobytes()).decode()
