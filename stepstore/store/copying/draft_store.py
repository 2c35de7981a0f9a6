"""The destination of an export, which opens as a store only once it is whole."""

import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from stepstore.errors import StepstoreError
from stepstore.store.folders.base import Folder
from stepstore.store.folders.drafts import draft_path
from stepstore.store.folders.local import LocalFolder
from stepstore.store.format import records

Put = Callable[[str, Iterable[bytes]], None]


@dataclass
class _Shared:
    put: Put
    withheld: dict[str, bytes] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)


class DraftFolder(Folder):
    """Passes data on, but holds back all Zarr metadata, without which nothing opens, until `publish`."""

    writable = True

    def __init__(self, shared: _Shared, prefix: str = "") -> None:
        self._shared, self._prefix, self.location = shared, prefix, f"draft/{prefix}"

    def __truediv__(self, key: str) -> "DraftFolder":
        return DraftFolder(self._shared, f"{self._prefix}{key}/")

    @property
    def parent(self) -> "DraftFolder":
        above = self._prefix.rstrip("/").rpartition("/")[0]
        return DraftFolder(self._shared, above and f"{above}/")

    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes | None:
        return self._shared.withheld.get(self._prefix + key)

    def size(self, key: str) -> int | None:
        data = self.get(key)
        return self._shared.sizes.get(self._prefix + key) if data is None else len(data)

    def walk(self, prefix: str = "") -> list[str]:
        keys = [key for key in list(self._shared.withheld) if key.startswith(self._prefix + prefix)]
        return sorted(key.removeprefix(self._prefix) for key in keys)

    def put(self, key: str, parts: Iterable[bytes]) -> None:
        if key.rpartition("/")[2] == records.METADATA:
            self._shared.withheld[self._prefix + key] = b"".join(parts)
        else:
            data = b"".join(parts)
            self._shared.put(self._prefix + key, [data])
            self._shared.sizes[self._prefix + key] = len(data)

    def delete(self, key: str) -> None:
        """A draft starts empty, so there is nothing to clear."""

    def sync(self, keys: Iterable[str]) -> None:
        """Nothing in a draft counts before it is published."""

    @property
    def bytes_written(self) -> int:
        return sum(self._shared.sizes.values())

    def publish(self) -> None:
        for key in sorted(self._shared.withheld, key=lambda key: -key.count("/")):
            self._shared.put(key, [self._shared.withheld[key]])


def require_unused(destination: Folder) -> None:
    if destination.parent.size(destination.name) is not None or (destination.listable and destination.walk()):
        raise StepstoreError(f"{destination} exists already; remove it, or choose another destination.")
    destination.require_writable()


@contextmanager
def draft_store(destination: Folder) -> Iterator[DraftFolder]:
    with _sink(destination) as put:
        draft = DraftFolder(_Shared(put))
        yield draft
        draft.publish()


@contextmanager
def _sink(destination: Folder) -> Iterator[Put]:
    if not isinstance(destination, LocalFolder):
        try:
            yield destination.put
        except BaseException:
            for key in destination.walk():
                destination.delete(key)
            raise
    elif destination.path.suffix.lower() == ".zip":
        lock = threading.Lock()
        # Stored, not deflated: chunks are compressed already, and stay readable by byte range.
        with draft_path(destination.path) as path, zipfile.ZipFile(path, "w") as archive:

            def put(key: str, parts: Iterable[bytes]) -> None:
                with lock:
                    archive.writestr(key, b"".join(parts))

            yield put
    else:
        with draft_path(destination.path) as path:
            folder = LocalFolder(path)
            yield folder.put
            folder.sync(folder.walk())
