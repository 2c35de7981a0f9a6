"""Jobs on Dask workers."""

import os
import signal
import threading
import time
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import distributed
import pytest
import torch
from helpers import LONG_JOB, assert_same_run, lists, record, wait_for_commits
from processes import forking_workers, loopback_cluster

import stepstore as ss
from stepstore.extraction.engines.runner import Model
from stepstore.extraction.jobs import cluster_host, job
from stepstore.extraction.model import loading
from stepstore.machine.cluster import connect, preparing, submit_opaque


@pytest.fixture(scope="module")
def cluster():
    with forking_workers(), loopback_cluster(n_workers=2, threads_per_worker=1) as cluster:
        yield cluster


@pytest.fixture
def worker_in_this_process():
    """The address of a scheduler with one worker of four threads, which a test can watch."""
    threads = torch.get_num_threads()
    with loopback_cluster(n_workers=1, threads_per_worker=4, processes=False, protocol="tcp") as cluster:
        yield cluster.scheduler_address
    cluster_host._model_thread.submit(torch.set_num_threads, threads).result()
    torch.set_num_threads(threads)


@pytest.mark.slow
def test_a_job_survives_a_killed_worker(tmp_path, model_folder, uninterrupted, cluster):
    victim = cluster.workers[0].pid
    killer = threading.Thread(target=lambda: (wait_for_commits(tmp_path, 8), os.kill(victim, signal.SIGKILL)))
    killer.start()
    run = record(tmp_path, model_folder, scheduler=cluster.scheduler_address, **LONG_JOB)
    killer.join()
    assert cluster.workers[0].pid != victim
    assert_same_run(run, uninterrupted)
    assert not ss.verify(tmp_path, progress=False).damage


@pytest.mark.slow
def test_local_workers_apply_edits(own_run, tmp_path, model_folder, prompt_rows):
    donor = record(tmp_path / "store", model_folder, prompt_rows[::-1], run="donor", max_new_tokens=20)
    # The last layer's stream decides the token, so patching it at every step gives the donor's texts.
    edit = ss.Patch(ss.Target("resid_post", 1), donor, steps="0:")
    with forking_workers():
        on_a_worker = ss.intervene(own_run, edit, name="worker", compute=ss.Compute(workers=1))
    assert lists(on_a_worker["token"]) == lists(donor["token"]) != lists(own_run["token"])
    assert_same_run(on_a_worker, ss.intervene(own_run, edit, name="here"))


@pytest.mark.parametrize(("compile", "n_tasks"), [(False, 3), (True, 1)])
def test_a_worker_has_one_model_thread_and_compiles_once(
    tmp_path, model_folder, worker_in_this_process, monkeypatch, compile, n_tasks
):
    loads, engines, load, engine = [], [], loading.load_module, Model.engine

    def noted_engine(model, hooks, *, compiled_rows):
        engines.append((threading.get_ident(), bool(compiled_rows)))
        return engine(model, hooks)

    monkeypatch.setattr(loading, "load_module", lambda spec: (loads.append(threading.get_ident()), load(spec))[1])
    monkeypatch.setattr(Model, "engine", noted_engine)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    options = {"batch_size": 1, "max_new_tokens": 2, "sites": [], "compile": compile}
    record(tmp_path, model_folder, list("abcdefghijklmnopq"), scheduler=worker_in_this_process, **options)
    assert len(loads) == 1 and engines == [(loads[0], compile)] * n_tasks


def test_progress_arrives_while_a_task_runs(tmp_path, model_folder, worker_in_this_process, monkeypatch):
    shown, advance = [], cluster_host._LinkToJob.advance

    @contextmanager
    def bar(*_, **__):
        yield shown.append

    def waiting_for_the_bar(link, n_ended):
        advance(link, n_ended)
        deadline = time.monotonic() + 30
        while n_ended and not any(shown) and time.monotonic() < deadline:
            time.sleep(0.01)

    monkeypatch.setattr(job, "progress_bar", bar)
    monkeypatch.setattr(cluster_host._LinkToJob, "advance", waiting_for_the_bar)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    record(tmp_path, model_folder, list("abcde"), scheduler=worker_in_this_process, batch_size=1, max_new_tokens=2)
    assert next(filter(None, shown)) == 1 and sum(shown) == 5


@pytest.mark.parametrize(
    ("n_bands", "n_workers", "expected"),
    [(8, 2, [4, 2, 2]), (2, 2, [1, 1]), (40, 1, [16, 16, 8]), (40, 4, [10, 8, 6, 4, 3, 3, 2, 2, 2])],
)
def test_tasks_shrink_to_one_batch_and_every_worker_gets_one(monkeypatch, n_bands, n_workers, expected):
    monkeypatch.setattr(cluster_host, "band_size", lambda _: 32)
    assignment, sizes = SimpleNamespace(bands=range(n_bands), runs=[None], batch_size=64, compile=False), []
    while n_left := n_bands - sum(sizes):
        sizes.append(cluster_host._bands_in_task(assignment, n_left, n_workers))
    assert sizes == expected


class FailsOutsideATask:
    def __reduce__(self):
        return distributed.get_worker, ()


@pytest.mark.slow
def test_the_scheduler_does_not_unpickle_a_task(cluster):
    with connect(None, cluster.scheduler_address) as client:
        assert submit_opaque(client, partial(hasattr, FailsOutsideATask(), "nanny")).result()


@pytest.mark.slow
def test_prepared_workers_are_reused_and_leave_this_process_its_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    workers = []
    with forking_workers(), preparing(1, None, "json"):
        assert os.environ["OMP_NUM_THREADS"] == "3" and "MKL_NUM_THREADS" not in os.environ
        for _ in range(2):
            with connect(1, None) as client:
                workers.append(client.run(os.getpid))
    assert workers[0] == workers[1] and len(workers[0]) == 1
