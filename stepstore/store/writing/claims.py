"""Claims, which allow only one writer at a time for a run or a model's weights. A dead writer's claim lapses."""

import itertools
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import filelock
import psutil

from stepstore.errors import StepstoreError
from stepstore.store.folders.base import Folder
from stepstore.store.folders.local import LocalFolder
from stepstore.store.folders.remote import RemoteFolder

HEARTBEAT_SECONDS = 3.0
LEASE_SECONDS = 30.0


def _taken(folder: Folder) -> StepstoreError:
    return StepstoreError(f"Another process is writing {folder}; wait for it, or choose another --run.")


@contextmanager
def claim(folder: Folder, key: str, *, wait: bool = False) -> Iterator[Callable[[], None]]:
    """Hold a claim, and yield a function that raises if it has been lost.

    If another process holds the claim, wait for it or else refuse. A local folder uses a file lock, and S3 a lease.
    """
    folder.require_writable()
    if isinstance(folder, RemoteFolder):
        with _Lease(folder, key, wait) as lease:
            yield lease.check
    elif isinstance(folder, LocalFolder):
        (folder.path / key).parent.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(folder.path / key).acquire(blocking=wait)
        except filelock.Timeout:
            raise _taken(folder) from None
        with held:
            yield lambda: None


class _Lease:
    """A claim on S3: an object that its holder keeps rewriting, and that others take over once it stops changing.

    All writes are conditional on the object's ETag, so only one of several rivals succeeds. The clocks of different
    machines are never compared.
    """

    def __init__(self, folder: RemoteFolder, key: str, wait: bool) -> None:
        self._folder, self._key, self._wait = folder, key, wait
        self._holder = {"host": socket.gethostname(), "pid": os.getpid(), "id": uuid.uuid4().hex}
        self._beats = itertools.count()
        self._tag: str | None = None
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> "_Lease":
        while self._tag is None:
            self._tag = self._write(self._tag_of_lapsed_claim())
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heart.join()
        if self._tag is not None:
            self._folder.delete(self._key)

    def check(self) -> None:
        if self._tag is None:
            raise _taken(self._folder)

    def _write(self, tag: str | None) -> str | None:
        body = json.dumps({**self._holder, "beat": next(self._beats)}).encode()
        written = self._folder.put_if(self._key, body, tag)
        # If the reply to a successful write was lost, the retry fails its condition. The claim is then still ours.
        if written is None and (found := self._folder.get_with_tag(self._key)):
            return found[1] if json.loads(found[0])["id"] == self._holder["id"] else None
        return written

    def _beat(self) -> None:
        while self._tag is not None and not self._released.wait(HEARTBEAT_SECONDS):
            with suppress(StepstoreError):  # If this write fails, the next one may still get through in time.
                self._tag = self._write(self._tag)

    def _tag_of_lapsed_claim(self) -> str | None:
        """Watch the claim until its holder is known to be dead. Return its ETag then, or None if there is no claim."""
        watched, since = None, time.monotonic()
        while found := self._folder.get_with_tag(self._key):
            holder, tag = json.loads(found[0]), found[1]
            if holder["host"] == self._holder["host"] and not psutil.pid_exists(holder["pid"]):
                return tag
            if tag != watched:
                if watched is not None and not self._wait:
                    raise _taken(self._folder)
                watched, since = tag, time.monotonic()
            elif time.monotonic() - since > LEASE_SECONDS:
                return tag
            time.sleep(HEARTBEAT_SECONDS / 6)
        return None
