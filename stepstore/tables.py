"""Reading tables as people save them: JSON Lines, JSON, CSV, TSV, Parquet, xlsx and plain text."""

import csv
import io
import itertools
import json
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
import pyarrow.parquet

from stepstore.columns import fold
from stepstore.errors import StepstoreError, first_line, require_choice, require_positive

MAX_FILE_BYTES = 1 << 30
MAX_ROWS = 1_000_000
_HEADER_SEARCH_ROWS = 20

Record = dict[str, Any]
Numbered = Iterator[tuple[int, Record]]
TableLike = str | os.PathLike[str] | pd.DataFrame | Iterable[str | Record]
Needs = Sequence[Sequence[str]]
"""Alternative sets of column names. A table must have all the columns of at least one set."""


class Table:
    """The rows of a user's table, each with its row number in the source, for error messages.

    Column names that differ only in letter case or spacing count as one, and keep the spelling that came first.
    """

    def __init__(self, source: str, numbered: Iterable[tuple[int, Record]]) -> None:
        self.source = source
        self.numbers: list[int] = []
        self.records: list[Record] = []
        self._spellings: dict[str, str] = {}
        for number, record in numbered:
            if len(self.records) == MAX_ROWS:
                raise StepstoreError(f"{source} has over {MAX_ROWS:,} rows; split it, or pass --limit.")
            _refuse_twins(source, number, record)
            self.numbers.append(number)
            self.records.append({self._spellings.setdefault(fold(k), k.strip()): v for k, v in record.items()})

    @property
    def columns(self) -> list[str]:
        return list(self._spellings.values())

    def spelling(self, name: str) -> str | None:
        """Return a column's name as the table spells it, or None if there is no such column."""
        return self._spellings.get(fold(name))

    def column(self, name: str) -> list[Any]:
        key = self.spelling(name)
        if key is None:
            raise StepstoreError(f"{self.source} has no column {name!r}; use one of: {', '.join(self.columns)}.")
        return [record.get(key) for record in self.records]

    def where(self, index: int) -> str:
        """Describe where a record came from, to begin an error message with."""
        return f"{self.source}, row {self.numbers[index]}"


def read_table(source: TableLike, needs: Needs, *, limit: int | None = None, remedy: str = "add it") -> Table:
    """Read a file, a DataFrame or an iterable of rows.

    A row that is only a string, such as a line of a text file, fills the first column in `needs`. `remedy` ends the
    error for a missing column.
    """
    require_positive(limit=limit)
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The list of prompts"
    if isinstance(source, str | os.PathLike):
        numbered = _read_file(Path(source).expanduser(), needs)
    elif isinstance(source, Mapping):
        raise StepstoreError("The prompts are one dict; give a list of dicts, or pandas.DataFrame(columns).")
    elif isinstance(source, pd.DataFrame):
        numbered = _objects(name, enumerate(source.astype(object).where(source.notna()).to_dict("records"), 1), needs)
    else:
        numbered = _objects(name, enumerate(source, 1), needs)
    table = Table(name, itertools.islice(numbered, limit))
    if not table.records:
        raise StepstoreError(f"{name} has no rows; add some.")
    if not _satisfies(table.columns, needs):
        missing = [next(column for column in option if not table.spelling(column)) for option in needs]
        raise StepstoreError(
            f"{name} has no column {' or '.join(map(repr, missing))}, only {', '.join(table.columns)[:300]}; {remedy}."
        )
    return table


def _satisfies(columns: Iterable[str], needs: Needs) -> bool:
    present = set(map(fold, columns))
    return any(present.issuperset(map(fold, option)) for option in needs)


def _refuse_twins(source: str, number: int, names: Iterable[str]) -> None:
    """Refuse a row in which two column names differ only in letter case or spacing."""
    seen: set[str] = set()
    for name in names:
        if fold(name) in seen:
            raise StepstoreError(f"{source}, row {number}, has the column {name.strip()!r} twice; rename one.")
        seen.add(fold(name))


def _read_file(path: Path, needs: Needs) -> Numbered:
    if not path.is_file():
        raise StepstoreError(f"No file at {path}; check the path.")
    require_choice(f"kind of file for {path.name}:", path.suffix.lower(), _READERS)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise StepstoreError(f"{path} is larger than 1 GiB; split it into several runs.")
    return _READERS[path.suffix.lower()](path, needs)


def read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        raise StepstoreError(f"{path}, row {row}, is not UTF-8 text; save the file as UTF-8.") from None
    if "\0" in text:
        raise StepstoreError(f"{path} holds NUL bytes, so it is not UTF-8 text; save the file as UTF-8.")
    return text


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip())


def _objects(source: object, items: Iterable[tuple[int, Any]], needs: Needs) -> Numbered:
    """Turn strings and dicts into records, and skip empty rows."""
    for number, item in items:
        if isinstance(item, str):
            yield number, {needs[0][0]: item}
        elif not isinstance(item, dict):
            raise StepstoreError(f'{source}, row {number}, is no object or text; write it as {{"prompt": "..."}}.')
        elif any(not _is_absent(value) for value in item.values()):
            yield number, {str(key): None if _is_absent(value) else value for key, value in item.items()}


def _is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def _parse_json(path: Path, text: str, first_row: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise StepstoreError(
            f"{path}, row {first_row + error.lineno - 1}, is not valid JSON ({error.msg}); mend it. "
            "A .jsonl file has one object a line, and a .json file one list."
        ) from None


def _read_txt(path: Path, needs: Needs) -> Numbered:
    return _objects(path, _lines(path), needs)


def _read_jsonl(path: Path, needs: Needs) -> Numbered:
    return _objects(path, ((number, _parse_json(path, line, number)) for number, line in _lines(path)), needs)


def _read_json(path: Path, needs: Needs) -> Numbered:
    items = _parse_json(path, read_text(path), 1)
    if isinstance(items, dict) and any(isinstance(value, list | dict) for value in items.values()):
        raise StepstoreError(f"{path} holds an object with nested data; save just the list of rows.")
    return _objects(path, enumerate(items if isinstance(items, list) else [items], 1), needs)


def _read_parquet(path: Path, needs: Needs) -> Numbered:
    try:
        rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches(4096) for row in batch.to_pylist())
        yield from _objects(path, enumerate(rows, 1), needs)
    except pyarrow.ArrowException as error:
        raise StepstoreError(f"{path} is no readable Parquet file ({first_line(error)}); save it again.") from None


def _read_xlsx(path: Path, needs: Needs) -> Numbered:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
                raise StepstoreError(f"{path} unpacks to over 1 GiB; split it into several runs.")
        frames = pd.read_excel(path, sheet_name=None, header=None, dtype=str, na_filter=False, engine="openpyxl")
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise StepstoreError(f"{path} is no readable workbook ({first_line(error)}); save it again.") from None
    sheets = {name: list(enumerate(frame.map(_unescaped).to_numpy().tolist(), 1)) for name, frame in frames.items()}
    fitting = [name for name, rows in sheets.items() if _header_position(rows, needs) is not None]
    if len(fitting) > 1:
        raise StepstoreError(f"{path} has the needed columns on the sheets {fitting}; keep one of them.")
    return _below_header(path, iter(sheets[(fitting or list(sheets))[0]]), needs)


def _unescaped(cell: str) -> str:
    """Excel writes the carriage return of a line break as _x000D_, which openpyxl leaves in."""
    return cell.replace("_x000D_", "\r").replace("\r\n", "\n")


def _read_delimited(path: Path, needs: Needs) -> Numbered:
    text = read_text(path)
    csv.field_size_limit(MAX_FILE_BYTES)
    head = list(itertools.islice(io.StringIO(text), _HEADER_SEARCH_ROWS))
    # We choose the separator that makes a valid header appear. Counting separators would be misled by the punctuation
    # in the prompts.
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    found = {s: _header_position(enumerate(_split(line, s) for line in head), needs) for s in separators}
    separator = next((s for s in separators if found[s] is not None), separators[0])
    return _below_header(path, _delimited_rows(path, text, separator), needs)


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _delimited_rows(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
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


def _header_position(rows: Iterable[tuple[int, list[str]]], needs: Needs) -> int | None:
    """Return the index of the first row that has the needed columns, looking only near the top."""
    top = itertools.islice(rows, _HEADER_SEARCH_ROWS)
    return next((i for i, (_, cells) in enumerate(top) if _satisfies(cells, needs)), None)


def _below_header(path: Path, rows: Iterator[tuple[int, list[str]]], needs: Needs) -> Numbered:
    """Find the header among the top rows, and yield the rows below it as records."""
    filled = (row for row in rows if any(cell.strip() for cell in row[1]))
    top = list(itertools.islice(filled, _HEADER_SEARCH_ROWS))
    if not top:
        return
    position = _header_position(top, needs) or 0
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
    _refuse_twins(str(path), header_row, named)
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


_READERS: dict[str, Callable[[Path, Needs], Numbered]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".parquet": _read_parquet,
    ".xlsx": _read_xlsx,
    ".txt": _read_txt,
}
