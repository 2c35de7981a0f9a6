"""Writing results and tables to files, which appear only when they are whole."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
import pyarrow.parquet
import xarray as xr

from stepstore.analysis.results.array_files import write_arrays
from stepstore.analysis.results.tidy import table_pieces
from stepstore.errors import StepstoreError, require_choice
from stepstore.store.folders.drafts import draft_path, local_path
from stepstore.store.folders.locations import Location

RESULT_KINDS = (".csv", ".parquet", ".h5", ".zarr")
TABLE_KINDS = (".csv", ".parquet", ".jsonl")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def check_output(path: Location, kinds: Iterable[str]) -> Path:
    """Check an output path before the work is done. Refuse one that has the wrong suffix or holds other data."""
    path = local_path(path)
    require_choice(f"kind of output file for {path.name}:", path.suffix.lower(), list(kinds))
    if path.is_dir() and any(path.iterdir()) and not _is_result(path):
        raise StepstoreError(f"{path} is a folder that holds something else; choose another output path.")
    return path


def _is_result(folder: Path) -> bool:
    metadata = folder / "zarr.json"
    return metadata.is_file() and "analysis" in json.loads(metadata.read_text("utf-8")).get("attributes", {})


def save(result: xr.Dataset, path: Location) -> None:
    """Compute a result and write it to a file, which appears only when it is whole.

    Args:
        result: What an analysis such as `dla` or `probe` returned.
        path: A `.csv` or `.parquet` file for a tidy table, or a `.zarr` or `.h5` file for labelled arrays.

    Examples:
        >>> import pandas as pd
        >>> ss.save(ss.dla(run), "dla.csv")
        >>> list(pd.read_csv("dla.csv"))
        ['prompt', 'step', 'component', 'layer', 'value']
    """
    path = check_output(path, RESULT_KINDS)
    if path.suffix.lower() in TABLE_KINDS:
        write_table(table_pieces(result), path)
    else:
        with draft_path(path) as draft:
            write_arrays(result, draft)


def as_spreadsheet_text(table: pd.DataFrame) -> pd.DataFrame:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""

    def guarded(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value

    texts = {name: column.map(guarded) for name, column in table.items() if column.dtype.kind not in "biuf"}
    return pd.DataFrame({guarded(name): texts.get(name, column) for name, column in table.items()})


def without_spreadsheet_guard(value: Any) -> Any:
    """Remove the apostrophe that `as_spreadsheet_text` added to a value."""
    is_guarded = isinstance(value, str) and value.startswith("'") and value[1:].lstrip(" ").startswith(_FORMULA_STARTS)
    return value[1:] if is_guarded else value


def write_table(pieces: Iterable[pd.DataFrame], path: Location) -> None:
    """Write tables with the same columns into one file, holding only one of them in memory at a time."""
    path = check_output(path, TABLE_KINDS)
    with draft_path(path) as draft:
        if path.suffix.lower() == ".parquet":
            tables = (pyarrow.Table.from_pandas(piece, preserve_index=False) for piece in pieces)
            first = next(tables)
            with pyarrow.parquet.ParquetWriter(draft, first.schema) as writer:
                writer.write_table(first)
                for table in tables:
                    writer.write_table(table.cast(first.schema))
            return
        with open(draft, "w", encoding="utf-8", newline="") as file:
            for index, piece in enumerate(pieces):
                if path.suffix.lower() == ".csv":
                    as_spreadsheet_text(piece).to_csv(file, header=index == 0, index=False)
                else:
                    file.write(piece.to_json(orient="records", lines=True, force_ascii=False))
