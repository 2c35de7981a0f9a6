"""Folders on a local disk."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

from stepstore.store.folders import page_cache
from stepstore.store.folders.base import Folder


class LocalFolder(Folder):
    """A folder on a local or mounted disk. A file is written under a hidden name, and then renamed into place."""

    writable = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(Path(path).expanduser()))
        self.location = self.path.as_posix()

    def __truediv__(self, key: str) -> "LocalFolder":
        return LocalFolder(self.path / key)

    @property
    def parent(self) -> "LocalFolder":
        return LocalFolder(self.path.parent)

    def get(self, key: str, byte_range: tuple[int, int] | None = None) -> bytes | None:
        try:
            with open(f"{self.location}/{key}", "rb", buffering=0) as file:
                if byte_range is None:
                    return file.readall()
                return os.pread(file.fileno(), byte_range[1] - byte_range[0], byte_range[0])
        except (FileNotFoundError, NotADirectoryError):
            return None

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
        return sorted(path.name for path in self.path.glob("*") if path.is_dir())

    def put(self, key: str, parts: Iterable[bytes]) -> None:
        self._write(key, parts, page_cache.let_go)

    def put_durably(self, key: str, data: bytes) -> None:
        self._write(key, [data], os.fsync)
        self.sync([key])

    def _write(self, key: str, parts: Iterable[bytes], settle: Callable[[int], None]) -> None:
        """Write a file, and call `settle` with its descriptor before the file gets its real name."""
        path = self.path / key
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
        try:
            with open(draft, "wb") as file:
                file.writelines(parts)
                file.flush()
                settle(file.fileno())
                size = file.tell()
            draft.replace(path)
            page_cache.note_written(path, size)
        finally:
            draft.unlink(missing_ok=True)

    def delete(self, key: str) -> None:
        path = self.path / key
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def sync(self, keys: Iterable[str]) -> None:
        # A file's name is stored in its directory, so all the directories above it are synced too.
        for path in {self.path / part for key in keys for part in (Path(key), *Path(key).parents)}:
            if path.exists():
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(path for path in (self.path, *self.path.parents) if path.exists())).free
