"""Extraction beside other programs, and under the allocator setting that Dask gives its workers."""

import os
import platform
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from stepstore.extraction.model import threads
from stepstore.machine import capacity

COUNT_PAGE_FAULTS = """
import resource, sys
if sys.argv[1:]:
    import stepstore.store
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
for size in range(1_000_000, 1_000_100):
    b"x" * size
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_a_task_reuses_freed_memory_on_a_worker_that_dask_started():
    def page_faults(*arguments):
        environment = os.environ | {"MALLOC_TRIM_THRESHOLD_": "65536", "GLIBC_TUNABLES": ""}
        return int(subprocess.check_output([sys.executable, "-c", COUNT_PAGE_FAULTS, *arguments], env=environment))

    assert page_faults("with stepstore") < page_faults() / 20


@pytest.fixture
def node(monkeypatch):
    """A node of 16 cores, of which this process may use the first 8. torch starts with 6 threads."""
    node = SimpleNamespace(clock=0.0, own=0.0, threads=6)
    cores = [SimpleNamespace(user=0.0, system=0.0, nice=0.0) for _ in range(16)]

    def work_a_second(others):
        node.clock, node.own = node.clock + 1, node.own + 0.9
        cores[0].user += 0.9
        cores[1].system += others
        cores[2].nice += 1
        cores[9].user += 7

    node.work_a_second = work_a_second
    clock = SimpleNamespace(monotonic=lambda: node.clock, process_time=lambda: node.own)
    monkeypatch.setattr(capacity, "time", clock)
    monkeypatch.setattr(threads, "time", clock)
    monkeypatch.setattr(psutil, "cpu_times", lambda percpu: cores)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: node.threads)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: setattr(node, "threads", count))
    monkeypatch.setattr(os, "nice", lambda _: 0)
    monkeypatch.delenv("OMP_DYNAMIC", raising=False)
    return node


def threads_under(node, loads):
    module, used = torch.nn.Identity(), []
    with threads.on_free_cores(module):
        for load in loads:
            node.work_a_second(load)
            module(None)
            used.append(node.threads)
    assert not module._forward_pre_hooks
    return used


def test_threads_follow_the_free_cores_and_are_restored(node):
    assert threads_under(node, [0, 2.2, 2.6, 5, 7.9, 0.1, 4]) == [6, 6, 5, 3, 1, 6, 4]
    assert node.threads == 6


def test_a_job_of_low_priority_counts_others_of_low_priority(node, monkeypatch):
    monkeypatch.setattr(os, "nice", lambda _: 10)
    assert threads_under(node, [0, 2]) == [6, 5]


def test_openmps_own_variable_keeps_the_threads_fixed(node, monkeypatch):
    monkeypatch.setenv("OMP_DYNAMIC", "FALSE")
    assert threads_under(node, [7, 7]) == [6, 6]
