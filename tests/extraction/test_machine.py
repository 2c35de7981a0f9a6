"""The limits that Slurm and containers put on a process."""

import pytest

from stepstore.machine import capacity

MB = 1 << 20
SLURM = {
    "version 2": (
        "0::/slurm/job_7/step_0/task_0\n",
        {
            "slurm/job_7/step_0/task_0/memory.max": "max",
            "slurm/job_7/memory.max": 900 * MB,
            "slurm/job_7/memory.high": "max",
            "slurm/job_7/memory.current": 800 * MB,
            "slurm/job_7/memory.stat": f"anon 1\nactive_file {100 * MB}\ninactive_file {400 * MB}",
        },
    ),
    "version 1": (
        "5:cpu,cpuacct:/\n4:memory:/slurm/job_7/step_0\n0::/\n",
        {
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": 2**63 - 4096,
            "memory/slurm/job_7/memory.limit_in_bytes": 900 * MB,
            "memory/slurm/job_7/memory.usage_in_bytes": 800 * MB,
            "memory/slurm/job_7/memory.stat": f"inactive_file 0\ntotal_inactive_file {500 * MB}",
        },
    ),
    "a container, which sees its own cgroup as the root": (
        "0::/docker/abc\n",
        {"memory.max": 900 * MB, "memory.current": 300 * MB},
    ),
}


@pytest.mark.parametrize("layout", SLURM)
def test_memory_follows_the_tightest_cgroup_and_counts_cached_files_as_free(tmp_path, monkeypatch, layout):
    memberships, files = SLURM[layout]
    for name, text in {"self": memberships, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    monkeypatch.setattr(capacity, "_MEMBERSHIPS", tmp_path / "self")
    monkeypatch.setattr(capacity, "_CGROUPS", tmp_path)
    assert (capacity.total_memory(), capacity.free_memory()) == (900 * MB, 600 * MB)
    monkeypatch.setattr(capacity, "_processes", 3)
    assert capacity.free_memory() == 200 * MB
