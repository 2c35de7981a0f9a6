"""Local files and folders that appear only when they are whole."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stepstore.errors import StepstoreError
from stepstore.store.folders.locations import Location


def local_path(path: Location) -> Path:
    """Return the path of a local output, and refuse a URL."""
    if "://" in str(path):
        raise StepstoreError(f"{path} is a URL, and results are written to this machine; give a local path.")
    return Path(path).expanduser()


def require_own_folder(folder: Path, mark: str) -> None:
    """Refuse an output folder unless it is empty, or an earlier attempt left the file named `mark` in it."""
    if folder.is_file() or (any(folder.glob("[!.]*")) and not (folder / mark).exists()):
        raise StepstoreError(f"{folder} holds something else; choose a new or empty folder as --out.")


@contextmanager
def draft_path(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path`. If no error occurs, the file or folder made there replaces `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    scratch.mkdir()
    try:
        yield scratch / path.name
        if path.is_dir():
            path.rename(scratch / ".replaced")
        (scratch / path.name).replace(path)
    finally:
        shutil.rmtree(scratch)
