"""Writing the report, which is one HTML page that needs no other file."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2

from stepstore.analysis.results.outputs import check_output
from stepstore.errors import DamagedStoreError, StepstoreError
from stepstore.report.analyses import analyse
from stepstore.report.generations import MOST_STEPS, as_json, map_rows, sample_generations
from stepstore.report.sections import Item, Section
from stepstore.report.shown import ShownRun, comparable, facts, with_targets
from stepstore.report.study import MANIFEST, read_study
from stepstore.store.folders.drafts import draft_path
from stepstore.store.folders.locations import Location
from stepstore.store.format import catalog, records
from stepstore.store.format.attributes import Json
from stepstore.store.format.group import open_group
from stepstore.store.reading.reader import RunReader
from stepstore.store.reading.run import Run, RunLike, open_run, reader_of
from stepstore.values import as_list

MAX_BYTES = 19_500_000
_SECTIONS_FRACTION = 0.6
_ASSETS = Path(__file__).with_name("assets")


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
    study = None if isinstance(source, Run) else Path(source).expanduser()
    if study is not None and (study / MANIFEST).is_file():
        (title, sections), source = read_study(study), study / "store"
    else:
        title, sections = source.name if isinstance(source, Run) else catalog.locate(source).name, None
    readers, notes = _open_runs(source, partial)
    for run in (run for run in readers if not run.is_whole):
        notes.append(f"Only {len(run.prompts):,} of the {len(run.committed):,} prompts of {run.full_name} are used.")
    if bare := ", ".join(run.full_name for run in readers if run.lacks_weights):
        notes.append(f"Attribution and alternative tokens are left out for runs exported with --no-weights: {bare}.")
    if where:
        readers = _selected(readers, as_list(where), notes)
    shown_runs = with_targets(readers, target)
    sweeps = comparable(shown_runs)
    page = _Page(title, shown_runs, sweeps, notes, is_study=sections is not None)
    page.add(analyse(shown_runs, sweeps, progress) if sections is None else sections)

    # Rendering without generations shows the room left for them. A few bytes are kept for counts that gain digits.
    budget = MAX_BYTES - len(page.render([[] for _ in shown_runs])) - 10 * len(shown_runs)
    if budget < 0:
        raise StepstoreError(f"{len(shown_runs):,} runs do not fit one page; report on one model or run.")
    baselines = {shown_run: first for first, *others in sweeps for shown_run in others}
    html = page.render(sample_generations(shown_runs, baselines, budget, progress))
    with draft_path(path) as draft:
        draft.write_bytes(html)
    return path


def _open_runs(source: RunLike, partial: bool) -> tuple[list[RunReader], list[str]]:
    """Open the runs at a path. Also return a note about the unfinished ones that are left out."""
    if isinstance(source, Run):
        return [reader_of(source)], []
    if records.kind_of(catalog.locate(source)) == "run":
        return [reader_of(open_run(source, partial=partial))], []
    found = [RunReader(open_group(folder)) for folder in catalog.find_runs(catalog.locate(source))]
    usable = [run for run in found if run.is_whole or (partial and len(run.prompts))]
    if not usable:
        raise StepstoreError(f"{source} has no finished run; resume one, or pass --partial.")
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


class _Page:
    """The page's template, with all its contents but the generations."""

    def __init__(
        self, title: str, shown_runs: list[ShownRun], sweeps: list[list[ShownRun]], notes: list[str], *, is_study: bool
    ) -> None:
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_ASSETS), autoescape=True, trim_blocks=True, lstrip_blocks=True
        )
        self._template = environment.get_template("page.html")
        self._render_item = environment.get_template("item.html").render
        self._runs, self._sections = shown_runs, list[Section]()
        self._sweeps = [[shown_runs.index(shown_run) for shown_run in sweep] for sweep in sweeps]
        script = (_ASSETS / "page.js").read_text("utf-8")
        self._fixed: dict[str, Any] = {
            "title": title,
            "notes": notes,
            "is_study": is_study,
            "has_sweeps": bool(sweeps),
            "version": version("stepstore"),
            "most_steps": MOST_STEPS,
            "style": (_ASSETS / "page.css").read_text("utf-8"),
            "script": script,
            "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        }

    def add(self, sections: Sequence[Section]) -> None:
        """Add sections. Items that would leave too little room for the generations are named, but not shown."""
        room = _SECTIONS_FRACTION * MAX_BYTES
        for section in sections:
            items = []
            for item in section.items:
                size = len(self._render_item(item=item).encode())
                items.append(item if size <= room else Item(f"Left out for size: {item.caption}"))
                room -= size if size <= room else 0
            self._sections.append(replace(section, items=items))

    def render(self, generations: Sequence[list[Json]]) -> bytes:
        runs = [
            {
                "name": shown_run.reader.full_name,
                "total": len(shown_run.reader.prompts),
                "steps": int(shown_run.reader.n_steps.sum()),
                "layers": shown_run.reader.layers,
                "rows": map_rows(shown_run),
                "generations": shown,
            }
            for shown_run, shown in zip(self._runs, generations, strict=True)
        ]
        return self._template.render(
            **self._fixed,
            sections=self._sections,
            runs=list(zip(runs, map(facts, self._runs), strict=True)),
            shown=sum(map(len, generations)),
            total=sum(len(shown_run.reader.prompts) for shown_run in self._runs),
            data=as_json({"runs": runs, "sweeps": self._sweeps}),
        ).encode()
