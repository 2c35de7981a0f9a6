"""The analyses in a store's report. Each runs on a sample of bounded size, if the run has the sites for it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from stepstore.analysis.attribution.cwa import cwa
from stepstore.analysis.attribution.dla import dla
from stepstore.analysis.results.tidy import to_table
from stepstore.analysis.text.metrics import text_metrics
from stepstore.analysis.text.paired import compare_texts
from stepstore.errors import DamagedStoreError, StepstoreError
from stepstore.messages.progress import progress_bar
from stepstore.report.figures import plot_cwa, plot_cwa_map
from stepstore.report.overview import parents_of
from stepstore.report.rankings import influence_map, with_rankings
from stepstore.report.sections import Item, Section
from stepstore.report.shown import ShownRun
from stepstore.report.step_values import Unit
from stepstore.report.text_figures import plot_changes, plot_sweep
from stepstore.selection.endings import describe_cut_off
from stepstore.store.format.attributes import Json
from stepstore.store.reading.run import reader_of

_MOST_RUNS, _MOST_SWEEPS = 8, 24
_MOST_TARGETS = 40
_MOST_OUTCOMES = 6
_MOST_CHANGES = 60  # With more runs than this, the figure is illegible and only the table is shown.
_METRICS = {
    "words": "the length of a text",
    "mae": "how many words a text is off its requested length",
    "delta_cr": "how much more of its source a summary keeps than its reference does",
    "rouge_l": "the overlap with the reference",
    "cut_off": "the share of texts that did not end by themselves",
    "looping": "the share of texts that repeat themselves",
}
_COLUMNS = (
    "Each row has a metric's mean over the texts of a run, with its standard error in se. diff is the change from "
    "{first} on the same prompts, with a 95% interval from diff_low to diff_high. p is the chance of so large a change "
    "if the edit did nothing."
)


@dataclass(frozen=True)
class Findings:
    """The results of the analyses: finished sections, and what the page's script charts for each run."""

    sections: list[Section]
    probes: dict[ShownRun, Json] = field(default_factory=dict)
    units: dict[ShownRun, list[Unit]] = field(default_factory=dict)
    influences: dict[ShownRun, dict[str, Json]] = field(default_factory=dict)


def analyse(shown_runs: Sequence[ShownRun], sweeps: Sequence[Sequence[ShownRun]], progress: bool) -> Findings:
    recorded = [each for each in shown_runs if each.can_be_probed or each.maps]
    probed, found = recorded[:_MOST_RUNS], Findings([])
    has_one_model = len({each.reader.model_name for each in shown_runs}) == 1

    def name(shown_run: ShownRun) -> str:
        return shown_run.reader.name if has_one_model else shown_run.reader.full_name

    work = [
        (f"Length attribution (CWA): {name(each)}", _or_reason(_cwa(each), each))
        for each in probed
        if "dla" in each.maps
    ]
    work += [(f"Edits of {name(sweep[0])}", _or_reason(_sweep(sweep), sweep[0])) for sweep in sweeps[:_MOST_SWEEPS]]
    with progress_bar("Analysing", len(probed) + len(work), show=progress and bool(probed or work)) as advance:
        parents = parents_of(shown_runs)
        for shown_run in probed:
            if shown_run.can_be_probed:
                found.probes[shown_run] = scores = _or_error(partial(with_rankings, shown_run), shown_run)
                found.units[shown_run] = scores.pop("units", [])
            found.influences[shown_run] = {
                outcome: _or_error(partial(influence_map, shown_run, outcome), shown_run)
                for outcome in shown_run.outcomes(parents.get(shown_run))[:_MOST_OUTCOMES]
            }
            advance(1)
        for title, items in work:
            found.sections.append(Section(title, list(items)))
            advance(1)
    if len(recorded) > _MOST_RUNS or len(sweeps) > _MOST_SWEEPS:
        note = f"At most {_MOST_RUNS} runs and {_MOST_SWEEPS} sweeps are analysed; report on a model or run for others."
        found.sections.append(Section("Not analysed", [Item(note)]))
    return found


def figures(shown_run: ShownRun, sweep: Sequence[ShownRun]) -> list[Section]:
    """Return the sections of one run, and of the runs of its sweep that have the same prompts so far."""
    sections = []
    if "dla" in shown_run.maps:
        sections.append(Section("Length attribution (CWA)", list(_or_reason(_cwa(shown_run), shown_run))))
    alike = [each for each in sweep if np.array_equal(each.reader.table.prompts, sweep[0].reader.table.prompts)]
    if len(alike) > 1:
        sections.append(Section(f"Edits of {sweep[0].reader.name}", list(_or_reason(_sweep(alike), shown_run))))
    note = "This run has neither the sites of DLA, nor finished runs that differ from it only in their edits."
    return sections or [Section("No figures", [Item(note)])]


def _or_error(answer: Callable[[], Json], shown_run: ShownRun) -> Json:
    """Return an answer for the page's script, or else the reason why the analysis was refused."""
    try:
        return answer()
    except DamagedStoreError:
        raise
    except StepstoreError as error:
        return {"error": _reason(error, shown_run)}


def _or_reason(items: Iterator[Item], shown_run: ShownRun) -> Iterator[Item]:
    """Yield a section's items. If an analysis is refused, end the section with a note that says why."""
    try:
        yield from items
    except DamagedStoreError:
        raise
    except StepstoreError as error:
        yield Item(_reason(error, shown_run))


def _reason(error: StepstoreError, shown_run: ShownRun) -> str:
    """Word a refusal for the page, which may be passed on, and so must not show where the store is."""
    folder = shown_run.reader.folder
    store = str(folder).rpartition(shown_run.reader.full_name)[0]
    return f"Left out: {error.args[0].replace(store, '')}"


def _cwa(shown_run: ShownRun) -> Iterator[Item]:
    if (target := shown_run.target) is None:
        raise StepstoreError("CWA needs each prompt's requested length; name its column as the report's target.")
    run, sample_note = shown_run.bounded_sample()
    shape = shown_run.maps["dla"]
    attribution = dla(run, heads=shape.has_heads, layers=shape.layers).compute()
    overall = partial(cwa, attribution, target=target, steps=shown_run.measured, allow_cut_off=True)
    caption = (
        f"Cumulative weighted attribution (CWA) against {target}, with 95% intervals. It is the mean of what a "
        "component adds to each token's logit, counted as positive while the text is within its requested length, "
        f"and as negative after that or for an early end. {sample_note} {describe_cut_off(reader_of(run).table)}"
    ).strip()
    yield Item.of_figure(caption, plot_cwa(overall(by=[])))
    if shape.has_heads:
        yield Item.of_figure(
            "CWA by layer and head. Red heads help to keep the length, and blue ones work against it.",
            plot_cwa_map(overall(by=[], heads=True)),
        )
    if (n_targets := len(np.unique(reader_of(run).table.column(target)))) > _MOST_TARGETS:
        raise StepstoreError(f"the map by {target}, which has over {_MOST_TARGETS} values.")
    if n_targets > 1:
        yield Item.of_figure(f"CWA by layer and {target}.", plot_cwa_map(overall(by=target), across=target))


def _sweep(sweep: Sequence[ShownRun]) -> Iterator[Item]:
    first, sample_note = sweep[0].bounded_sample()
    runs = [shown_run.sample(len(first)) for shown_run in sweep]
    measure = partial(
        text_metrics,
        source=None,
        reference=None,
        target=sweep[0].target,
        judge=None,
        steps=sweep[0].measured,
        allow_cut_off=True,
    )
    scores = compare_texts(runs, measure, first, resamples=2000, allow_cut_off=True)
    metrics = [name for name in _METRICS if name in scores["metric"]]
    if scores["factor"].notnull().any():
        yield Item.of_figure(f"By factor, with standard errors. {sample_note}", plot_sweep(scores, metrics=metrics))
    caption = f"The change in length from {first.name}, with 95% intervals. {sample_note}"
    if len(runs) <= _MOST_CHANGES:
        yield Item.of_figure(caption, plot_changes(scores.isel(run=slice(1, None))))
    table = to_table(scores.sel(metric=metrics)).drop(columns=["model", "factor"])
    meanings = "; ".join(f"{name} is {_METRICS[name]}" for name in metrics)
    yield Item.of_table("Every run and metric.", table, f"{_COLUMNS.format(first=first.name)} The metric {meanings}.")
