"""Writing the report, which is one HTML page that needs no other file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stepstore.analysis.results.outputs import check_output
from stepstore.errors import DamagedStoreError, StepstoreError
from stepstore.report.analyses import Findings, analyse
from stepstore.report.columns import quantity_columns
from stepstore.report.embedding import sample_generations, stored_scores
from stepstore.report.overview import overview
from stepstore.report.sections import Item, Section
from stepstore.report.shown import comparable, in_page_order, with_targets
from stepstore.report.study import without_study
from stepstore.report.template import render_page, render_sections, title_of
from stepstore.selection.values import as_list
from stepstore.store.folders.drafts import draft_path
from stepstore.store.folders.locations import Location
from stepstore.store.format import catalog, records
from stepstore.store.format.attributes import Json
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import Run, RunLike, open_run, reader_of, run_if_joined

MAX_BYTES = 19_500_000
_SECTIONS_FRACTION = 0.6


def write_report(
    source: RunLike,
    out: Location,
    *,
    target: str | None = None,
    where: Sequence[str] = (),
    partial: bool = False,
    progress: bool = True,
) -> Path:
    """Write one HTML page about stored runs. It is under 20 MB, and works offline.

    Args:
        source: A store, a model's folder in it, one run, or a study's folder.
        out: The `.html` file to write.
        target: The column of requested lengths in words, for CWA. The default is `n` or `keep`, if there is one.
        where: Conditions on the prompts, as for `Run.where`. They do not change a study's own figures.
        partial: Include the committed prompts of unfinished runs.
        progress: Whether to show progress bars.

    Returns:
        The path of the page.

    Examples:
        >>> ss.write_report("store", "report.html").stat().st_size < 20_000_000
        True
    """
    path = check_output(out, (".html", ".htm"))
    source, study = without_study(run_if_joined(source, partial))
    readers, notes = _open_runs(source, partial)
    for run in (run for run in readers if not run.table.is_whole):
        notes.append(f"Only {len(run.table):,} of the {run.table.n_planned:,} prompts of {run.full_name} are used.")
    if bare := ", ".join(run.full_name for run in readers if run.lacks_weights):
        notes.append(f"Attribution and alternative tokens are left out for runs exported without weights: {bare}.")
    if where:
        readers = _selected(readers, as_list(where), notes)
    shown_runs = in_page_order(with_targets(readers, target))
    sweeps = comparable(shown_runs)
    found = Findings(study.sections) if study else analyse(shown_runs, sweeps, progress)
    place = source.name if isinstance(source, Run) else catalog.locate(source).name
    title, sections = study.title if study else title_of(place, shown_runs), _fitting(found.sections)
    data = overview(shown_runs, sweeps, notes)
    units = {each: [*found.units.get(each, []), *stored_scores(each.reader)] for each in shown_runs}
    for entry, shown_run in zip(data["runs"], shown_runs, strict=True):
        entry |= {
            "quantities": quantity_columns(shown_run.reader),
            "probes": found.probes.get(shown_run),
            "influences": found.influences.get(shown_run, {}),
            "units": units[shown_run],
            "hasAttention": False,
        }

    def render(generations: Sequence[list[Json]]) -> bytes:
        for entry, own in zip(data["runs"], generations, strict=True):
            entry["generations"] = own
        return render_page(title, sections, is_study=study is not None, data=data)

    # Rendering without generations shows the room left for them.
    if (budget := MAX_BYTES - len(render([[] for _ in shown_runs]))) < 0:
        raise StepstoreError(f"{len(shown_runs):,} runs do not fit one page; report on one model or run.")
    html = render(sample_generations(shown_runs, units, budget, progress))
    with draft_path(path) as draft:
        draft.write_bytes(html)
    return path


def _open_runs(source: RunLike, partial: bool) -> tuple[list[RunReader], list[str]]:
    """Open the runs at a path. Also return a note about the unfinished ones that are left out."""
    if isinstance(source, Run):
        return [reader_of(source)], []
    if records.kind_of(catalog.locate(source)) == "run":
        return [reader_of(open_run(source, partial=partial))], []
    found = [RunReader.open(folder) for folder in catalog.find_runs(catalog.locate(source))]
    usable = [run for run in found if run.table.is_whole or (partial and len(run.table))]
    if not usable:
        raise StepstoreError(f"{source} has no finished run; resume one, or pass `partial=True`.")
    left_out = ", ".join(run.full_name for run in found if run not in usable)
    return usable, [f"Unfinished runs are left out: {left_out}."] if left_out else []


def _selected(runs: list[RunReader], where: Sequence[str], notes: list[str]) -> list[RunReader]:
    """Apply conditions to each run. Leave out runs without the column or a matching prompt. If none is left, raise."""
    kept, refusals = [], []
    for run in runs:
        try:
            kept.append(reader_of(Run(run).where(*where)))
        except DamagedStoreError:
            raise
        except StepstoreError as error:
            refusals.append(error)
    if not kept:
        raise refusals[0]
    notes.append(f"Only prompts with {' and '.join(where)} are used, from {len(kept)} of {len(runs)} runs.")
    return kept


def _fitting(sections: Sequence[Section]) -> list[Section]:
    """Replace the items that would leave too little room for the generations by their captions."""
    room, kept = _SECTIONS_FRACTION * MAX_BYTES, []
    for section in sections:
        items = []
        for item in section.items:
            size = len(render_sections([Section("", [item])]).encode())
            items.append(item if size <= room else Item(f"Left out for size: {item.caption}"))
            room -= size if size <= room else 0
        kept.append(replace(section, items=items))
    return kept
