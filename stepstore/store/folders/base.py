"""The interface of a place that holds a store's objects."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from stepstore.errors import StepstoreError


class Folder(ABC):
    """The objects under one path or URL. An object is a file, and its key is its relative path with forward slashes.

    A folder is read-only unless a subclass implements the methods that write.
    """

    location: str
    writable = False
    listable = True
    """Whether the folder can list its contents. A plain web server cannot."""

    def __str__(self) -> str:
        return self.location

    @property
    def name(self) -> str:
        return self.location.rstrip("/").rpartition("/")[2]

    @abstractmethod
    def __truediv__(self, key: str) -> "Folder": ...

    @property
    @abstractmethod
    def parent(self) -> "Folder": ...

    @abstractmethod
    def get(self, key: str, byte_range: tuple[int, int] | None = None) -> bytes | None:
        """Return an object, or None if it is absent. With a (start, stop) range, return those bytes that exist."""

    @abstractmethod
    def size(self, key: str) -> int | None: ...

    @abstractmethod
    def walk(self, prefix: str = "") -> list[str]:
        """Return the sorted keys of all objects below a prefix."""

    def children(self) -> list[str]:
        """Return the names of the folders directly inside this one."""
        return sorted({key.partition("/")[0] for key in self.walk() if "/" in key})

    def put(self, key: str, parts: Iterable[bytes]) -> None:
        """Write an object from its parts. Readers see it whole or not at all."""
        self.require_writable()

    def put_durably(self, key: str, data: bytes) -> None:
        """Write an object that is whole or absent even after a power cut, and is on disk when this returns."""
        self.put(key, [data])

    def delete(self, key: str) -> None:
        """Remove an object, or everything below a prefix. It is no error if nothing is there."""
        self.require_writable()

    def sync(self, keys: Iterable[str]) -> None:
        """Make earlier puts and deletes of these keys survive a power cut."""
        self.require_writable()

    def free_bytes(self) -> int | None:
        """Return the free space, or None if it is unknown or unlimited."""
        return None

    def require_writable(self) -> None:
        if not self.writable:
            raise StepstoreError(f"{self} is read-only; write to a local folder or an s3:// URL (--store).")
