"""Repeating requests that fail for a while, and waiting for a server that asks for it."""

import itertools
import logging
import random
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from stepstore.errors import StepstoreError
from stepstore.messages.url_secrets import without_secrets

R = TypeVar("R")
PATIENCE_SECONDS = 360.0
"""How long one request waits for a busy server. The Hub counts requests in windows of 5 minutes."""
_BUSY = (429, 503)
_UNSUPPORTED = (405, 501, 505)
_MOST_FAILURES = 8
_announced_until: dict[str, float] = {}
log = logging.getLogger("stepstore")


class RequestError(Exception):
    """One failed attempt. `status` is the HTTP status, or None if the connection failed."""

    def __init__(self, reason: str, status: int | None = None, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(without_secrets(reason))
        self.status, self.asked_wait = status, _asked_wait(headers or {})


def _asked_wait(headers: Mapping[str, str]) -> float:
    """Return the seconds that `Retry-After` or the Hub's `RateLimit` asks for, or 0. Header names are in lower case."""
    after = headers.get("retry-after", "").strip()
    if found := re.fullmatch(r"(\d+\.?\d*)", after) or re.search(r"\bt\s*=\s*(\d+)", headers.get("ratelimit", "")):
        return float(found[1])
    with suppress(ValueError):
        return parsedate_to_datetime(after).timestamp() - time.time()
    return 0


def retrying(request: Callable[[], R], url: str, *, patience: float | None = None) -> R:
    """Call `request` until it raises no `RequestError`, or until trying again is pointless. `url` is shown."""
    patience = PATIENCE_SECONDS if patience is None else patience
    deadline, failures = time.monotonic() + patience, itertools.count(1)
    pause = 0.05
    while True:
        try:
            return request()
        except RequestError as error:
            failed = f"Request for {url} failed ({error})"
            if error.status in _BUSY:
                wait = max(error.asked_wait, min(pause, 30))
                if time.monotonic() + wait > deadline:
                    raise StepstoreError(f"{failed}; the server is busy or limits requests, so try later.") from error
                _announce(url.split("/")[2], error, wait)
            elif not _may_pass(error.status) or next(failures) > _MOST_FAILURES:
                raise StepstoreError(f"{failed}; {_remedy(error.status)}.") from error
            else:
                wait = min(pause, 2)
        # The random part keeps the threads that failed together from coming back together.
        time.sleep(wait + random.uniform(0, min(pause, 1) / 4))
        pause *= 2


def _may_pass(status: int | None) -> bool:
    return status is None or status == 408 or (status >= 500 and status not in _UNSUPPORTED)


def _remedy(status: int | None) -> str:
    if status is None or status == 408:
        return "check the address and the connection, then try again"
    if status in (401, 403, 407):
        return "check your credentials, then try again"
    if status in (301, 404, 410):
        return "check the address, then try again"
    if status in _UNSUPPORTED:
        return "the server does not support this kind of request, so use a disk or another server"
    if status >= 500:
        return "the fault is the server's, so try later or tell those who run it"
    return "the server refuses this request, so mend what it names, or use a disk or another server"


def _announce(host: str, error: RequestError, wait: float) -> None:
    """Tell the user about a wait that they would notice, once for all the threads that wait."""
    if wait >= 1 and time.monotonic() >= _announced_until.get(host, 0):
        _announced_until[host] = time.monotonic() + wait
        log.warning("%s is busy or limits requests (%s); waiting %.0f s.", host, error, wait)
