"""Local files and folders that appear only when they are whole."""

import glob
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from stepstore.errors import StepstoreError
from stepstore.messages.url_secrets import without_secrets
from stepstore.store.folders.local import sync_path
from stepstore.store.folders.locations import Location


def local_path(path: Location) -> Path:
    """Return the path of a local output, and refuse a URL."""
    if "://" in str(path):
        raise StepstoreError(
            f"{without_secrets(str(path))} is a URL, and results are written to this machine; give a local path."
        )
    return Path(path).expanduser()


def require_own_folder(folder: Path, mark: str) -> None:
    """Refuse an output folder unless it is empty, or an earlier attempt left the file named `mark` in it."""
    if folder.is_file() or (any(folder.glob("[!.]*")) and not (folder / mark).exists()):
        raise StepstoreError(f"{folder} holds something else; choose a new or empty folder as `out=`.")


@contextmanager
def draft_path(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path`. If no error occurs, the file or folder made there replaces `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    stem = f".{path.name}.{socket.gethostname()}."
    _remove_drafts_of_the_dead(path.parent, stem)
    scratch = Path(tempfile.mkdtemp(prefix=f"{stem}{os.getpid()}.", dir=path.parent))
    try:
        yield scratch / path.name
        for written in (scratch / path.name, *(scratch / path.name).rglob("*")):
            sync_path(written)
        if path.is_dir():
            path.rename(scratch / ".replaced")
        (scratch / path.name).replace(path)
        sync_path(path.parent)
    finally:
        shutil.rmtree(scratch)


def _remove_drafts_of_the_dead(folder: Path, stem: str) -> None:
    """Remove the drafts of one path that killed processes of this machine have left."""
    for draft in folder.glob(f"{glob.escape(stem)}*"):
        process = draft.name.removeprefix(stem).partition(".")[0]
        if process.isdecimal() and not psutil.pid_exists(int(process)):
            shutil.rmtree(draft, ignore_errors=True)
