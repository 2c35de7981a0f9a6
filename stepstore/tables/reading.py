"""Reading a table from a file, a DataFrame or any other rows."""

import gzip
import io
import itertools
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
import pyarrow.parquet

from stepstore.errors import StepstoreError, first_line, require_choice, require_positive
from stepstore.tables.grids import below_header, header_position, read_delimited
from stepstore.tables.table import Needs, Numbered, Record, Table, satisfies

MAX_FILE_BYTES = 1 << 30
TableLike = str | os.PathLike[str] | pd.DataFrame | Iterable[str | Record | list[Any]]


def read_table(source: TableLike, needs: Needs, *, limit: int | None = None, remedy: str = "add it") -> Table:
    """Read a file, a DataFrame or an iterable of rows, such as a Hugging Face `Dataset`.

    A row that is only a string or a list, such as a line of a text file, fills the first column in `needs`. `remedy`
    ends the error for a missing column.
    """
    require_positive(limit=limit)
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "The list of prompts"
    if isinstance(source, str | os.PathLike):
        numbered = _read_file(Path(source).expanduser(), needs)
    elif type(source).__name__.endswith("DatasetDict"):
        raise StepstoreError("The prompts are a dataset with splits; give one of them, such as dataset['train'].")
    elif isinstance(source, Mapping):
        raise StepstoreError("The prompts are one dict; give a list of dicts, or pandas.DataFrame(columns).")
    elif isinstance(source, pd.DataFrame):
        numbered = _objects(name, enumerate(source.astype(object).where(source.notna()).to_dict("records"), 1), needs)
    else:
        numbered = _objects(name, enumerate(source, 1), needs)
    table = Table(name, itertools.islice(numbered, limit))
    if not table.records:
        raise StepstoreError(f"{name} has no rows; add some.")
    if not satisfies(table.columns, needs):
        missing = [next(column for column in option if not table.spelling(column)) for option in needs[:2]]
        raise StepstoreError(
            f"{name} has no column {' or '.join(map(repr, missing))}, only {', '.join(table.columns)[:300]}; {remedy}."
        )
    return table


def _read_file(path: Path, needs: Needs) -> Numbered:
    if not path.is_file():
        raise StepstoreError(f"No file at {path}; check the path.")
    kind = "".join(path.suffixes[-2:] if _is_gzipped(path) else path.suffixes[-1:]).lower()
    require_choice(f"kind of file for {path.name}:", kind, _READERS)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise StepstoreError(f"{path} is larger than 1 GiB; split it into several runs.")
    return _READERS[kind](path, needs)


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _unpacked(path: Path) -> bytes:
    try:
        with gzip.open(path) as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise StepstoreError(f"{path} is no whole gzip file ({first_line(error)}); copy it again.") from None
    if len(data) > MAX_FILE_BYTES:
        raise StepstoreError(f"{path} unpacks to over 1 GiB; split it into several runs.")
    return data


def read_text(path: Path) -> str:
    try:
        text = io.TextIOWrapper(
            io.BytesIO(_unpacked(path) if _is_gzipped(path) else path.read_bytes()), "utf-8-sig"
        ).read()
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
        item = _plain(item)
        if isinstance(item, str | list):
            yield number, {needs[0][0]: item}
        elif not isinstance(item, dict):
            raise StepstoreError(f'{source}, row {number}, is no object or text; write it as {{"prompt": "..."}}.')
        elif any(not _is_absent(value) for value in item.values()):
            yield number, {str(key): None if _is_absent(value) else value for key, value in item.items()}


def _plain(value: Any) -> Any:
    """Turn arrays and tensors into lists, and bytes into text, at any depth."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [each if type(each) is int else _plain(each) for each in value]
    with suppress(UnicodeDecodeError):  # Other bytes, such as an image, are refused only if the model is to read them.
        return value.decode() if isinstance(value, bytes) else value
    return value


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
    sheets = {name: list(enumerate(frame.map(_cell_text).to_numpy().tolist(), 1)) for name, frame in frames.items()}
    fitting = [name for name, rows in sheets.items() if header_position(rows, needs) is not None]
    if len(fitting) > 1:
        raise StepstoreError(f"{path} has the needed columns on the sheets {fitting}; keep one of them.")
    return below_header(path, iter(sheets[(fitting or list(sheets))[0]]), needs)


def _cell_text(cell: Any) -> str:
    """An error such as #N/A comes as NaN. Excel writes a carriage return as _x000D_, which openpyxl leaves in."""
    return "" if pd.isna(cell) else str(cell).replace("_x000D_", "\r").replace("\r\n", "\n")


def _read_delimited(path: Path, needs: Needs) -> Numbered:
    return read_delimited(path, read_text(path), needs)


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
_READERS |= {f"{kind}.gz": _READERS[kind] for kind in (".jsonl", ".json", ".csv", ".tsv", ".txt")}
