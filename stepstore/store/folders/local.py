"""Folders on a local disk."""

import errno
import os
import shutil
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from stepstore.store.folders.base import ByteRange, Folder, Upload, has_stem

_SMALL_FILE = 1 << 20
_NO_SYNC = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EBADF)


class LocalFolder(Folder):
    """A folder on a local or mounted disk."""

    writable = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(Path(path).expanduser()))
        self.location = self.path.as_posix()

    def __truediv__(self, key: str) -> "LocalFolder":
        return LocalFolder(self.path / key)

    @property
    def parent(self) -> "LocalFolder":
        return LocalFolder(self.path.parent)

    @property
    def link_target(self) -> "LocalFolder":
        return LocalFolder(self.path.resolve()) if self.path.is_symlink() else self

    def get(self, key: str, byte_range: ByteRange | None = None) -> bytes | None:
        (data,) = self.get_each(key, [byte_range])
        return data

    def get_each(self, key: str, byte_ranges: Iterable[ByteRange | None]) -> Iterator[bytes | None]:
        # The file is opened only once. On a cluster's file system, each opening is a request to a server.
        try:
            with open(f"{self.location}/{key}", "rb") as file:
                for byte_range in byte_ranges:
                    file.seek(byte_range[0] if byte_range else 0)
                    yield file.read(byte_range[1] - byte_range[0] if byte_range else None)
        except (FileNotFoundError, NotADirectoryError):
            yield from (None for _ in byte_ranges)

    def size(self, key: str) -> int | None:
        path = self.path / key
        return path.stat().st_size if path.is_file() else None

    def walk(self, prefix: str = "") -> list[str]:
        return sorted(
            Path(folder, name).relative_to(self.path).as_posix()
            for folder, _, names in os.walk(self.path / prefix)
            for name in names
        )

    def children(self) -> list[str]:
        return sorted(entry.name for entry in _entries(self.path) if entry.is_dir())

    def upload(self, key: str, most_bytes: int = 0) -> "LocalUpload":
        return LocalUpload(self.path / key)

    def delete(self, key: str) -> None:
        path = self.path / key
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def clear(self, stem: str, key: str | None = None) -> None:
        path = self.path / stem
        for entry in _entries(path.parent):
            if has_stem(entry.name.removeprefix("."), path.name):
                self.delete(entry.path)

    def sync(self, keys: Iterable[str]) -> None:
        # A file's name is stored in its directory, so all the directories above it are synced too.
        for path in {self.path / part for key in keys for part in (Path(key), *Path(key).parents)}:
            if path.exists():
                sync_path(path)

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(path for path in (self.path, *self.path.parents) if path.exists())).free


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def sync_path(path: Path) -> None:
    """Wait until a file, or the names in a folder, are on disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    except PermissionError:
        return  # Windows cannot open a folder, and needs no sync of one.
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NO_SYNC:  # Some network and FUSE file systems offer no sync, above all of folders.
            raise
    finally:
        os.close(descriptor)


class LocalUpload(Upload):
    """A file under a hidden name, which is renamed into place when it is finished.

    The file is opened anew for each write. A job may have thousands of uploads, and a process only 256 open files.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._draft = path, path.with_name(f".{path.name}.{uuid.uuid4().hex}")
        self._size, self._lock = 0, threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        self._draft.touch()

    def append(self, parts: Sequence[bytes]) -> int:
        with self._lock:
            start, self._size = self._size, self._size + sum(map(len, parts))
        with open(self._draft, "r+b") as file:
            file.seek(start)
            file.writelines(parts)
            file.flush()
            # This starts writing the new pages, and drops the older ones from the page cache. Linux then reuses the
            # same few pages, where it would have to find, clear and later reclaim a new one for every 4 kB.
            if self._size >= _SMALL_FILE and hasattr(os, "posix_fadvise"):
                with suppress(OSError):  # It is only advice, which a file system may refuse.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return start

    def finish(self, *, durably: bool = False) -> None:
        if durably:
            sync_path(self._draft)
        self._draft.replace(self._path)

    def discard(self) -> None:
        with suppress(OSError):
            self._draft.unlink()
