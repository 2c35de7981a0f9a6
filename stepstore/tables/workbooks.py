"""Reading the one sheet of an xlsx workbook that has the needed columns."""

import zipfile
from contextlib import closing
from pathlib import Path
from typing import Any

from stepstore.errors import StepstoreError, first_line
from stepstore.selection.cells import MAX_CELL_SIZE, TOO_LARGE, Untyped
from stepstore.tables.grids import Grid, below_header, header_position, is_filled
from stepstore.tables.table import Needs, Numbered, check_cells, filled_rows
from stepstore.tables.text_files import check_file_size


def read_workbook(path: Path, needs: Needs) -> Numbered:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            check_file_size(path, sum(member.file_size for member in archive.infolist()))
        with closing(load_workbook(path, read_only=True, data_only=True, keep_links=False)) as book:
            sheets = book.worksheets
            fitting = [sheet for sheet in sheets if header_position(_rows(path, sheet), needs) is not None]
            if len(fitting) > 1:
                names = [sheet.title for sheet in fitting]
                raise StepstoreError(f"{path} has the needed columns on the sheets {names}; keep one of them.")
            yield from below_header(path, _rows(path, (fitting or sheets)[0]), needs)
    except (zipfile.BadZipFile, LookupError, ValueError, SyntaxError, OverflowError) as error:  # Bad XML is syntax.
        raise StepstoreError(f"{path} is no readable workbook ({first_line(error):.200}); save it again.") from None


def _rows(path: Path, sheet: Any) -> Grid:
    """Yield a sheet's filled rows one by one. As a whole grid, one cell in its far corner would take gigabytes."""
    sheet.reset_dimensions()
    return filled_rows(path, _all_rows(path, sheet), is_filled)


def _all_rows(path: Path, sheet: Any) -> Grid:
    n_cells = 0
    for number, row in enumerate(sheet.rows, 1):
        n_cells += len(row)
        check_cells(path, n_cells)
        cells = [_cell_text(cell) for cell in row]
        if max(map(len, cells), default=0) > MAX_CELL_SIZE:
            raise StepstoreError(f"{path}, row {number}, {TOO_LARGE}.")
        # A workbook leaves out a row's last cells if they are empty. One cell alone would be taken for a broken row.
        yield number, [*cells, ""]


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # An error such as #N/A counts as empty.
        return ""
    if isinstance(value, str):  # Excel writes a carriage return as _x000D_, which openpyxl leaves in.
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")
    return Untyped(int(value) if isinstance(value, float) and value.is_integer() else value)
