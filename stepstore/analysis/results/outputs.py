"""Saving results and tables in files, which appear only when they are whole, and opening them again."""

import itertools
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
import pyarrow
import pyarrow.parquet
import xarray as xr

from stepstore.analysis.results.array_files import write_arrays
from stepstore.analysis.results.replacing import FIGURE_MARK, check_output, table_columns
from stepstore.analysis.results.saved_arrays import is_array_file, open_arrays
from stepstore.analysis.results.tidy import table_pieces, with_whole_numbers
from stepstore.arguments.checks import require_choice
from stepstore.errors import StepstoreError, first_line
from stepstore.store.folders.drafts import draft_path, local_path
from stepstore.store.folders.locations import Location
from stepstore.tables.spreadsheets import as_spreadsheet_text, without_guard

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RESULT_KINDS = (".csv", ".parquet", ".h5", ".zarr")
TABLE_KINDS = (".csv", ".parquet", ".jsonl")
FIGURE_KINDS = (".png", ".pdf", ".svg")
_INTEGER = r"0|-?[1-9][0-9]{0,17}"
_FLOAT = r"-?((0|[1-9][0-9]*)\.(0|[0-9]*[1-9])|[1-9](\.[0-9]*[1-9])?e[-+][0-9]+|inf)"


def save(result: xr.Dataset, path: Location) -> None:
    """Compute a result and write it to a file, which appears only when it is whole.

    Args:
        result: What an analysis such as `dla` or `probe` returned.
        path: A `.csv` or `.parquet` file for a tidy table, or a `.zarr` or `.h5` file for labelled arrays. If it
            exists, it must be an earlier result.

    Examples:
        >>> import pandas as pd
        >>> ss.save(ss.dla(run), "dla.csv")
        >>> list(pd.read_csv("dla.csv"))
        ['prompt', 'step', 'component', 'layer', 'value']
    """
    # The table's columns are known only once it is computed, but one that the result cannot have shows a foreign file.
    names = {*map(str, result.variables), *map(str, result.dims), "component", "value", "low", "high", "model_name"}
    path = check_output(path, RESULT_KINDS, may_replace=partial(_has_columns_among, names))
    if path.suffix.lower() in TABLE_KINDS:
        write_table(table_pieces(result), path)
    else:
        with draft_path(path) as draft:
            write_arrays(result, draft)


def _has_columns_among(names: set[str], path: Path) -> bool:
    return path.suffix.lower() in TABLE_KINDS and set(map(without_guard, table_columns(path))) <= names


def save_figure(figure: "Figure", path: Location) -> None:
    """Write a figure with the mark by which a later one knows that it may replace it."""
    with draft_path(check_output(path, FIGURE_KINDS)) as draft:
        figure.savefig(draft, metadata={"Creator": FIGURE_MARK})


def open_result(path: Location) -> xr.Dataset | pd.DataFrame:
    """Open what `save` or a command's `--out` wrote.

    Args:
        path: A `.zarr` or `.h5` file, on a disk or at a URL, or a local `.csv` or `.parquet` file.

    Returns:
        The result as it was saved: lazy arrays in which a damaged chunk is an error, or the table of `to_table`.

    Examples:
        >>> ss.save(ss.dla(run), "dla.zarr")
        >>> ss.open_result("dla.zarr")["mlp"].dims
        ('prompt', 'step', 'layer')
    """
    if is_array_file(path):
        return open_arrays(path)
    path = local_path(path)
    require_choice(f"kind of result file for {path.name}:", path.suffix.lower(), RESULT_KINDS)
    if not path.is_file():
        raise StepstoreError(f"No result at {path}; check the path. For a run, use open_run.")
    try:
        if path.suffix.lower() == ".parquet":
            return pd.read_parquet(path)
        table = pd.read_csv(path, dtype=str, keep_default_na=False, na_values=[""])
    except (ValueError, pyarrow.ArrowException) as error:
        raise StepstoreError(f"Cannot read {path} ({first_line(error)}); save it again.") from error
    return with_whole_numbers(pd.DataFrame({without_guard(name): _typed(column) for name, column in table.items()}))


def _typed(column: pd.Series) -> pd.Series:
    """Convert a column of a CSV file as we wrote it. A label such as `01` or `1.10` stays text."""
    filled = column.dropna()
    if len(filled) == len(column) and filled.isin(["True", "False"]).all():
        return column == "True"
    if filled.str.fullmatch(_INTEGER).all():
        return column.astype(int if len(filled) == len(column) else float)
    if filled.str.fullmatch(_FLOAT).all():
        return column.astype(float)
    return column.map(without_guard)


def write_table(pieces: Iterable[pd.DataFrame], path: Location) -> None:
    """Write a result's table. It may replace an earlier result, or a table with the very same columns."""
    rest = iter(pieces)
    first = next(rest)
    path = check_output(path, TABLE_KINDS, may_replace=partial(_has_columns_of, first))
    overwrite_table(itertools.chain([first], rest), path)


def _has_columns_of(table: pd.DataFrame, path: Path) -> bool:
    return list(map(without_guard, table_columns(path))) == list(map(str, table))


def overwrite_table(pieces: Iterable[pd.DataFrame], path: Path) -> None:
    """Write tables with the same columns in place of whatever is at a path, holding one in memory at a time."""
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
