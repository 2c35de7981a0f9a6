"""Reading a store inside a zip file, without unpacking or downloading the file."""

import bisect
import io
import lzma
import os
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stepstore.errors import DamagedStoreError
from stepstore.store.folders.base import ByteRange, Folder
from stepstore.store.folders.cache import cache, new_scope

_HEADER_BYTES = 30  # A member's local header has this size, and ends with the lengths of its name and extra field.
_BYTES_OF_A_MEMBER = 700
_SMALL_MEMBER = 1 << 20
_SEAL = b"stepstore names "
_CORRUPT = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, RuntimeError, ValueError)
"""What zipfile raises for changed bytes. It may take them for an unknown compression, or for a password's flag."""


def seal_of_names(file: zipfile.ZipFile) -> bytes:
    """Return a checksum of a zip file's list of members, which the format lacks.

    An export makes it the first member's comment. One for the whole file would cost every reader another request.
    """
    return _SEAL + b"%08x" % zlib.crc32("\n".join(file.namelist()).encode())


class SeekableObject(io.RawIOBase):
    """Presents an object of any folder as a file, so that a library reads only the parts that it needs."""

    def __init__(self, folder: Folder, key: str, size: int) -> None:
        self._folder, self._key, self._size, self._position = folder, key, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._size, self._position + len(buffer))
        data = (self._folder.get(self._key, (self._position, stop)) or b"") if self._position < stop else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Unpacked:
    """Temporary copies of the large compressed members of a zip file. They are removed together with this object.

    A compressed member can be read only from its start. Without a copy, each chunk of a shard would cost the whole.
    """

    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file, self._folder = file, Path(tempfile.gettempdir(), f"stepstore-{new_scope()}")
        weakref.finalize(self, _remove_own, self._folder, os.getpid())

    def path_of(self, member: zipfile.ZipInfo) -> Path:
        path = self._folder / str(member.header_offset)  # Its name could be any path at all.
        with cache.turn(path):
            if not path.exists():
                self._folder.mkdir(mode=0o700, exist_ok=True)
                with self._file.open(member) as packed, path.with_suffix(".part").open("wb") as copy:
                    shutil.copyfileobj(packed, copy, 8 * _SMALL_MEMBER)
                path.with_suffix(".part").replace(path)
        return path


def _remove_own(folder: Path, process: int) -> None:
    if os.getpid() == process:  # A forked process must leave its parent's copies alone.
        shutil.rmtree(folder, ignore_errors=True)


@dataclass(frozen=True)
class _Directory:
    """What a zip file says that it holds."""

    file: zipfile.ZipFile
    members: dict[str, zipfile.ZipInfo]
    keys: list[str]
    """The keys of `members`, sorted."""
    unpacked: _Unpacked


@dataclass(frozen=True)
class Archive:
    """A zip file. A process reads its directory and each member's header only once."""

    folder: Folder
    key: str
    size: int
    scope: str = field(default_factory=new_scope)

    @property
    def directory(self) -> _Directory:
        return cache.remembered(self.scope, self._read_directory, lambda found: _BYTES_OF_A_MEMBER * len(found.keys))

    def _read_directory(self) -> _Directory:
        try:
            file = zipfile.ZipFile(SeekableObject(self.folder, self.key, self.size))
            comment = next((member.comment for member in file.infolist()), b"")
            is_as_sealed = not comment.startswith(_SEAL) or comment == seal_of_names(file)
            if not is_as_sealed or any(not 0 <= member.header_offset < self.size for member in file.infolist()):
                raise zipfile.BadZipFile("Its list of members was changed")
        except _CORRUPT as error:
            raise DamagedStoreError(f"{self.folder / self.key} is not a whole zip file; copy it again.") from error
        files = [member for member in file.infolist() if not member.is_dir()]
        # Zipping a store by hand puts its folder's name before every key, so that prefix is removed.
        roots = [member.filename for member in files if member.filename.rpartition("/")[2] == "zarr.json"]
        top = min(roots, key=len, default="").removesuffix("zarr.json")
        members = {member.filename.removeprefix(top): member for member in files}
        return _Directory(file, members, sorted(members), _Unpacked(file))

    def read(self, member: zipfile.ZipInfo, start: int, stop: int) -> bytes:
        """Return a range of one member's uncompressed bytes."""
        try:
            if member.compress_type != zipfile.ZIP_STORED:
                directory, is_small = self.directory, member.file_size <= _SMALL_MEMBER
                with directory.file.open(member) if is_small else directory.unpacked.path_of(member).open("rb") as file:
                    file.seek(start)
                    return file.read(stop - start)
            # zipfile seeks by reading, which would fetch a whole shard to get one chunk.
            offset = cache.remembered((self.scope, member.filename), lambda: self._data_offset(member), lambda _: 0)
            return self.folder.get(self.key, (offset + start, offset + stop)) or b""
        except _CORRUPT as error:
            raise DamagedStoreError(f"{member.filename} in {self.key} is corrupt; copy the zip again.") from error

    def _data_offset(self, member: zipfile.ZipInfo) -> int:
        header = self.folder.get(self.key, (member.header_offset, member.header_offset + _HEADER_BYTES))
        return member.header_offset + _HEADER_BYTES + int(sum(struct.unpack("<26xHH", header or b"")))


class ZipFolder(Folder):
    """A read-only folder inside a zip file."""

    def __init__(self, archive: Archive, prefix: str = "") -> None:
        self._archive, self._prefix = archive, prefix.strip("/")
        self.location = f"{archive.folder / archive.key}/{self._prefix}".rstrip("/")
        self.is_remote = archive.folder.is_remote

    def _path(self, key: str) -> str:
        return f"{self._prefix}/{key}".strip("/")

    @property
    def name(self) -> str:
        return self._prefix.rpartition("/")[2] or self._archive.key

    def __truediv__(self, key: str) -> "ZipFolder":
        return ZipFolder(self._archive, self._path(key))

    @property
    def parent(self) -> "ZipFolder":
        return ZipFolder(self._archive, self._prefix.rpartition("/")[0])

    def get(self, key: str, byte_range: ByteRange | None = None) -> bytes | None:
        member = self._archive.directory.members.get(self._path(key))
        if member is None:
            return None
        start, stop = (min(end, member.file_size) for end in byte_range or (0, member.file_size))
        return self._archive.read(member, start, stop) if start < stop else b""

    def size(self, key: str) -> int | None:
        member = self._archive.directory.members.get(self._path(key))
        return member.file_size if member else None

    def walk(self, prefix: str = "") -> list[str]:
        keys, below = self._archive.directory.keys, f"{self._path(prefix)}/".lstrip("/")
        found = keys[bisect.bisect_left(keys, below) : bisect.bisect_left(keys, f"{below}\U0010ffff")]
        return [path[len(self._prefix) :].lstrip("/") for path in found]
