"""Folders on S3-compatible storage, on static HTTP servers and on the Hugging Face Hub."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any
from urllib.parse import unquote, urlsplit

import obstore
from obstore import exceptions
from obstore.store import HTTPStore, S3Store

from stepstore.errors import StepstoreError, first_line
from stepstore.store.folders.base import Folder

SCHEMES = ("s3", "http", "https", "hf")
_first_user: dict[str, int] = {}
_RETRIES: Any = {
    "max_retries": 8,
    "retry_timeout": timedelta(minutes=3),
    "backoff": {"init_backoff": timedelta(milliseconds=50), "max_backoff": timedelta(seconds=2), "base": 2},
}


@lru_cache(maxsize=32)
def _connect(origin: str, process: int) -> S3Store | HTTPStore:
    """Return a client for a bucket, server or Hub repository. Each process gets its own, hence the process id."""
    # After a fork obstore would hang, because its background threads are gone.
    if _first_user.setdefault("process", process) != process:
        raise StepstoreError("A forked process cannot reach a URL; start it with multiprocessing_context='spawn'.")
    options: Any = {"allow_http": True, "timeout": timedelta(minutes=10)}
    if origin.startswith("s3://"):
        return S3Store(origin.removeprefix("s3://"), client_options=options, retry_config=_RETRIES)
    if origin.startswith("hf://"):
        from huggingface_hub import constants, get_token

        repository, _, revision = origin.removeprefix("hf://").partition("@")
        origin = f"{constants.ENDPOINT}/{repository}/resolve/{revision or 'main'}"
        if token := get_token():
            options["default_headers"] = {"Authorization": f"Bearer {token}"}
    return HTTPStore(origin, client_options=options, retry_config=_RETRIES)


class RemoteFolder(Folder):
    """A folder at a URL. S3 can be listed and written, and the others can only be read by key."""

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        parts = urlsplit(self.location)
        self.writable = self.listable = parts.scheme == "s3"
        self._origin = f"{parts.scheme}://{parts.netloc}"
        if parts.scheme == "hf":
            repository = re.match(r"hf://(datasets/|spaces/)?[^/]+/[^/]+", url)
            if repository is None:
                raise StepstoreError(f"{url} names no repository; write hf://datasets/OWNER/NAME/MODEL/RUN.")
            self._origin = repository[0]
        path = self.location[len(self._origin) :].strip("/")
        self._prefix = unquote(path) if parts.scheme.startswith("http") else path

    def __truediv__(self, key: str) -> "RemoteFolder":
        return RemoteFolder(f"{self.location}/{key}")

    @property
    def parent(self) -> "RemoteFolder":
        return RemoteFolder(self.location.rpartition("/")[0]) if self._prefix else self

    def _path(self, key: str) -> str:
        return f"{self._prefix}/{key}".strip("/")

    @contextmanager
    def _client(self, key: str) -> Iterator[S3Store | HTTPStore]:
        """Yield the client, and turn its errors into messages that name the key."""
        try:
            yield _connect(self._origin, os.getpid())
        except exceptions.BaseError as error:
            remedy = "check the address and your credentials, then try again"
            if isinstance(error, exceptions.NotSupportedError):
                remedy = "use a server that answers byte ranges, which python -m http.server does not"
            raise StepstoreError(f"Request for {self}/{key} failed ({first_line(error)}); {remedy}.") from error

    def get(self, key: str, byte_range: tuple[int, int] | None = None) -> bytes | None:
        with self._client(key) as client, suppress(FileNotFoundError):
            try:
                return _download(client, self._path(key), byte_range)
            except exceptions.GenericError as error:
                if "416 Range Not Satisfiable" in str(error):  # The object ends before the range begins.
                    return b""
                raise
        return None

    def size(self, key: str) -> int | None:
        with self._client(key) as client, suppress(FileNotFoundError):
            return obstore.head(client, self._path(key))["size"]
        return None

    def walk(self, prefix: str = "") -> list[str]:
        with self._client(prefix) as client:
            paths = [item["path"] for page in obstore.list(client, self._path(prefix)) for item in page]
        return sorted(path.removeprefix(self._prefix).lstrip("/") for path in paths)

    def children(self) -> list[str]:
        with self._client("") as client:
            found = obstore.list_with_delimiter(client, self._prefix)["common_prefixes"]
        return sorted(path.rpartition("/")[2] for path in found)

    def put(self, key: str, parts: Iterable[bytes]) -> None:
        self.require_writable()
        with self._client(key) as client:
            obstore.put(client, self._path(key), b"".join(parts), use_multipart=False)

    def delete(self, key: str) -> None:
        self.require_writable()
        with self._client(key) as client:
            obstore.delete(client, [self._path(found) for found in (key, *self.walk(key))])

    def sync(self, keys: Iterable[str]) -> None:
        """Do nothing, since S3 has made a write durable by the time it acknowledges it."""

    def get_with_tag(self, key: str) -> tuple[bytes, str | None] | None:
        """Return an object and its ETag, which identifies this version of it, or None if it is absent."""
        with self._client(key) as client, suppress(FileNotFoundError):
            reply = obstore.get(client, self._path(key))
            tag = reply.meta["e_tag"]
            return bytes(reply.bytes()), tag
        return None

    def put_if(self, key: str, data: bytes, tag: str | None) -> str | None:
        """Write only if the object still has this ETag, or is absent if `tag` is None.

        Return the new ETag, or None if the condition did not hold.
        """
        mode: Any = "create" if tag is None else {"e_tag": tag}
        lost = (exceptions.AlreadyExistsError, exceptions.PreconditionError)
        with self._client(key) as client, suppress(*lost):
            return obstore.put(client, self._path(key), data, mode=mode)["e_tag"]
        return None


def _download(client: S3Store | HTTPStore, path: str, byte_range: tuple[int, int] | None, tries: int = 5) -> bytes:
    # obstore retries requests, but resumes a body that breaks off only if the server gave it an ETag.
    reply = obstore.get(client, path, options={"range": byte_range} if byte_range else None)
    try:
        return bytes(reply.bytes())
    except exceptions.GenericError:
        if tries == 1:
            raise
        return _download(client, path, byte_range, tries - 1)
