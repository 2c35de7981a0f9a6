"""The analyses in a store's report. Each runs on a sample of bounded size, if the run has the sites for it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from stepstore.analysis.attribution.cwa import cwa
from stepstore.analysis.attribution.dla import dla
from stepstore.analysis.common.padding import trimmed
from stepstore.analysis.probes.probe import probe
from stepstore.analysis.probes.units import units
from stepstore.analysis.results.tidy import to_table
from stepstore.analysis.text.metrics import text_metrics
from stepstore.analysis.text.paired import compare_texts
from stepstore.errors import DamagedStoreError, StepstoreError
from stepstore.progress import progress_bar
from stepstore.report.figures import plot_cwa, plot_cwa_map
from stepstore.report.probe_figures import plot_probe, plot_units
from stepstore.report.sections import Item, Section
from stepstore.report.shown import ShownRun
from stepstore.report.text_figures import plot_changes, plot_sweep
from stepstore.sites import ATTN_OUT
from stepstore.store.reading.run import Run, reader_of

_MOST_RUNS, _MOST_SWEEPS = 8, 24
_GRID_STEPS = 16_384  # A sample's number of prompts is this divided by the longest generation, and at least 16.
# A ridge probe's cost grows with the cube of the width, so wide models are probed at fewer layers.
_NARROW, _LAYERS_IF_WIDE = 1024, 6
_MOST_TARGETS = 40
_MOST_CHANGES = 60  # With more runs than this, the figure is illegible and only the table is shown.


def analyse(shown_runs: Sequence[ShownRun], sweeps: Sequence[Sequence[ShownRun]], progress: bool) -> list[Section]:
    recorded = sorted((each for each in shown_runs if each.reader.sites), key=lambda each: each.is_edited)
    work: list[tuple[str, Callable[[], Iterator[Item]]]] = []
    for shown_run in recorded[:_MOST_RUNS]:
        work.append((f"Probes and units: {shown_run.reader.full_name}", partial(_probes, shown_run)))
        if shown_run.has_dla:
            work.append((f"CWA: {shown_run.reader.full_name}", partial(_cwa, shown_run)))
    work += [(f"Edits of {sweep[0].reader.full_name}", partial(_sweep, sweep)) for sweep in sweeps[:_MOST_SWEEPS]]
    sections = []
    with progress_bar("Analysing", len(work), show=progress and bool(work)) as advance:
        for title, items in work:
            sections.append(Section(title, list(_or_reason(items()))))
            advance(1)
    if len(recorded) > _MOST_RUNS or len(sweeps) > _MOST_SWEEPS:
        note = f"At most {_MOST_RUNS} runs and {_MOST_SWEEPS} sweeps are analysed; report on a model or run for others."
        sections.append(Section("Not analysed", [Item(note)]))
    return sections


def _or_reason(items: Iterator[Item]) -> Iterator[Item]:
    """Yield a section's items. If an analysis is refused, end the section with a note that says why."""
    try:
        yield from items
    except DamagedStoreError:
        raise
    except StepstoreError as error:
        yield Item(f"Left out: {error.args[0]}")


def _sample(shown_run: ShownRun) -> tuple[Run, str]:
    """Return a sample of a run's prompts, and a sentence for captions that says how large it is."""
    run = shown_run.sample(max(16, _GRID_STEPS // max(1, shown_run.reader.n_steps.max())))
    total = len(shown_run.reader.prompts)
    part = " Lengths are those of the answers." if shown_run.measured else ""
    return run, f"From {'all' if len(run) == total else f'a random {len(run):,} of'} {total:,} generations.{part}"


def _probes(shown_run: ShownRun) -> Iterator[Item]:
    (run, sample_note), reader = _sample(shown_run), shown_run.reader
    layers = reader.layers
    if reader.model.width > _NARROW:
        layers = sorted({*layers[:2], *np.quantile(layers, np.linspace(0, 1, _LAYERS_IF_WIDE), method="nearest")})
    scores = trimmed(probe(run, layers=layers)).compute()
    yield Item.of_figure(f"How well each site and layer tells the step. {sample_note}", plot_probe(scores))
    best = to_table(scores).nlargest(1, "r2")
    places = {(site, int(layer)): "where the probe is best" for site, layer in best[["site", "layer"]].to_numpy()}
    if ATTN_OUT in reader.sites and 1 in reader.layers:
        places = {(ATTN_OUT.name, 1): "where Moon et al. found length units"} | places
    for (site, layer), why in places.items():
        ranking = units(run, site=site, layer=layer).compute()
        caption = f"The best units of {site} in layer {layer}, {why}. Bands hold the middle 80% of prompts."
        yield Item.of_figure(caption, plot_units(ranking, run))
        yield Item.of_table("The ten best, with 95% intervals.", to_table(ranking).drop(columns="model").head(10))


def _cwa(shown_run: ShownRun) -> Iterator[Item]:
    if (target := shown_run.target) is None:
        raise StepstoreError("CWA needs each prompt's requested length; name its column in --target.")
    run, sample_note = _sample(shown_run)
    attribution = trimmed(dla(run, heads=shown_run.has_heads, layers=shown_run.reader.layers)).compute()
    overall = partial(cwa, attribution, target=target, steps=shown_run.measured)
    yield Item.of_figure(f"CWA against {target}, with 95% intervals. {sample_note}", plot_cwa(overall(by=[])))
    if shown_run.has_heads:
        yield Item.of_figure("CWA by layer and head.", plot_cwa_map(overall(by=[], heads=True)))
    if (n_targets := len(np.unique(reader_of(run).column(target)))) > _MOST_TARGETS:
        raise StepstoreError(f"the map by {target}, which has over {_MOST_TARGETS} values.")
    if n_targets > 1:
        yield Item.of_figure(f"CWA by layer and {target}.", plot_cwa_map(overall(by=target), across=target))


def _sweep(sweep: Sequence[ShownRun]) -> Iterator[Item]:
    first, sample_note = _sample(sweep[0])
    runs = [shown_run.sample(len(first)) for shown_run in sweep]
    measure = partial(
        text_metrics, source=None, reference=None, target=sweep[0].target, judge=None, steps=sweep[0].measured
    )
    scores = compare_texts(runs, measure, first, resamples=2000)
    metrics = [
        name for name in ("words", "mae", "delta_cr", "rouge_l", "cut_off", "looping") if name in scores["metric"]
    ]
    if scores["factor"].notnull().any():
        yield Item.of_figure(f"By factor, with standard errors. {sample_note}", plot_sweep(scores, metrics=metrics))
    caption = f"The change in length from {first.name}, with 95% intervals. {sample_note}"
    if len(runs) <= _MOST_CHANGES:
        yield Item.of_figure(caption, plot_changes(scores.isel(run=slice(1, None))))
    yield Item.of_table("Every run and metric.", to_table(scores.sel(metric=metrics)).drop(columns=["model", "factor"]))
