"""How many cores and how much memory this process may use, which under Slurm or in a container is not all there is."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil
from dask.system import CPU_COUNT

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# By the controller's name in /proc/self/cgroup, which is empty in version 2: the files with the limits, the file with
# the usage, and the prefix of the lines in memory.stat that include child groups.
_MEMORY_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ""),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}
_processes = 1


def share_among(processes: int) -> None:
    """Note that this process is one of several equal workers, so that it counts on only its part of the host."""
    global _processes
    _processes = processes


def usable_cores() -> int:
    """Follows the CPU affinity and quota, and ignores OMP_NUM_THREADS, which clusters often set to 1."""
    return max(1, CPU_COUNT // _processes)


def total_memory() -> int:
    """The bytes that this process may use in all."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_memory())]) // _processes


def free_memory() -> int:
    """The bytes that this process can still take. Past a cgroup's limit it is killed, with no error to catch."""
    free = [max(0, limit - used) for limit, used in _cgroup_memory()]
    return min([psutil.virtual_memory().available, *free]) // _processes


def _cgroup_memory() -> Iterator[tuple[int, int]]:
    """Each memory limit on this process's cgroup or one above it, with the bytes in use there.

    Dask reads only the root group, and Slurm puts its limit on the job's group, some levels above the task's.
    """
    for line in _read(_MEMBERSHIPS).splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _MEMORY_FILES:
            continue
        limit_files, usage_file, prefix = _MEMORY_FILES[controller]
        for group in (PurePosixPath(path), *PurePosixPath(path).parents):
            folder = _CGROUPS / controller / group.relative_to("/")
            limits = [int(text) for name in limit_files if (text := _read(folder / name)).isdecimal()]
            if limits:
                counts = dict(row.split() for row in _read(folder / "memory.stat").splitlines())
                # The usage includes cached files, which the kernel drops before it kills anything.
                cached = sum(int(counts.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
                yield min(limits), int(_read(folder / usage_file) or 0) - cached


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
