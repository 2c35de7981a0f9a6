"""How many cores and how much memory this process may use, which Slurm or a container may limit."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil
from dask.system import CPU_COUNT

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# The keys are controller names from /proc/self/cgroup, where version 2 of cgroups has an empty one. Each value gives
# the files with the limits, the file with the usage, and the prefix of the memory.stat lines that include child
# cgroups.
_MEMORY_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ""),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}
_processes = 1


def divide_among(processes: int) -> None:
    """Note that this process is one of several equal workers, so that it counts on only its part of the host."""
    global _processes
    _processes = processes


def usable_cores() -> int:
    """Count the cores that CPU affinity and quota allow. OMP_NUM_THREADS is ignored, as clusters often set it to 1."""
    return max(1, CPU_COUNT // _processes)


@dataclass(frozen=True)
class CoreUsage:
    """The seconds of work so far on the cores that this process may run on."""

    time: float
    n_cores: int
    of_all: float
    of_this_process: float

    @classmethod
    def now(cls) -> "CoreUsage":
        cores = psutil.cpu_times(percpu=True)
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
        own_cores = [times for number, times in enumerate(cores) if number in allowed]
        busy = sum(times.user + times.system for times in own_cores)
        # Programs of low priority give way to us, and so do not count, unless we are one of them.
        if hasattr(os, "nice") and os.nice(0) > 0:
            busy += sum(times.nice for times in own_cores)
        return cls(time.monotonic(), len(allowed), busy, time.process_time())

    def load_of_others_since(self, earlier: "CoreUsage") -> float:
        """Return how many of the cores other programs have kept busy, on average."""
        own = self.of_this_process - earlier.of_this_process
        return (self.of_all - earlier.of_all - own) / (self.time - earlier.time)


def total_memory() -> int:
    """Return the number of bytes that this process may use in all."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_memory())]) // _processes


def free_memory() -> int:
    """Return the bytes that this process can still take. Past a cgroup's limit it is killed, with no error to catch."""
    free = [max(0, limit - used) for limit, used in _cgroup_memory()]
    return min([psutil.virtual_memory().available, *free]) // _processes


def _cgroup_memory() -> Iterator[tuple[int, int]]:
    """Yield each memory limit on this process's cgroup or on one above it, with the bytes in use there.

    Dask reads only the root cgroup. Slurm puts its limit on the job's cgroup, which is some levels above the task's.
    """
    for line in _read(_MEMBERSHIPS).splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in _MEMORY_FILES:
            continue
        limit_files, usage_file, prefix = _MEMORY_FILES[controller]
        for cgroup in (PurePosixPath(path), *PurePosixPath(path).parents):
            folder = _CGROUPS / controller / cgroup.relative_to("/")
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
