"""The answers to the page's questions about one run. A report answers the same ones from the data inside it."""

import threading
from dataclasses import dataclass

import numpy as np

from stepstore.analysis.attribution.lens import scan_vocabulary
from stepstore.analysis.most_active import texts_of
from stepstore.analysis.patterns import attention
from stepstore.arguments.checks import require_choice
from stepstore.errors import StepstoreError
from stepstore.explorer.jobs import computed, report_progress
from stepstore.explorer.library import Library
from stepstore.explorer.search import counterpart, listed_texts
from stepstore.machine.capacity import usable_cores
from stepstore.reducing.extremes import Found, Rule, Strongest
from stepstore.reducing.loop import feed, merged
from stepstore.reducing.resources import task_resources
from stepstore.report import analyses, rankings, step_values
from stepstore.report.columns import step_labels
from stepstore.report.component_maps import ComponentMap
from stepstore.report.differences import SharedSteps
from stepstore.report.generations import describe, shown_steps, steps_of_one
from stepstore.report.sections import plain_numbers
from stepstore.report.shown import ShownRun
from stepstore.report.spelling import around, token_names
from stepstore.report.template import render_sections
from stepstore.selection.rows import Rows, TiledRows, positions_by_key
from stepstore.selection.steps import NEVER
from stepstore.store.folders.cache import cache
from stepstore.store.format.attributes import Json
from stepstore.store.format.sites import RESID_POST
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import Run
from stepstore.store.reading.sources import fetched_together

_MOST_STEPS = 1 << 17
_RANKED, _EXAMPLES, _ATTENDED, _FEATURES = 10, 20, 3, 8
_COMPARED_CHARACTERS, _DIVERGENCE_ROWS = 4000, 1024
_PART_VALUES = 1 << 26
_STEPS_AT_ONCE = 32  # Neighbouring steps need the same weights and mostly the same chunks, so their maps are kept.
_drawing = threading.Lock()  # matplotlib's style is set for the whole process.


@dataclass(frozen=True)
class Answers:
    """Each public method answers the question of its name. Its parameters are those of the request."""

    library: Library
    shown_run: ShownRun

    def _one(self, prompt: int) -> RunReader:
        if prompt not in (run := self.shown_run.reader).table.prompts:
            raise StepstoreError(f"{run.full_name} has no prompt {prompt} so far; choose one from the list.")
        return run.narrowed(np.array([prompt]))

    def _steps(self, run: RunReader, *sites: str) -> range:
        return steps_of_one(run, _MOST_STEPS, *sites)

    def _row(self, run: RunReader, step: int) -> TiledRows:
        if step not in self._steps(run):
            raise StepstoreError(
                f"Step {step} was not recorded in {run.full_name}; for the prompt, use `Recording(prompt_steps='all')`."
            )
        return run.rows(step)

    def _check_unit(self, site: str, layer: int, unit: int) -> int:
        """Return the number of units in the layer."""
        run = self.shown_run.reader
        if not 0 <= unit < (width := run.sources.pick(site, layer).width):
            raise StepstoreError(f"{site} has no unit {unit}; use 0 to {width - 1}.")
        return width

    def generation(self, prompt: int) -> Json:
        return next(describe(self.shown_run, self._one(prompt), _MOST_STEPS))

    def unit(self, prompt: int, site: str, layer: int, unit: int) -> Json:
        """Give a unit's value at each step, from the step `start` on."""
        self._check_unit(site, layer, unit)
        steps = self._steps(run := self._one(prompt), site)
        values = step_values.unit_values(run, steps, [(site, layer, unit)]).ravel()
        return {"start": steps.start, "values": plain_numbers(values)}

    def labels(self, prompt: int) -> Json:
        run = self._one(prompt)
        return step_labels(run, shown_steps(run, _MOST_STEPS))[prompt]

    def features(self, prompt: int, step: int) -> list[Json]:
        """Give for each derived site and layer the features that are largest at a step."""
        row, listed = self._row(run := self._one(prompt), step), []
        for site in run.sources.step_features:
            for layer in run.sources.pick_site_layers(site, None):
                (values,) = run.sources.of_site(site, layer).read(row)
                units = np.argsort(-np.abs(values), kind="stable")[:_FEATURES]
                if len(values) > _FEATURES:
                    units = units[values[units] != 0]
                largest = zip(units.tolist(), plain_numbers(values[units]), strict=True)
                listed.append({"site": site.name, "layer": layer, "largest": list(largest)})
        return listed

    def _map(self, kind: str) -> ComponentMap:
        require_choice("map", kind, self.shown_run.maps)
        return self.shown_run.maps[kind]

    def component(self, prompt: int, kind: str, layer: int, row: int) -> Json:
        """Give one cell of a map at each step."""
        require_choice("row of the map", row, range(len(self._map(kind).rows)))
        require_choice("layer of the map", layer, self._map(kind).layers)
        steps = self._steps(run := self._one(prompt))
        values = self._map(kind).values(run, steps, [layer])[0, :, 0, row]
        return {"start": steps.start, "values": plain_numbers(computed(values))}

    def total(self, prompt: int, kind: str, part: str) -> Json:
        """Give the sum of a map's attention or of its MLPs at each step."""
        steps, shape = self._steps(run := self._one(prompt)), self._map(kind)
        grid = shape.values(run, steps, shape.layers, only_mlp=part == "MLP")[0]
        values = np.nansum(grid if part == "MLP" else grid[..., :-1], axis=(1, 2))
        return {"start": steps.start, "values": plain_numbers(computed(values))}

    def map(self, prompt: int, kind: str, step: int) -> list[list[float | None]]:
        """Give a step's map by layer and row."""
        self._row(run := self._one(prompt), step)
        recorded, first, shape = self._steps(run), step - step % _STEPS_AT_ONCE, self._map(kind)
        steps = range(max(first, recorded.start), min(first + _STEPS_AT_ONCE, recorded.stop))

        def work_out() -> np.ndarray:
            return np.asarray(computed(shape.values(run, steps, shape.layers))[0])

        grid = cache.remembered((run.cache_key, "map", kind, prompt, steps), work_out, lambda grid: grid.nbytes)
        return [plain_numbers(layer) for layer in grid[step - steps.start]]

    def alternatives(self, prompt: int, step: int) -> list[tuple[str, float | None, bool]]:
        row = self._row(run := self._one(prompt), step)
        return next(step_values.alternatives(run, row)) if self.shown_run.has_alternatives else []

    def lens(self, prompt: int, step: int) -> Json:
        """Give for each layer the chosen token's logit and probability, and the likeliest token with its own."""
        row = self._row(run := self._one(prompt), step)
        run.sources.require(RESID_POST)
        sources, weights = [run.sources.of_site(RESID_POST, layer) for layer in run.sources.layers], run.weights
        with fetched_together(sources, row):
            stream = weights.normalised(np.vstack([source.read(row) for source in sources]))
        logit = weights.unembedding(run.table.read_at("token", row))(stream)[:, 0]
        with task_resources(usable_cores(), 0):  # The other answers about this step need the other cores.
            total, best, best_token = scan_vocabulary(run, stream, report_progress)
        return {
            "logit": plain_numbers(logit, 2),
            "p": plain_numbers(np.exp(logit - total), 4),
            "top": token_names(run, best_token.astype(int).tolist()),
            "topP": plain_numbers(np.exp(best - total), 4),
        }

    def _weights(self, prompt: int, step: int, layer: int) -> tuple[np.ndarray, int]:
        """Return a step's attention by (head, position), and the step that chose the token at position 0."""
        self._row(run := self._one(prompt), step)
        weights = computed(attention(Run(run), layers=[layer], steps=slice(step, step + 1))["value"].data)
        return weights[0, 0, 0], -int(run.table.read("n_input")[0])

    def attended(self, prompt: int, step: int, layer: int) -> list[list[tuple[int, float | None]]]:
        """List for each head of a layer the tokens that it attends to most, each by the step that chose it."""
        weights, first = self._weights(prompt, step, layer)
        tops = np.argsort(-weights, axis=1, kind="stable")[:, :_ATTENDED]
        return [
            list(zip((first + top).tolist(), plain_numbers(own[top]), strict=True))
            for own, top in zip(weights, tops, strict=True)
        ]

    def pattern(self, prompt: int, step: int, layer: int, head: int) -> Json:
        weights, first = self._weights(prompt, step, layer)
        require_choice("head", head, range(len(weights)))
        return {"start": first, "values": plain_numbers(weights[head])}

    def examples(self, site: str, layer: int, unit: int, sign: str, steps: str) -> Json:
        """Find the texts of the whole run in which a unit is highest or lowest, each with its step there."""
        run, width = self.shown_run.reader, self._check_unit(site, layer, unit)
        selection = shown_steps(run, _MOST_STEPS, site)
        if steps != "all":
            selection = selection.within(0, NEVER)
        # The run is read a part at a time, to show progress and to list few rows at once.
        part_of_prompt = (selection.stops - selection.starts).cumsum() * width // _PART_VALUES
        rule = Rule(_EXAMPLES, "negative" if sign == "lowest" else "positive", -np.inf, one_of_each_text=True)
        reducers, parts = [], positions_by_key(part_of_prompt).values()
        for done, part in enumerate(parts):
            report_progress(done / len(parts))
            if len(rows := run.sources.tiling.ordered(selection[part].rows())):
                reducers.append(Strongest(rule, rows, 1))
                feed(reducers[-1:], [run.sources.pick(site, layer)], rows, np.array([unit]))
        return {"items": _examples(run, merged(reducers)) if reducers else [], "among": len(run.table)}

    def probes(self) -> Json:
        return rankings.probe_scores(self.shown_run, computed)

    def ranking(self, site: str, layer: int) -> list[Json]:
        return rankings.best_units(self.shown_run, site, layer, _RANKED)

    def influence(self, outcome: str) -> Json:
        return rankings.influence_map(self.shown_run, outcome, computed)

    def figures(self) -> str:
        """Give the report's figures and tables of this run and its sweep, as HTML."""
        with _drawing:
            return render_sections(analyses.figures(self.shown_run, self.library.sweep_of(self.shown_run)))

    def counterparts(self, prompt: int, other: str) -> list[Json]:
        """List the texts that have the same prompt as this one: that of the run `other`, or else those of all runs."""
        own, listed = self._one(prompt), []
        runs = self.library.named_or_all(other)
        for done, run in enumerate(each.reader for each in runs):
            report_progress(done / len(runs))
            if (found := counterpart(own, run)) is not None:
                theirs = run.narrowed(np.array([found]))
                (text,) = listed_texts(theirs, _COMPARED_CHARACTERS)
                origin = theirs.table.original_prompts().item()
                listed.append(text | {"reason": theirs.table.read("finish_reason")[0], "origin": origin})
        return listed

    def _shared(self, prompt: int, other: str, partner: int) -> SharedSteps:
        theirs = Answers(self.library, self.library[other])._one(partner)
        return SharedSteps.of(self._one(prompt), theirs, [prompt], [partner], _MOST_STEPS)

    def divergence(self, prompt: int, other: str, partner: int) -> Json | None:
        """Give the KL divergence from this text to the text `partner` of another run, for as long as they share ids."""
        if not (shared := self._shared(prompt, other, partner)).has_divergence:
            return None
        rows, values = shared.rows(), []
        for batch in rows.batches(_DIVERGENCE_ROWS):
            report_progress(batch.start / len(rows))
            values += plain_numbers(shared.divergence(rows[batch]))
        return {"from": self.shown_run.reader.full_name, "start": 0, "values": values}

    def distance(self, prompt: int, other: str, partner: int, step: int) -> Json:
        """Give the relative distance of the two runs' streams at a step, by layer."""
        shared = self._shared(prompt, other, partner)
        require_choice("shared step", step, range(shared.counts[0]))
        return {
            "layers": list(shared.streams),
            "values": plain_numbers(shared.relative_distances(shared.rows(step, 1))[0]),
        }


def _examples(run: RunReader, found: Found) -> list[Json]:
    rows, items = Rows.of_keys(found.row), {}
    for (place,), ids, (chosen_at,) in texts_of(run.table, rows):
        shown = {"prompt": int(rows.prompt[place]), "step": int(rows.step[place]), "value": float(found.value[place])}
        items[place] = shown | {"around": around(run, ids.tolist(), chosen_at - 1)}
    return [items[place] for place in sorted(items)]
