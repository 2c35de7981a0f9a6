"""The destination of an export, which opens as a store only once it is whole. Until then it can be resumed."""

import logging
import os
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from stepstore.errors import StepstoreError
from stepstore.store.folders.base import ByteRange, Folder, Upload
from stepstore.store.folders.drafts import draft_path
from stepstore.store.folders.local import LocalFolder, sync_path
from stepstore.store.folders.overlapping import map_requests
from stepstore.store.folders.zipped import seal_of_names
from stepstore.store.format import records
from stepstore.store.writing.claims import claim

_PLAN, _CLAIM = ".export", ".claim"
_WITHHELD = f".withheld.{records.METADATA}"
Draft = tuple[Folder, Callable[[], None]]
"""A folder to write into, and a function that raises if this export has lost its claim on it."""
log = logging.getLogger("stepstore")


class _Withholding(Folder):
    """A folder at a URL in which every zarr.json has another name, so that nothing in it can be opened yet."""

    writable = is_remote = True

    def __init__(self, folder: Folder) -> None:
        self._folder, self.location = folder, folder.location

    def __truediv__(self, key: str) -> "_Withholding":
        return _Withholding(self._folder / key)

    @property
    def parent(self) -> "_Withholding":
        return _Withholding(self._folder.parent)

    def get(self, key: str, byte_range: ByteRange | None = None) -> bytes | None:
        return self._folder.get(_withheld(key), byte_range)

    def size(self, key: str) -> int | None:
        return self._folder.size(_withheld(key))

    def walk(self, prefix: str = "") -> list[str]:
        return self._folder.walk(prefix)

    def children(self) -> list[str]:
        return self._folder.children()

    def upload(self, key: str, most_bytes: int = 0) -> Upload:
        return self._folder.upload(_withheld(key), most_bytes)

    def delete(self, key: str) -> None:
        self._folder.delete(_withheld(key))

    def clear(self, stem: str, key: str | None = None) -> None:
        self._folder.clear(stem, key)

    def sync(self, keys: Iterable[str]) -> None:
        self._folder.sync(map(_withheld, keys))

    def publish(self) -> None:
        """Give the metadata its real names, the deepest first, so that the store's own zarr.json comes last."""
        folder = self._folder
        withheld = [key for key in folder.walk() if key.endswith(_WITHHELD)]

        def copy(key: str) -> None:
            folder.put(key.removesuffix(_WITHHELD) + records.METADATA, folder.get(key) or b"")

        for depth in sorted({key.count("/") for key in withheld}, reverse=True):
            list(map_requests(folder, copy, [key for key in withheld if key.count("/") == depth]))
        folder.delete(_PLAN)  # The export is whole now, and needs the withheld copies no longer.
        list(map_requests(folder, folder.delete, withheld))


def _withheld(key: str) -> str:
    above, slash, name = key.rpartition("/")
    return above + slash + _WITHHELD if name == records.METADATA else key


def require_unused(destination: Folder) -> None:
    """Refuse a destination that cannot be written, or that holds anything but an unfinished export."""
    is_file = destination.parent.size(destination.name) is not None
    if not is_file:
        destination.require_writable()
    if is_file or (set(destination.walk()) - {_CLAIM} and destination.size(_PLAN) is None):
        raise StepstoreError(f"{destination} exists already; remove it, or choose another destination.")


def draft_store(destination: Folder, plan: str, sources: Iterable[Folder]) -> AbstractContextManager[Draft]:
    """Open a folder to write a store into. The store appears at the destination only if no error occurs.

    `plan` is a hash of what is to be written. If an earlier attempt had the same, the folder has what that wrote.
    """
    if not isinstance(destination, LocalFolder):
        return _remote_draft(destination, plan)
    path = destination.path.resolve()
    scratch = LocalFolder(path.with_name(f".{path.name}.partial"))
    is_foreign = scratch.size(_PLAN) is None and any(not key.startswith(".") for key in scratch.walk())
    is_read = any(
        isinstance(each, LocalFolder) and each.path.resolve().is_relative_to(scratch.path) for each in sources
    )
    if is_foreign or is_read:
        raise StepstoreError(
            f"The export needs {scratch} for its unfinished copy; move that, or choose another destination."
        )
    return _local_draft(path, scratch, plan)


@contextmanager
def _remote_draft(destination: Folder, plan: str) -> Iterator[Draft]:
    # An export is the only way to get a store onto a server that has no conditional writes.
    with claim(destination, _CLAIM, conditional=False) as check:
        require_unused(destination)  # Another export may have finished in the meantime.
        if destination.get(_PLAN) not in (None, plan.encode()):
            raise StepstoreError(
                f"{destination} holds part of another export, with other options or of a source that has changed; "
                "remove it, or choose another destination."
            )
        destination.put(_PLAN, plan.encode())
        draft = _Withholding(destination)
        yield draft, check
        check()
        draft.publish()


@contextmanager
def _local_draft(path: Path, scratch: LocalFolder, plan: str) -> Iterator[Draft]:
    """Yield a folder inside `scratch`. It then gets the path's name, or is packed into a zip file there."""
    draft = scratch / "store"
    with claim(scratch, _CLAIM) as check:
        if scratch.get(_PLAN) != plan.encode():
            scratch.delete(draft.name)
            scratch.put(_PLAN, plan.encode(), durably=True)
        try:
            yield draft, check
            _move(draft, path)
        except BaseException:
            if any(records.COMMITS in key for key in draft.walk()):
                log.warning("What is copied so far stays in %s, and the same command goes on from there.", scratch)
            else:
                shutil.rmtree(scratch.path, ignore_errors=True)
            raise
    shutil.rmtree(scratch.path)


def _move(draft: LocalFolder, path: Path) -> None:
    for key in (key for key in draft.walk() if "/." in f"/{key}"):  # A killed attempt was still writing these.
        draft.delete(key)
    if path.suffix.lower() == ".zip":
        _pack(draft, path)
        return
    require_unused(LocalFolder(path))
    for folder, _, _ in os.walk(path, topdown=False):  # The path had no files, but may have empty folders.
        Path(folder).rmdir()
    draft.path.replace(path)
    sync_path(path.parent)


def _pack(folder: LocalFolder, path: Path) -> None:
    # Members are not deflated. Chunks are compressed already, and this way they can be read by byte range.
    with draft_path(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for key in folder.walk():
            archive.write(folder.path / key, key)
        archive.infolist()[0].comment = seal_of_names(archive)
        require_unused(LocalFolder(path))  # Something may have appeared there in the meantime.
