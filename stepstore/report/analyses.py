"""The sections of a store's report: whatever analyses its runs allow, on a bounded sample."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import xarray as xr

from stepstore.analyze.attribution import dla
from stepstore.analyze.metrics import text_metrics
from stepstore.analyze.paired import compare_texts
from stepstore.analyze.probes import probe
from stepstore.analyze.ranking import units
from stepstore.analyze.tidy import to_table
from stepstore.analyze.weighted import cwa
from stepstore.errors import DamagedStoreError, StepstoreError
from stepstore.progress import progress_bar
from stepstore.report.figures import plot_cwa, plot_cwa_map, plot_probe, plot_units
from stepstore.report.sections import Item, Section
from stepstore.report.subjects import Subject
from stepstore.report.text_figures import plot_changes, plot_sweep
from stepstore.store.run import Run, reader_of

_MOST_RUNS, _MOST_SWEEPS = 8, 24
_GRID_STEPS = 16_384  # prompts times the token limit
_NARROW, _LAYERS_IF_WIDE = 1024, 6  # a ridge probe's cost grows with the cube of the width
_MOST_TARGETS = 40


def analyse(subjects: Sequence[Subject], sweeps: Sequence[Sequence[Subject]], progress: bool) -> list[Section]:
    recorded = sorted((each for each in subjects if each.reader.sites), key=lambda each: each.is_edited)
    work: list[tuple[str, Callable[[], Iterator[Item]]]] = []
    for subject in recorded[:_MOST_RUNS]:
        work.append((f"Probes and units: {subject.reader.full_name}", partial(_probes, subject)))
        if subject.has_dla:
            work.append((f"CWA: {subject.reader.full_name}", partial(_cwa, subject)))
    work += [(f"Edits of {group[0].reader.full_name}", partial(_sweep, group)) for group in sweeps[:_MOST_SWEEPS]]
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
    try:
        yield from items
    except DamagedStoreError:
        raise
    except StepstoreError as error:
        yield Item(f"Left out: {error}")


def _sample(subject: Subject) -> tuple[Run, str]:
    run = subject.sample(max(16, _GRID_STEPS // subject.reader.settings["max_new_tokens"]))
    total = len(subject.reader.prompts)
    return run, f"From {'all' if len(run) == total else f'a random {len(run):,} of'} {total:,} generations."


def _probes(subject: Subject) -> Iterator[Item]:
    (run, source), reader = _sample(subject), subject.reader
    layers = reader.layers
    if reader.model["width"] > _NARROW:
        layers = sorted({*layers[:2], *np.quantile(layers, np.linspace(0, 1, _LAYERS_IF_WIDE), method="nearest")})
    scores = probe(run, layers=layers).compute()
    yield Item.of_figure(f"How well each site and layer tells the step. {source}", plot_probe(scores))
    best = to_table(scores).nlargest(1, "r2")
    places = {(site, int(layer)): "where the probe is best" for site, layer in best[["site", "layer"]].to_numpy()}
    if "attn_out" in reader.sites and 1 in reader.layers:
        places = {("attn_out", 1): "where Moon et al. found length units"} | places
    for (site, layer), why in places.items():
        ranking = units(run, site=site, layer=layer).compute()
        caption = f"The units of {site} in layer {layer}, {why}: the mean by step and the middle 80% of the best."
        yield Item.of_figure(caption, plot_units(ranking, run))
        yield Item.of_table("The ten best, with 95% intervals.", to_table(ranking).drop(columns="model").head(10))


def _cwa(subject: Subject) -> Iterator[Item]:
    if (target := subject.target) is None:
        raise StepstoreError("CWA needs each prompt's requested length; name its column in --target.")
    run, source = _sample(subject)
    attribution = dla(run, heads=subject.has_heads, layers=subject.reader.layers).compute()
    overall = partial(cwa, attribution, target=target)
    yield Item.of_figure(f"CWA against {target}, with 95% intervals. {source}", plot_cwa(overall(by=[])))
    if subject.has_heads:
        yield Item.of_figure("CWA by layer and head.", plot_cwa_map(overall(by=[], heads=True)))
    if 1 < len(np.unique(reader_of(run).column(target))) <= _MOST_TARGETS:
        by_target: xr.Dataset = overall(by=target)
        yield Item.of_figure(
            f"CWA by layer and {target}.", plot_cwa_map(by_target, across=str(by_target["mlp"].dims[0]))
        )


def _sweep(group: Sequence[Subject]) -> Iterator[Item]:
    first, source = _sample(group[0])
    runs = [subject.sample(len(first)) for subject in group]
    measure = partial(text_metrics, source=None, reference=None, target=group[0].target, judge=None)
    scores = compare_texts(runs, measure, first, resamples=2000)
    metrics = [
        name for name in ("words", "mae", "delta_cr", "rouge_l", "cut_off", "looping") if name in scores["metric"]
    ]
    if scores["factor"].notnull().any():
        yield Item.of_figure(f"By factor, with standard errors. {source}", plot_sweep(scores, metrics=metrics))
    caption = f"The change in length from {first.name}, with 95% intervals. {source}"
    yield Item.of_figure(caption, plot_changes(scores.isel(run=slice(1, 61))))
    yield Item.of_table("Every metric.", to_table(scores.sel(metric=metrics)).drop(columns=["model", "factor"]))
