"""Reading a store inside a zip file, without unpacking or downloading the file."""

import io
import struct
import zipfile
import zlib
from functools import cached_property
from typing import Any

from stepstore.errors import DamagedStoreError, StepstoreError
from stepstore.store.folders.base import Folder

_HEADER_BYTES = 30  # A member's local header has this size, and ends with the lengths of its name and extra field.


class _SeekableObject(io.RawIOBase):
    """Presents an object of any folder as a file, so that `zipfile` reads only the parts that it needs."""

    def __init__(self, folder: Folder, key: str, size: int) -> None:
        self._folder, self._key, self._size, self._position = folder, key, size, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        stop = self._size if size < 0 else min(self._size, self._position + size)
        byte_range, self._position = (self._position, stop), stop
        return (self._folder.get(self._key, byte_range) or b"") if byte_range[0] < stop else b""


class Archive:
    """A zip file and its directory of members, which is read only once."""

    def __init__(self, folder: Folder, key: str) -> None:
        self.folder, self.key = folder, key

    def __reduce__(self) -> tuple[Any, ...]:
        return Archive, (self.folder, self.key)

    @cached_property
    def _zip(self) -> zipfile.ZipFile:
        try:
            return zipfile.ZipFile(_SeekableObject(self.folder, self.key, self.folder.size(self.key) or 0))
        except zipfile.BadZipFile as error:
            raise StepstoreError(f"{self.folder}/{self.key} is not a whole zip file; copy it again.") from error

    @cached_property
    def members(self) -> dict[str, zipfile.ZipInfo]:
        files = [member for member in self._zip.infolist() if not member.is_dir()]
        # Zipping a store by hand puts its folder's name before every key, so that prefix is removed.
        roots = [member.filename for member in files if member.filename.rpartition("/")[2] == "zarr.json"]
        top = min(roots, key=len, default="").removesuffix("zarr.json")
        return {member.filename.removeprefix(top): member for member in files}

    def read(self, member: zipfile.ZipInfo, start: int, stop: int) -> bytes:
        """Return a range of one member's uncompressed bytes."""
        try:
            if member.compress_type != zipfile.ZIP_STORED:
                with self._zip.open(member) as file:
                    file.seek(start)
                    return file.read(stop - start)
            # zipfile seeks by reading, which would fetch a whole shard to get one chunk.
            header = self.folder.get(self.key, (member.header_offset, member.header_offset + _HEADER_BYTES))
            offset = member.header_offset + _HEADER_BYTES + sum(struct.unpack("<26xHH", header or b""))
            return self.folder.get(self.key, (offset + start, offset + stop)) or b""
        except (zipfile.BadZipFile, zlib.error, struct.error) as error:
            raise DamagedStoreError(f"{member.filename} in {self.key} is corrupt; copy the zip again.") from error


class ZipFolder(Folder):
    """A read-only folder inside a zip file."""

    def __init__(self, archive: Archive, prefix: str = "") -> None:
        self._archive, self._prefix = archive, prefix.strip("/")
        self.location = f"{archive.folder}/{archive.key}/{self._prefix}".rstrip("/")

    def _path(self, key: str) -> str:
        return f"{self._prefix}/{key}".strip("/")

    def __truediv__(self, key: str) -> "ZipFolder":
        return ZipFolder(self._archive, self._path(key))

    @property
    def parent(self) -> "ZipFolder":
        return ZipFolder(self._archive, self._prefix.rpartition("/")[0])

    def get(self, key: str, byte_range: tuple[int, int] | None = None) -> bytes | None:
        member = self._archive.members.get(self._path(key))
        if member is None:
            return None
        start, stop = (min(end, member.file_size) for end in byte_range or (0, member.file_size))
        return self._archive.read(member, start, stop) if start < stop else b""

    def size(self, key: str) -> int | None:
        member = self._archive.members.get(self._path(key))
        return member.file_size if member else None

    def walk(self, prefix: str = "") -> list[str]:
        below = f"{self._path(prefix)}/".lstrip("/")
        return sorted(path[len(self._prefix) :].lstrip("/") for path in self._archive.members if path.startswith(below))
