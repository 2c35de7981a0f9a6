"""Jobs that are killed, that cannot write, or that meet a second writer."""

import errno
import itertools
import json
import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import tiny
import xarray as xr
from helpers import assert_same_run, commits, lists, record, wait_for_commits
from processes import run_command, started
from synthetic import write_run

import stepstore as ss
from stepstore.store.folders.local import LocalFolder, LocalUpload
from stepstore.store.folders.locations import open_folder
from stepstore.store.format.array_records import ARRAYS
from stepstore.store.format.group import open_group
from stepstore.store.format.layout import Tile
from stepstore.store.writing.bands import BandWriter
from stepstore.store.writing.pool import WriterPool


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_a_killed_process_resumes(tmp_path, model_folder, uninterrupted, cli, stop):
    Path("p.json").write_text(json.dumps(tiny.PROMPTS))
    options = "--no-chat --temperature 1 --repeats 30 --max-new-tokens 10 --sites mlp_out --logits none --batch-size 4"
    command = ["extract", "p.json", "store", "--model", model_folder, *options.split()]
    process = started(run_command, command, "errors.txt")
    try:
        wait_for_commits("store", 4)
        os.kill(process.pid, signal.SIGSTOP)
        cli(*command, fails="Another process is writing")
        cli("probe", "store/tiny/main", fails="of 210 prompts; run the command that started it again")
        partial = ss.open_run("store/tiny/main", partial=True)
        assert_same_run(partial, uninterrupted.select(partial.table().index))
        assert "mlp_out" in cli("units", "store/tiny/main", "--site", "mlp_out", "--split", "row", "--partial").out
    finally:
        os.kill(process.pid, stop)
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGCONT)
    process.join()
    assert "Traceback" not in Path("errors.txt").read_text() and process.exitcode
    before = commits("store")
    cli(*command, "--batch-size", "3")
    assert len(before) < 53 and before.items() <= commits("store").items()
    assert_same_run(ss.open_run("store/tiny/main"), uninterrupted)


def kind_of(path):
    """Tell the files of the store, the model, its weights and its run apart, but not those of different arrays."""
    return "weights" in path.parts, len(path.parts), path.parent.name == "commits", re.sub(r"\d", "", path.name)


@pytest.mark.slow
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
            block.end_block(0, [dict.fromkeys(ARRAYS, np.ones(n_steps)) | ending])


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
    with pytest.raises(ss.StepstoreError, match=r"`Recording.sites`, `Recording.layers`, `Recording.logits`"):
        record(tmp_path / "s", tiny.build())
    assert not (tmp_path / "s").exists()
    assert len(record(tmp_path / "s", tiny.build(), sites=[], logits="none")) == 7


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
