"""The interface of a place that holds a store's objects."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from stepstore.errors import StepstoreError


class Folder(ABC):
    """Objects under one path or URL, named by keys with forward slashes. Read-only unless a subclass writes."""

    location: str
    writable = False
    listable = True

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
    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes | None:
        """The object, or its bytes from start to stop; fewer if it is shorter; None if it is absent."""

    @abstractmethod
    def size(self, key: str) -> int | None: ...

    @abstractmethod
    def walk(self, prefix: str = "") -> list[str]:
        """The keys of all objects below a prefix."""

    def children(self) -> list[str]:
        """The names of the folders directly inside this one."""
        return sorted({key.partition("/")[0] for key in self.walk() if "/" in key})

    def put(self, key: str, parts: Iterable[bytes]) -> None:
        """Write an object, which appears whole or not at all."""
        self.require_writable()

    def put_durably(self, key: str, data: bytes) -> None:
        """Write an object that is whole or absent even after a power cut, and is on disk when this returns."""
        self.put(key, [data])

    def delete(self, key: str) -> None:
        """Remove an object, or all below a prefix, if there is any."""
        self.require_writable()

    def sync(self, keys: Iterable[str]) -> None:
        """Make earlier puts and deletes of these keys survive a power cut."""
        self.require_writable()

    def free_bytes(self) -> int | None:
        return None

    def require_writable(self) -> None:
        if not self.writable:
            raise StepstoreError(f"{self} is read-only; write to a local folder or an s3:// URL (--store).")
