"""Human evaluation: writing a blind, shuffled sheet for raters, and reading the filled sheets."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from stepstore.analysis.common.bootstrap import standard_error
from stepstore.analysis.common.comparing import readers_of
from stepstore.analysis.common.evidence import Evidence, numbered, require_pairs
from stepstore.analysis.common.means import paired_bootstrap
from stepstore.analysis.results.outputs import check_output, write_table
from stepstore.analysis.text.metrics import default_column
from stepstore.arguments.checks import require_choice, require_positive, require_seed
from stepstore.errors import StepstoreError
from stepstore.selection.text_spans import steps_to_measure, texts_at
from stepstore.store.folders.drafts import draft_path
from stepstore.store.folders.locations import Location
from stepstore.store.reading.run import RunLike
from stepstore.tables.reading import read_table
from stepstore.tables.table import Table

CRITERIA = ("conciseness", "informativeness")


def rating_sheet(
    runs: Sequence[RunLike], path: Location, *, prompts: int = 100, source: str | None = None, seed: int = 0
) -> Path:
    """Write a sheet on which people rate texts for conciseness and informativeness, from 1 to 5.

    The sheet does not say which run wrote a text. Its key does, so keep that from the raters. Reasoning is not shown.

    Args:
        runs: Runs with the same prompts.
        path: The `.xlsx` or `.csv` file to write.
        prompts: How many prompts to sample.
        source: The column to show beside each text. The default is `source` if there is one, and else the prompt.
        seed: The seed for the sample and the order.

    Returns:
        The path of the key, which `read_ratings` needs.

    Examples:
        >>> ss.rating_sheet([run], "sheet.xlsx", prompts=5).name
        'sheet.key.jsonl'
    """
    require_positive(prompts=prompts)
    require_seed(seed)
    path, readers = check_output(path, (".xlsx", ".csv")), readers_of(runs)
    key_path = path.with_suffix(".key.jsonl")
    if existing := [file for file in (path, key_path) if file.exists()]:
        raise StepstoreError(f"{existing[0]} exists, and ratings may depend on it; choose another name.")
    random, first = np.random.default_rng(seed), readers[0]
    # For each run, this gives the position of each prompt of the first run, or NaN.
    pairs = {i: pd.Series(*require_pairs(run.table, first.table)) for i, run in enumerate(readers)}
    places = pd.DataFrame(pairs).dropna()
    places = places.sort_index().astype(int).iloc[random.permutation(len(places))[:prompts]]
    chosen = places.index.to_numpy()
    common = {
        "prompt": first.table.prompts[chosen],
        "unit": Evidence(first.table).units(chosen),
        "source": first.table.column(default_column(first.table, source, "source") or "prompt_text")[chosen],
    }
    frames = [
        pd.DataFrame(
            {"run": run.full_name, **common, "text": texts_at(run.table, steps_to_measure(run.table, None))[places[i]]}
        )
        for i, run in enumerate(readers)
    ]
    items = pd.concat(frames).iloc[random.permutation(len(chosen) * len(readers))]
    # Every item's name contains a hash of this sheet, so that the key of another sheet is refused.
    mark = hashlib.sha256(items.to_json(orient="values").encode()).hexdigest()[:6]
    items.insert(0, "item", [f"s{mark}-{number}" for number in range(1, len(items) + 1)])
    sheet = items[["item", "source", "text"]].assign(**dict.fromkeys(CRITERIA, ""))
    write_table([items[["item", "run", "prompt", "unit"]]], key_path)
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
            cell.data_type, cell.number_format = "s", "@"  # Otherwise a text that starts with = would become a formula.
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
    """Read filled rating sheets, and average them first over raters and then over prompts.

    Args:
        sheets: Copies of one sheet from `rating_sheet`, each filled in by one rater. Empty cells are skipped.
        key: The key that `rating_sheet` wrote.
        baseline: The name of a run to compare the others with, by a paired bootstrap over prompts.
        resamples: How many resamples the bootstrap draws.
        seed: The seed of the bootstrap.

    Returns:
        The `mean`, `se` and `count` for each run and criterion. A baseline adds `diff`, `diff_low`, `diff_high` and
        `p`.

    Examples:
        >>> import pandas as pd
        >>> key = ss.rating_sheet([run], "sheet.csv", prompts=5)
        >>> pd.read_csv("sheet.csv").assign(conciseness=4, informativeness=2).to_csv("filled.csv", index=False)
        >>> ss.read_ratings(["filled.csv"], key)[["criterion", "mean", "count"]]
                 criterion  mean  count
        0      conciseness   4.0      5
        1  informativeness   2.0      5
    """
    require_positive(resamples=resamples)
    require_seed(seed)
    items = {str(record["item"]): record for record in read_table(key, [["item", "run", "prompt"]]).records}
    tables = [read_table(sheet, [["item", *CRITERIA]], remedy="keep the sheet's header") for sheet in sheets]
    ratings = pd.DataFrame([row for table in tables for row in _ratings(table, items)])
    if ratings.empty:
        raise StepstoreError("The sheets hold no ratings; fill in the last two columns with numbers from 1 to 5.")
    by_prompt = ratings.pivot_table(index="prompt", columns=["run", "criterion"], values="rating")
    unit_of = {entry["prompt"]: entry.get("unit", entry["prompt"]) for entry in items.values()}
    units = numbered(by_prompt.index.map(unit_of).to_numpy())
    names = list(dict.fromkeys(ratings["run"]))
    if baseline is not None:
        baseline = next(
            (name for name in names if f"/{baseline}".endswith(f"/{name}") or name.endswith(f"/{baseline}")), baseline
        )
        require_choice("baseline", baseline, names)
    rows = []
    for name, criterion in ratings[["run", "criterion"]].drop_duplicates().sort_values(["run", "criterion"]).to_numpy():
        values = by_prompt[name, criterion]
        error = standard_error(values.to_numpy(), units)
        row = {"run": name, "criterion": criterion, "mean": values.mean(), "se": error, "count": values.count()}
        if name != baseline and (baseline, criterion) in by_prompt:
            differences = (values - by_prompt[baseline, criterion]).to_numpy()
            row |= paired_bootstrap(differences, units, resamples, seed, spread=5 - 1)
        rows.append(row)
    return pd.DataFrame(rows)


def _ratings(table: Table, items: dict[str, dict[str, object]]) -> Iterator[dict[str, object]]:
    """Yield one record for each filled cell of a sheet."""
    columns = [[str(value or "").strip() for value in table.column(name)] for name in ("item", *CRITERIA)]
    for index, (item, *cells) in enumerate(zip(*columns, strict=True)):
        if (entry := items.get(item)) is None:
            raise StepstoreError(f"{table.where(index)}, has the item {item!r}, which the key lacks; use its own key.")
        for criterion, cell in zip(CRITERIA, cells, strict=True):
            if cell and cell.removesuffix(".0") not in list("12345"):
                raise StepstoreError(f"{table.where(index)}, has {cell!r} for {criterion}; rate from 1 to 5.")
            if cell:
                yield {"run": entry["run"], "prompt": entry["prompt"], "criterion": criterion, "rating": float(cell)}
