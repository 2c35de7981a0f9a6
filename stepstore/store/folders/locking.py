"""A lock on a disk, which also works where the file system has no locks."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)


@contextmanager
def file_lock(path: Path, heartbeat_seconds: float, lease_seconds: float) -> Iterator[Path]:
    """Hold a lock, and yield the file that stands for it. Raise `filelock.Timeout` if a live process has the lock.

    Without file locks, the holder keeps renewing a lease beside `path`. One node may have locks where another has
    none, so each kind of holder first shows itself and then looks for the other kind.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lease_path = path.with_name(f"{path.name}.lease")
    with ExitStack() as held:
        try:
            held.enter_context(filelock.FileLock(path, timeout=0, fallback_to_soft=False))
            has_locks = True
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            has_locks = False
        if has_locks:
            _mark(path, is_held=True)
            held.callback(_mark, path, is_held=False)
        if not has_locks or lease_path.exists():
            lease = filelock.SoftFileLease(
                lease_path, lease_duration=lease_seconds, heartbeat_interval=heartbeat_seconds
            )
            _take_lease(lease, heartbeat_seconds)
            held.callback(lease.release)
        if not has_locks and path.stat().st_size:
            raise filelock.Timeout(str(path))
        yield path if has_locks else lease_path


def _mark(path: Path, *, is_held: bool) -> None:
    """Make the lock's file one byte long while it is held. Unlike a write, that needs no free space."""
    with suppress(FileNotFoundError, PermissionError):  # The folder may be removed, and Windows guards a locked file.
        os.truncate(path, int(is_held))


def _take_lease(lease: filelock.SoftFileLease, heartbeat_seconds: float) -> None:
    """Take a lease at once if its holder is known to be dead, or else once it lapses. Give up if it is renewed."""
    renewed = None
    while True:
        try:
            lease.acquire(timeout=heartbeat_seconds / 3)
            return
        except filelock.Timeout:
            with suppress(FileNotFoundError):
                before, renewed = renewed, Path(lease.lock_file).stat().st_mtime_ns
                if before not in (None, renewed):
                    raise
