"""Folders on static HTTP servers and on the Hugging Face Hub. They can only be read, and only by key."""

import os
import re
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar
from urllib.parse import quote, urlsplit

import requests
from requests.adapters import HTTPAdapter

from stepstore.errors import StepstoreError, first_line
from stepstore.store.folders.base import ByteRange, Folder
from stepstore.store.folders.retrying import RequestError, retrying

R = TypeVar("R")
_TIMEOUT_SECONDS = (10, 120)  # The first is for connecting, and the second for each wait for more bytes.
_MOST_REDIRECTS_KEPT = 50_000
_redirects: dict[str, str] = {}
"""Where each URL last led. The Hub redirects to a file server, and counts only the redirects against its limit."""


@lru_cache(maxsize=1)
def _session(process: int) -> requests.Session:
    """Return this process's connections. A forked process must not use those of its parent, hence the process id."""
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(pool_maxsize=128))
    return session


class WebFolder(Folder):
    """A folder at an `http://` or `https://` URL. A query, such as `?download=1`, goes with every request."""

    is_remote = True

    def __init__(self, url: str) -> None:
        base, mark, query = url.partition("?")
        self._base, self._query = base.rstrip("/"), mark + query
        self.location = self._base + self._query

    @property
    def name(self) -> str:
        return self._base.rpartition("/")[2]

    @property
    def listable(self) -> bool:
        return False

    def __truediv__(self, key: str) -> "WebFolder":
        return type(self)(f"{self._base}/{key}{self._query}")

    @property
    def parent(self) -> "WebFolder":
        return type(self)(self._base.rpartition("/")[0] + self._query) if urlsplit(self._base).path else self

    def _address(self, key: str) -> tuple[str, dict[str, str]]:
        """Return an object's URL, and the headers that are meant for its host alone."""
        return f"{self._base}/{quote(key, safe='/%')}{self._query}", {}

    def get(self, key: str, byte_range: ByteRange | None = None) -> bytes | None:
        def body(reply: requests.Response) -> bytes:
            if reply.status_code == 416:  # The object ends before the range begins.
                return b""
            if byte_range and reply.status_code != 206:
                raise StepstoreError(
                    f"The server of {self} answers no byte ranges; use one that does, unlike python -m http.server."
                )
            return b"".join(reply.iter_content(1 << 20))

        return self._request(key, byte_range, body)

    def size(self, key: str) -> int | None:
        def total(reply: requests.Response) -> int:
            if reply.status_code == 206 and reply.content:  # Reading the byte frees the connection for reuse.
                return int(reply.headers["Content-Range"].rpartition("/")[2])
            return 0 if reply.status_code == 416 else int(reply.headers.get("Content-Length", 0))

        # HEAD would not do, since a redirect may be signed for one method, and it is kept for later reads.
        return self._request(key, (0, 1), total)

    def _request(self, key: str, byte_range: ByteRange | None, read: Callable[[requests.Response], R]) -> R | None:
        url, private = self._address(key)
        public = {"Accept-Encoding": "identity"}
        if byte_range:
            public["Range"] = f"bytes={byte_range[0]}-{byte_range[1] - 1}"

        def attempt() -> R | None:
            target = _redirects.get(url, url)
            headers = public | (private if urlsplit(target)[:2] == urlsplit(url)[:2] else {})
            try:
                with _session(os.getpid()).get(target, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as reply:
                    status, reason = reply.status_code, f"{reply.status_code} {reply.reason}"
                    if reply.ok or status == 416:
                        _remember_redirect(url, reply)
                        return read(reply)
            except requests.RequestException as error:
                _redirects.pop(url, None)
                raise RequestError(_cause(error)) from error
            if target != url and status in (400, 401, 403, 404, 410):  # The signature of the redirect has expired.
                _redirects.pop(url, None)
                return attempt()
            if status != 404:
                raise RequestError(reason, status, reply.headers)
            return None

        return retrying(attempt, f"{self._base}/{key}")


def _remember_redirect(url: str, reply: requests.Response) -> None:
    # Metadata is read whole and may change, so only the objects that are read in ranges keep their redirect.
    if reply.history and "Range" in reply.request.headers:
        if len(_redirects) >= _MOST_REDIRECTS_KEPT:
            _redirects.clear()
        _redirects[url] = reply.url


def _cause(error: BaseException) -> str:
    """Return the innermost cause of an error, such as `Connection refused`. The outer ones only repeat the URL."""
    return _cause(inner) if (inner := error.__cause__ or error.__context__) else first_line(error)


class HubFolder(WebFolder):
    """A folder in a repository on the Hub: `hf://datasets/OWNER/NAME[@REVISION]/PATH`."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        parts = re.fullmatch(r"hf://((?:datasets/|spaces/)?+[^/]+/[^/@]+)(?:@([^/]+))?(.*)", self._base)
        if parts is None:
            raise StepstoreError(f"{url} names no repository; write hf://datasets/OWNER/NAME/MODEL/RUN.")
        self._repository, self._revision, self._path = parts[1], parts[2] or "main", parts[3]

    @property
    def parent(self) -> WebFolder:
        return super().parent if self._path else self

    def _address(self, key: str) -> tuple[str, dict[str, str]]:
        from huggingface_hub import constants, get_token

        url = f"{constants.ENDPOINT}/{self._repository}/resolve/{self._revision}{quote(f'{self._path}/{key}')}"
        return url, {"Authorization": f"Bearer {token}"} if (token := get_token()) else {}
