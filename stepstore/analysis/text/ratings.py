"""Human evaluation: a blind, shuffled sheet to fill in, and the table that the filled sheets give."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from stepstore.analysis.common.bootstrap import paired_bootstrap
from stepstore.analysis.results.outputs import check_output, write_table
from stepstore.analysis.text.metrics import default_column
from stepstore.analysis.text.paired import require_same_prompts
from stepstore.errors import StepstoreError, require_choice, require_positive
from stepstore.store.folders.drafts import draft_path
from stepstore.store.folders.locations import Location
from stepstore.store.reading.run import RunLike, reader_of
from stepstore.tables import Table, read_table

CRITERIA = ("conciseness", "informativeness")


def rating_sheet(
    runs: Sequence[RunLike], path: Location, *, prompts: int = 100, source: str | None = None, seed: int = 0
) -> Path:
    """Write an `.xlsx` or `.csv` sheet of the runs' texts for a sample of prompts, and return the path of its key.

    The sheet does not say which run wrote a text. The key does, so keep it from the raters.
    """
    require_positive(prompts=prompts)
    path, readers = check_output(path, (".xlsx", ".csv")), [reader_of(run) for run in runs]
    key_path = path.with_suffix(".key.jsonl")
    if existing := [file for file in (path, key_path) if file.exists()]:
        raise StepstoreError(f"{existing[0]} exists, and ratings may depend on it; choose another name.")
    random, first = np.random.default_rng(seed), readers[0]
    chosen = random.permutation(len(first.prompts))[:prompts]
    shown = first.column(default_column(first, source, "source") or "prompt_text")[chosen]
    frames = []
    for run in readers:
        require_same_prompts(run, first)
        name = run.full_name
        frames.append(
            pd.DataFrame(
                {"run": name, "prompt": first.prompts[chosen], "source": shown, "text": run.read("completion")[chosen]}
            )
        )
    items = pd.concat(frames).iloc[random.permutation(len(chosen) * len(readers))]
    # The sheet's own mark in every item keeps it from being read with another sheet's key.
    mark = hashlib.sha256(items.to_json(orient="values").encode()).hexdigest()[:6]
    items.insert(0, "item", [f"s{mark}-{number}" for number in range(1, len(items) + 1)])
    sheet = items[["item", "source", "text"]].assign(**dict.fromkeys(CRITERIA, ""))
    write_table([items[["item", "run", "prompt"]]], key_path)
    if path.suffix.lower() == ".csv":
        write_table([sheet], path)
    else:
        _write_workbook(sheet, path)
    return key_path


def _write_workbook(sheet: pd.DataFrame, path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
    from openpyxl.styles import Alignment
    from openpyxl.worksheet.datavalidation import DataValidation

    book = Workbook()
    page = book.worksheets[0]
    page.append(list(sheet.columns))
    for number, (item, *texts) in enumerate(sheet[["item", "source", "text"]].to_numpy(), 2):
        page.append([item, *(ILLEGAL_CHARACTERS_RE.sub(" ", str(text)) for text in texts)])
        for column in (2, 3):
            cell = page.cell(number, column)
            cell.data_type, cell.number_format = "s", "@"  # or text that starts with = would be a formula
            cell.alignment = Alignment(wrap_text=True, vertical="top")
    for letter, width in zip("ABCDE", (14, 70, 70, 16, 16), strict=True):
        page.column_dimensions[letter].width = width
    scale = DataValidation(type="whole", formula1="1", formula2="5", showErrorMessage=True, error="Rate from 1 to 5.")
    scale.add(f"D2:E{len(sheet) + 1}")
    page.add_data_validation(scale)
    page.freeze_panes = "A2"
    with draft_path(path) as draft:
        book.save(draft)


def read_ratings(
    sheets: Sequence[Location], key: Location, *, baseline: str | None = None, resamples: int = 100_000, seed: int = 0
) -> pd.DataFrame:
    """Each run's mean rating by criterion, averaged over raters first. Empty cells are skipped.

    `baseline` names a run, against which the others get a paired bootstrap over prompts.
    """
    items = {str(record["item"]): record for record in read_table(key, [["item", "run", "prompt"]]).records}
    tables = [read_table(sheet, [["item", *CRITERIA]], remedy="keep the sheet's header") for sheet in sheets]
    ratings = pd.DataFrame([row for table in tables for row in _ratings(table, items)])
    if ratings.empty:
        raise StepstoreError("The sheets hold no ratings; fill in the last two columns with numbers from 1 to 5.")
    by_prompt = ratings.pivot_table(index="prompt", columns=["run", "criterion"], values="rating")
    names = list(dict.fromkeys(ratings["run"]))
    if baseline is not None:
        baseline = next(
            (name for name in names if f"/{baseline}".endswith(f"/{name}") or name.endswith(f"/{baseline}")), baseline
        )
        require_choice("baseline", baseline, names)
    rows = []
    for name, criterion in ratings[["run", "criterion"]].drop_duplicates().sort_values(["run", "criterion"]).to_numpy():
        values = by_prompt[name, criterion]
        row = {"run": name, "criterion": criterion, "mean": values.mean(), "se": values.sem(), "count": values.count()}
        if name != baseline and (baseline, criterion) in by_prompt:
            row |= paired_bootstrap((values - by_prompt[baseline, criterion]).to_numpy(), resamples, seed)
        rows.append(row)
    return pd.DataFrame(rows)


def _ratings(table: Table, items: dict[str, dict[str, object]]) -> Iterator[dict[str, object]]:
    columns = [[str(value or "").strip() for value in table.column(name)] for name in ("item", *CRITERIA)]
    for index, (item, *cells) in enumerate(zip(*columns, strict=True)):
        if (entry := items.get(item)) is None:
            raise StepstoreError(f"{table.where(index)}, has the item {item!r}, which the key lacks; use its own key.")
        for criterion, cell in zip(CRITERIA, cells, strict=True):
            if cell and cell.removesuffix(".0") not in list("12345"):
                raise StepstoreError(f"{table.where(index)}, has {cell!r} for {criterion}; rate from 1 to 5.")
            if cell:
                yield {"run": entry["run"], "prompt": entry["prompt"], "criterion": criterion, "rating": float(cell)}
