"""Jobs that are killed, that cannot write, that meet a second writer, or that run on workers."""

import errno
import itertools
import json
import os
import re
import signal
import subprocess
import threading
import time
from pathlib import Path

import distributed
import numpy as np
import pytest
import tiny
import xarray as xr
from helpers import COMMAND, assert_same_run, lists, record
from synthetic import write_run

import stepstore as ss
from stepstore.store.folders.local import LocalFolder, LocalUpload
from stepstore.store.folders.locations import open_folder
from stepstore.store.format.group import open_group
from stepstore.store.format.layout import PER_STEP, Tile
from stepstore.store.writing.bands import BandWriter
from stepstore.store.writing.pool import WriterPool

LONG_JOB = {"temperature": 1.0, "repeats": 30, "max_new_tokens": 24, "sites": ["mlp_out"], "logits": "none"}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory, model_folder):
    return record(tmp_path_factory.mktemp("whole"), model_folder, **LONG_JOB)


def commits(store):
    return {path.name: path.stat().st_mtime_ns for path in Path(store, "tiny/main/n_steps/commits").glob("[0-9]*")}


def wait_for_commits(store, count):
    deadline = time.monotonic() + 120
    while len(commits(store)) < count:
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_process_resumes(tmp_path, model_folder, uninterrupted, cli, stop):
    Path("p.json").write_text(json.dumps(tiny.PROMPTS))
    options = "--no-chat --temperature 1 --repeats 30 --max-new-tokens 24 --sites mlp_out --logits none --batch-size 4"
    command = ["extract", "p.json", "store", "--model", model_folder, *options.split()]
    # A test run that a shell put in the background ignores Ctrl-C, and so would its child.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen([*COMMAND, *command], stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, previous)
    try:
        wait_for_commits("store", 4)
        process.send_signal(signal.SIGSTOP)
        cli(*command, fails="Another process is writing")
        cli("probe", "store/tiny/main", fails="of 210 prompts; run the command that started it again")
        partial = ss.open_run("store/tiny/main", partial=True)
        assert_same_run(partial, uninterrupted.select(partial.table().index))
        assert "mlp_out" in cli("units", "store/tiny/main", "--site", "mlp_out", "--split", "row", "--partial").out
    finally:
        process.send_signal(stop)
        process.send_signal(signal.SIGCONT)
    assert "Traceback" not in process.communicate()[1] and process.returncode
    before = commits("store")
    cli(*command, "--batch-size", "3")
    assert len(before) < 53 and before.items() <= commits("store").items()
    assert_same_run(ss.open_run("store/tiny/main"), uninterrupted)


def kind_of(path):
    """Tell the files of the store, the model, its weights and its run apart, but not those of different arrays."""
    return "weights" in path.parts, len(path.parts), path.parent.name == "commits", re.sub(r"\d", "", path.name)


def test_a_job_resumes_after_a_full_disk_at_any_kind_of_write(tmp_path, monkeypatch):
    model = ss.load_model(tiny.build(), tiny.tokenizer())
    options = {"prompts": tiny.PROMPTS[:3], "batch_size": 2, "temperature": 1.0, "sites": ["mlp_out"], "logits": "none"}
    kinds, write = [], LocalUpload.append
    with monkeypatch.context() as patch:
        patch.setattr(
            LocalUpload, "append", lambda upload, *args: (kinds.append(kind_of(upload._path)), write(upload, *args))[1]
        )
        expected = record(tmp_path / "expected", model, **options)
    # Many arrays are written alike, so it is enough to fail at the first and the last write of each kind.
    places = {kinds.index(kind) for kind in kinds} | {len(kinds) - 1 - kinds[::-1].index(kind) for kind in kinds}
    for failing in sorted(places):
        counter, store = itertools.count(), tmp_path / str(failing)

        def full_disk(*args, counter=counter, failing=failing):
            if next(counter) >= failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(*args)

        with monkeypatch.context() as patch:
            patch.setattr(LocalUpload, "append", full_disk)
            with pytest.raises(OSError, match="No space left"):
                record(store, model, **options)
        if (store / "llama/main/zarr.json").exists():
            plain = xr.open_zarr(store / "llama/main", chunks=None)
            done = plain["n_steps"].to_numpy() > 0
            np.testing.assert_array_equal(plain["mlp_out"][done], expected["mlp_out"].to_numpy()[done])
        assert lists(record(store, model, **options)["token"]) == lists(expected["token"])
        assert not ss.verify(store, progress=False).damage
        assert "llama/main" in json.loads((store / "zarr.json").read_text())["consolidated_metadata"]["metadata"]
    assert len(kinds) > 60 and len(places) > 12


def test_data_is_synced_before_its_commit(tmp_path, monkeypatch):
    synced, fsync, replace, checked = set(), os.fsync, Path.replace, []
    monkeypatch.setattr(os, "fsync", lambda descriptor: (synced.add(os.fstat(descriptor).st_ino), fsync(descriptor)))

    def checking(path, to):
        if to.parent.name == "commits":
            files = [to.parents[2] / key for key in json.loads(path.read_text()).get("objects", ())]
            checked.extend(each.stat().st_ino in synced for file in files for each in (path, file, file.parent))
        return replace(path, to)

    monkeypatch.setattr(Path, "replace", checking)
    record(tmp_path, tiny.build())
    assert len(checked) > 50 and all(checked)


def attempt(path, n_steps, value, *, finish, midway=lambda: None):
    """Write band 0 with `value` at every step, and commit it if `finish` is set."""
    with WriterPool(1, 4) as pool:
        block = BandWriter(open_group(open_folder(path)), 0, pool)
        for steps in np.split(np.arange(n_steps), range(2, n_steps, 2)):
            block.put_rows({"attn_out": np.full((len(steps), 1, 4), value)}, 0 * steps, steps)
        block.wait_for_tiles()
        midway()
        if finish:
            ending = {"completion": "", "finish_reason": "eos", "n_steps": n_steps}
            block.end_block(0, [dict.fromkeys(PER_STEP, np.ones(n_steps)) | ending])


def test_a_shorter_redo_leaves_nothing_and_a_late_writer_changes_nothing(tmp_path):
    path = tmp_path / "m/r"
    write_run(path, [6], lambda _, p, s: np.zeros((len(p), 1, 4)), width=4, tile=Tile(1, 2))
    open_folder(path).delete("n_steps/commits")
    attempt(path, 6, 1.0, finish=False)
    attempt(path, 1, 2.0, finish=True)
    attempt(path, 5, 3.0, finish=True)
    np.testing.assert_array_equal(xr.open_zarr(path)["attn_out"][0, :, 0, 0], [2, *[np.nan] * 5])
    assert not ss.verify(path, progress=False).damage


def test_a_job_larger_than_the_disk_is_refused_first(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalFolder, "free_bytes", lambda _: 150_000)
    with pytest.raises(ss.StepstoreError, match="`sites=`, `layers=`, `logits=`"):
        record(tmp_path / "s", tiny.build())
    assert not (tmp_path / "s").exists()
    assert len(record(tmp_path / "s", tiny.build(), sites=[], logits="none")) == 7


def test_a_job_survives_a_killed_worker(tmp_path, model_folder, uninterrupted):
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        victim = cluster.workers[0].pid
        killer = threading.Thread(target=lambda: (wait_for_commits(tmp_path, 8), os.kill(victim, signal.SIGKILL)))
        killer.start()
        run = record(tmp_path, model_folder, scheduler=cluster.scheduler_address, **LONG_JOB)
        killer.join()
        assert cluster.workers[0].pid != victim
    assert_same_run(run, uninterrupted)
    assert not ss.verify(tmp_path, progress=False).damage


def test_local_workers_apply_edits(own_run, tmp_path, model_folder, prompt_rows):
    donor = record(tmp_path / "store", model_folder, prompt_rows[::-1], run="donor", max_new_tokens=20)
    # The last layer's stream decides the token, so patching it at every step gives the donor's texts.
    edit = ss.Patch(ss.Target("resid_post", 1), donor, steps="0:")
    on_a_worker = ss.intervene(own_run, edit, name="worker", compute=ss.Compute(workers=1))
    assert lists(on_a_worker["token"]) == lists(donor["token"]) != lists(own_run["token"])
    assert_same_run(on_a_worker, ss.intervene(own_run, edit, name="here"))


def test_a_writer_whose_tiles_a_rival_cleared_does_not_commit(tmp_path):
    path = tmp_path / "m/r"
    write_run(path, [6], lambda _, p, s: np.zeros((len(p), 1, 4)), width=4, tile=Tile(1, 2))
    open_folder(path).delete("n_steps/commits")
    attempt(path, 4, 1.0, finish=True, midway=lambda: attempt(path, 1, 2.0, finish=False))
    assert not len(ss.open_run(path, partial=True))


def test_a_writer_out_of_memory_stops_the_job(tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(BandWriter, "_write_tile", fail)
    with pytest.raises(ss.StepstoreError, match="Out of memory while writing"):
        record(tmp_path, tiny.build(), repeats=3)
    assert not len(ss.open_run(tmp_path / "llama/main", partial=True))
