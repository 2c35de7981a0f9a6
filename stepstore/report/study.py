"""The sections of a study's report, read from the figures and tables in its folder."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from stepstore.analysis.results.json_files import loading_json
from stepstore.errors import StepstoreError
from stepstore.report.sections import Item, Section
from stepstore.store.reading.run import Run, RunLike
from stepstore.tables.spreadsheets import without_guard

MANIFEST = "study.json"


@dataclass(frozen=True)
class StudyPages:
    title: str
    sections: list[Section]


def without_study(source: RunLike) -> tuple[RunLike, StudyPages | None]:
    """Return the store of a study's folder, and its title and sections. Anything else is returned as it is."""
    if isinstance(source, Run) or not ((folder := Path(source).expanduser()) / MANIFEST).is_file():
        return source, None
    with loading_json(folder / MANIFEST, "study") as study:
        sections = [
            Section(section["title"], [_item(folder, **item) for item in section["items"]])
            for section in study["sections"]
        ]
        state = "" if study["finished"] else ", unfinished"
        return folder / "store", StudyPages(f"{study['title']} ({study['size']} size{state})", sections)


def _item(folder: Path, kind: str, name: str, caption: str) -> Item:
    file = f"figures/{name}.png" if kind == "figure" else f"tables/{name}.csv"
    # The folder may come from a stranger, who must not be able to pull the user's other files into a report.
    if not (folder / file).resolve().is_relative_to(folder.resolve()) or not (folder / file).is_file():
        raise StepstoreError(f"{folder} does not hold {file}; run the study's command again.")
    if kind == "figure":
        return Item.of_png(caption, (folder / file).read_bytes())
    table = pd.read_csv(folder / file, keep_default_na=False, na_values=[""], dtype_backend="numpy_nullable")
    return Item.of_table(f"{caption} [{file}]", table.map(without_guard).astype(table.dtypes))
