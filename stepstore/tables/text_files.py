"""The text of a file that may be compressed, and its lines."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from stepstore.errors import StepstoreError, first_line
from stepstore.selection.cells import MAX_CELL_SIZE

MAX_FILE_BYTES = 1 << 30
_PIECE_BYTES = 1 << 24
# The search for a line's end gives up once the line is too long.
_LINE = re.compile(rf"(?!\Z)[^\r\n]{{0,{MAX_CELL_SIZE + 1}}}+(?:\r\n?|\n)?")


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def check_file_size(path: Path, n_bytes: int) -> None:
    if n_bytes > MAX_FILE_BYTES:
        raise StepstoreError(f"{path} is larger than 1 GiB, or unpacks to more; split it into several runs.")


def read_exact_text(path: Path) -> str:
    """Read a text whose line breaks stay as they are, since some may be part of a cell."""
    data = bytearray()
    try:
        with gzip.open(path) if is_gzipped(path) else open(path, "rb") as file:
            while piece := file.read(_PIECE_BYTES):
                check_file_size(path, len(data) + len(piece))
                data += piece
        text = data.decode("utf-8-sig")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise StepstoreError(f"{path} is no whole gzip file ({first_line(error)}); copy it again.") from None
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        raise StepstoreError(f"{path}, row {row}, is not UTF-8 text; save the file as UTF-8.") from None
    if "\0" in text:
        raise StepstoreError(f"{path} holds NUL bytes, so it is not UTF-8 text; save the file as UTF-8.")
    return text


def read_text(path: Path) -> str:
    return read_exact_text(path).replace("\r\n", "\n").replace("\r", "\n")


def lines_of(path: Path, text: str) -> Iterator[str]:
    """Yield a text's lines with their line breaks, without holding a second copy of it."""
    for number, line in enumerate(_LINE.finditer(text), 1):
        if line.end() - line.start() > MAX_CELL_SIZE:
            raise StepstoreError(f"{path}, row {number}, has over {MAX_CELL_SIZE:,} characters; shorten or remove it.")
        yield line[0]
