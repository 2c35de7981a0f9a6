"""Tables that are grids of text, as in CSV, TSV and xlsx files: finding their separator and their header."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from stepstore.errors import StepstoreError
from stepstore.messages import warn
from stepstore.tables.spreadsheets import is_guarded, is_ours_with_guards, without_guard
from stepstore.tables.table import Needs, Numbered, refuse_twins, satisfies

_HEADER_SEARCH_ROWS = 20
Grid = Iterator[tuple[int, list[str]]]


def read_delimited(path: Path, text: str, needs: Needs) -> Numbered:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    head = list(itertools.islice(io.StringIO(text), _HEADER_SEARCH_ROWS))
    # We choose the separator that makes a valid header appear. Counting separators would be misled by the punctuation
    # in the prompts.
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    found = {s: header_position(enumerate(_split(line, s) for line in head), needs) for s in separators}
    separator = next((s for s in separators if found[s] is not None), separators[0])
    is_by_line = separator == "\t" and _has_a_row_on_each_line(text, found[separator] or 0)
    rows = _tab_separated_lines(text) if is_by_line else _delimited_rows(path, text, separator)
    return below_header(path, _unguarded(path, rows, is_ours=is_ours_with_guards(text)), needs)


def _has_a_row_on_each_line(text: str, header: int) -> bool:
    """Tell whether all lines have the header's number of tabs. A quotation mark then never joins two lines."""
    counts = {line.count("\t") for line in text.split("\n")[header:] if line.strip()}
    return len(counts) == 1 and counts != {0}


def _tab_separated_lines(text: str) -> Grid:
    """Split lines at their tabs. Many programs write TSV without quoting, so only a well-quoted cell is unquoted."""
    for number, line in enumerate(text.split("\n"), 1):
        cells = line.split("\t")
        yield number, [c[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*+"', c) else c for c in cells]


def _unguarded(path: Path, rows: Grid, *, is_ours: bool) -> Grid:
    is_said = False
    for number, cells in rows:
        if not is_ours and not is_said and any(map(is_guarded, cells)):
            is_said = True
            warn(f"{path}, row {number}, has a cell that starts with an apostrophe; that is read as part of its text.")
        yield number, list(map(without_guard, cells)) if is_ours else cells


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _delimited_rows(path: Path, text: str, separator: str) -> Grid:
    # If the header has a space after each separator, such spaces in the other rows are not data either.
    is_spaced = f"{separator} " in text.lstrip().partition("\n")[0]
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=is_spaced)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise StepstoreError(
            f"{path}, row {start}, has broken quoting ({error}); quote the whole cell and double the quotes in it."
        ) from None


def header_position(rows: Iterable[tuple[int, list[str]]], needs: Needs) -> int | None:
    """Return the index of the first row that has the needed columns, looking only near the top."""
    top = itertools.islice(rows, _HEADER_SEARCH_ROWS)
    return next((i for i, (_, cells) in enumerate(top) if satisfies(cells, needs)), None)


def below_header(path: Path, rows: Grid, needs: Needs) -> Numbered:
    """Find the header among the top rows, and yield the rows below it as records."""
    filled = (row for row in rows if any(cell.strip() for cell in row[1]))
    top = list(itertools.islice(filled, _HEADER_SEARCH_ROWS))
    if not top:
        return
    position = header_position(top, needs) or 0
    (header_row, header), *rest = top[position:]
    named = [name for name in header if name.strip()]
    # Rows above the header are skipped as titles, which are narrower than the table. A row of full width may instead be
    # the real header, with a data cell below it that happens to say "prompt".
    for number, cells in top[:position]:
        if sum(bool(cell.strip()) for cell in cells) >= max(2, len(named)):
            raise StepstoreError(
                f"{path} has the needed columns in row {header_row}, but row {number} looks like a header too; "
                "remove what is above the header, or name its columns in --template."
            )
    refuse_twins(str(path), header_row, named)
    last_named = max(i for i, name in enumerate(header) if name.strip())
    for number, cells in itertools.chain(rest, filled):
        if any(cell.strip() for cell in cells[last_named + 1 :]):
            raise StepstoreError(
                f"{path}, row {number}, has more cells than the header has names; "
                "quote text that holds the separator, or name the column."
            )
        if len(cells) == 1 < len(named):
            raise StepstoreError(
                f"{path}, row {number}, has one cell only; quote text with line breaks, or remove the row."
            )
        pairs = itertools.zip_longest(header, cells, fillvalue="")
        yield number, {name: cell for name, cell in pairs if name.strip()}
