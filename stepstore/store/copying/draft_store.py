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
class _DraftState:
    """What all the folders of one draft have in common."""

    put: Put
    withheld: dict[str, bytes] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)


class DraftFolder(Folder):
    """A folder that passes data on to the destination, but holds back all Zarr metadata until `publish`.

    Nothing opens without its metadata, so an export that is interrupted cannot be mistaken for a whole store.
    """

    writable = True

    def __init__(self, state: _DraftState, prefix: str = "") -> None:
        self._state, self._prefix, self.location = state, prefix, f"draft/{prefix}"

    def __truediv__(self, key: str) -> "DraftFolder":
        return DraftFolder(self._state, f"{self._prefix}{key}/")

    @property
    def parent(self) -> "DraftFolder":
        above = self._prefix.rstrip("/").rpartition("/")[0]
        return DraftFolder(self._state, above and f"{above}/")

    def get(self, key: str, byte_range: tuple[int, int] | None = None) -> bytes | None:
        return self._state.withheld.get(self._prefix + key)

    def size(self, key: str) -> int | None:
        data = self.get(key)
        return self._state.sizes.get(self._prefix + key) if data is None else len(data)

    def walk(self, prefix: str = "") -> list[str]:
        keys = [key for key in list(self._state.withheld) if key.startswith(self._prefix + prefix)]
        return sorted(key.removeprefix(self._prefix) for key in keys)

    def put(self, key: str, parts: Iterable[bytes]) -> None:
        if key.rpartition("/")[2] == records.METADATA:
            self._state.withheld[self._prefix + key] = b"".join(parts)
        else:
            data = b"".join(parts)
            self._state.put(self._prefix + key, [data])
            self._state.sizes[self._prefix + key] = len(data)

    def delete(self, key: str) -> None:
        """Do nothing, since a draft starts empty."""

    def sync(self, keys: Iterable[str]) -> None:
        """Do nothing. If the destination is a local folder, it is synced once at the end."""

    @property
    def bytes_written(self) -> int:
        return sum(self._state.sizes.values())

    def publish(self) -> None:
        """Write the metadata, the deepest first, so that the store's own zarr.json comes last."""
        for key in sorted(self._state.withheld, key=lambda key: -key.count("/")):
            self._state.put(key, [self._state.withheld[key]])


def require_unused(destination: Folder) -> None:
    """Refuse a destination that holds anything, or that cannot be written."""
    if destination.parent.size(destination.name) is not None or (destination.listable and destination.walk()):
        raise StepstoreError(f"{destination} exists already; remove it, or choose another destination.")
    destination.require_writable()


@contextmanager
def draft_store(destination: Folder) -> Iterator[DraftFolder]:
    """Yield a folder to write a store into. The store appears at the destination only if no error occurs."""
    with _object_writer(destination) as put:
        draft = DraftFolder(_DraftState(put))
        yield draft
        draft.publish()


@contextmanager
def _object_writer(destination: Folder) -> Iterator[Put]:
    """Yield a function that writes objects to a URL, a zip file or a local folder. Remove them after an error."""
    if not isinstance(destination, LocalFolder):
        try:
            yield destination.put
        except BaseException:
            for key in destination.walk():
                destination.delete(key)
            raise
    elif destination.path.suffix.lower() == ".zip":
        lock = threading.Lock()
        # Members are not deflated. Chunks are compressed already, and this way they can be read by byte range.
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
