"""Folders on static HTTP servers and on the Hugging Face Hub. They can only be read, and only by key."""

import os
import re
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

import requests
from requests.adapters import HTTPAdapter

from stepstore.errors import StepstoreError, first_line
from stepstore.messages.url_secrets import without_secrets
from stepstore.store.folders.base import ByteRange, Folder
from stepstore.store.folders.cache import cache, new_scope
from stepstore.store.folders.ranges import check_range, range_header, require_size
from stepstore.store.folders.retrying import RequestError, retrying

R = TypeVar("R")
_TIMEOUT_SECONDS = (10, 120)  # The first is for connecting, and the second for each wait for more bytes.
_MOST_REDIRECTS = 10
_EXPIRED = (400, 401, 403, 404, 410)  # File servers answer a signature that is too old with any of these.
_HUB_URL = re.compile(
    r"hf://(?:models/)?+(?P<repository>(?:datasets/|spaces/)?+[^/]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr/\d+|convert/[^/]+)|[^/]+))?(?P<path>/.*)?"
)


@lru_cache(maxsize=1)
def _session(process: int) -> requests.Session:
    """Return this process's connections. A forked process must not use those of its parent, hence the process id."""
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(pool_maxsize=128))
    return session


class WebFolder(Folder):
    """A folder at an `http://` or `https://` URL. A query, such as `?download=1`, goes with every request.

    Where a file redirects, its later ranges are fetched straight from the target. The Hub redirects to a file server,
    and counts only the redirects against its limit. The targets are kept in the cache, under this folder's scope.
    """

    is_remote = True

    def __init__(self, url: str, scope: str | None = None) -> None:
        base, mark, query = url.partition("?")
        self._base, self._query, self._scope = base.rstrip("/"), mark + query, scope or new_scope()
        self.location = self._base + self._query

    @property
    def name(self) -> str:
        return (without_secrets(self._base) if self._is_top else self._base).rpartition("/")[2]

    @property
    def listable(self) -> bool:
        return False

    @property
    def _is_top(self) -> bool:
        return self._base.count("/") <= 2

    def __truediv__(self, key: str) -> "WebFolder":
        return type(self)(f"{self._base}/{key}{self._query}", self._scope)

    @property
    def parent(self) -> "WebFolder":
        return self if self._is_top else type(self)(self._base.rpartition("/")[0] + self._query, self._scope)

    def _url(self, key: str) -> str:
        return f"{self._base}/{quote(key, safe='/%')}{self._query}"

    def _private_headers(self) -> dict[str, str]:
        """Return the headers that are meant for this folder's host alone."""
        return {}

    def get(self, key: str, byte_range: ByteRange | None = None) -> bytes | None:
        def body(reply: requests.Response) -> bytes:
            if reply.status_code == 416:  # The object ends before the range begins.
                return b""
            if byte_range:
                check_range(self, byte_range, reply.headers)
            data = b"".join(reply.iter_content(1 << 20))
            if not byte_range and re.match(rb"\s*<(!doctype )?html", data[:100], flags=re.IGNORECASE):
                raise StepstoreError(
                    f"The server sent a web page in place of {self / key}, as for a login or a preview; "
                    "give the address that downloads the files themselves."
                )
            return data

        return self._request(key, byte_range, body)

    def size(self, key: str) -> int | None:
        def total(reply: requests.Response) -> int:
            if reply.status_code == 206 and reply.content:  # Reading the byte frees the connection for reuse.
                return require_size(self, check_range(self, (0, 1), reply.headers))
            return 0 if reply.status_code == 416 else int(reply.headers.get("Content-Length", 0))

        # HEAD would not do, since a redirect may be signed for one method, and it is kept for later reads.
        return self._request(key, (0, 1), total)

    def _request(self, key: str, byte_range: ByteRange | None, read: Callable[[requests.Response], R]) -> R | None:
        url = self._url(key)

        def attempt() -> R | None:
            # Requests' own errors quote whole URLs, so they are left out of the traceback.
            try:
                with self._open_range(url, byte_range) if byte_range else self._follow(url, url, None) as reply:
                    if reply.ok or reply.status_code == 416:
                        cache.put(self._scope, url, len(url))
                        return read(reply)
                    if reply.status_code == 404 or (reply.status_code == 403 and self._hides_absence_of(key)):
                        return None
                    raise _failure(reply)
            except requests.RequestException as error:
                cache.forget((self._scope, url))
                raise RequestError(_cause(error)) from None

        return retrying(attempt, str(self / key))

    def _hides_absence_of(self, key: str) -> bool:
        """Tell whether a denial means that a file is absent, as it does at a public bucket that may not be listed.

        Only metadata may be absent from a sound store. The login is not at fault if the file last read is still served.
        """
        if not key.endswith(".json") or (served := cache.get(self._scope)) in (None, self._url(key)):
            return False
        with self._send(served, served, (0, 1)) as reply:
            return reply.ok

    def _open_range(self, url: str, byte_range: ByteRange) -> requests.Response:
        """Ask for a range where the URL led the last time. If that place refuses it, ask the URL again."""
        if target := cache.get((self._scope, url)):
            reply = self._follow(url, target, byte_range)
            if target == url or reply.status_code not in _EXPIRED:
                return reply
            reply.close()
            cache.forget((self._scope, url), target)
        return self._open_first_range(url, byte_range)

    def _open_first_range(self, url: str, byte_range: ByteRange) -> requests.Response:
        return self._follow(url, url, byte_range)

    def _follow(self, url: str, target: str, byte_range: ByteRange | None) -> requests.Response:
        """Ask `target` for the object of `url`, and follow its redirects."""
        for _ in range(_MOST_REDIRECTS):
            reply = self._send(url, target, byte_range)
            if not reply.is_redirect:
                return reply
            if byte_range:
                # A redirect may be signed for only the range that was asked, so one for the whole file is fetched.
                with self._send(url, target, None) as whole:
                    if not whole.ok:
                        return whole
                    target = _led_to(whole if whole.is_redirect else reply)
                cache.put((self._scope, url), target, len(target))
            else:
                target = _led_to(reply)
        raise StepstoreError(f"The server of {self} redirects without end; check the address and your credentials.")

    def _send(self, url: str, target: str, byte_range: ByteRange | None) -> requests.Response:
        """Send one request. The login and the token of `url` go along only if `target` is on the same host."""
        session, login = _session(os.getpid()), None
        headers = {"Accept-Encoding": "identity"} | range_header(byte_range)
        try:
            if not session.should_strip_auth(url, target):
                headers |= self._private_headers()
                login = requests.utils.get_auth_from_url(url) if urlsplit(url).password is not None else None
            return session.get(
                target, headers=headers, auth=login, stream=True, allow_redirects=False, timeout=_TIMEOUT_SECONDS
            )
        except ValueError:  # Its text would quote pieces of the URL, which no pattern could tell from a secret.
            raise StepstoreError(
                f"{self} is no valid URL, or redirects to one that is not; check it, and percent-encode a password."
            ) from None


def _led_to(redirect: requests.Response) -> str:
    return urljoin(redirect.url, _session(os.getpid()).get_redirect_target(redirect))


def _failure(reply: requests.Response) -> RequestError:
    """Return the error for a refusal. The Hub gives its reason, such as a gated repository, in a header."""
    reason = reply.headers.get("X-Error-Message", reply.reason)
    return RequestError(f"{reply.status_code} {reason}", reply.status_code, reply.headers)


def _cause(error: BaseException) -> str:
    """Return the innermost cause of an error, such as `Connection refused`. The outer ones only repeat the URL."""
    return _cause(inner) if (inner := error.__cause__ or error.__context__) else first_line(error)


class HubFolder(WebFolder):
    """A folder in a repository on the Hub: `hf://datasets/OWNER/NAME[@REVISION]/PATH`.

    A slash in a revision is written `%2F`, except in `refs/pr/NUMBER` and `refs/convert/NAME`.
    """

    def __init__(self, url: str, scope: str | None = None) -> None:
        super().__init__(url, scope)
        if (parts := _HUB_URL.fullmatch(self._base)) is None:
            raise StepstoreError(f"{self} names no repository; write hf://datasets/OWNER/NAME/MODEL/RUN.")
        self._repository, self._path = parts["repository"], parts["path"] or ""
        self._revision = quote(unquote(parts["revision"] or "main"), safe="")

    @property
    def _is_top(self) -> bool:
        return not self._path

    def _url(self, key: str) -> str:
        from huggingface_hub import constants

        return f"{constants.ENDPOINT}/{self._repository}/resolve/{self._revision}{quote(f'{self._path}/{key}')}"

    def _private_headers(self) -> dict[str, str]:
        from huggingface_hub import get_token

        return {"Authorization": f"Bearer {token}"} if (token := get_token()) else {}

    def _open_first_range(self, url: str, byte_range: ByteRange) -> requests.Response:
        """The Hub is expected to redirect, so it is asked without a range, and by only one thread."""
        with cache.turn((self._scope, url)):
            if (target := cache.get((self._scope, url))) is None:
                with self._send(url, url, None) as whole:
                    if not whole.ok:
                        return whole
                    target = _led_to(whole) if whole.is_redirect else url
                cache.put((self._scope, url), target, len(target))
        return self._follow(url, target, byte_range)
