"""Stores as users really keep them: behind links, copied by hand, on Windows and on file systems without locks."""

import errno
import fcntl
import os
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import tiny
import xarray as xr
from helpers import assert_same_run, record

import stepstore as ss
from stepstore.store.folders.local import LocalFolder
from stepstore.store.writing import claims


def test_a_link_to_a_run_finds_its_weights(run, cli):
    Path("latest").symlink_to(run.path)
    xr.testing.assert_equal(ss.dla("latest").compute(), ss.dla(run).compute())
    assert "No damage" in cli("verify", "latest").out
    cli("export", "latest", "copy")
    assert_same_run(ss.open_run("copy/tiny/main"), run, 0)


def test_a_run_copied_in_from_other_weights_is_reported(own_run, tmp_path, cli):
    shutil.copytree(record(tmp_path / "other", tiny.build(seed=1)).path, "store/tiny/foreign")
    for place in ("store", "store/tiny/foreign"):
        assert "another model's weights" in cli("verify", place, status=1).out
    cli("dla", "store/tiny/foreign", fails="another model's weights")


def test_a_tilde_is_the_home_folder_in_every_option(own_run, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    run = "~/store/tiny/main"
    Path("p.txt").write_text("Hi\n")
    Path("t.txt").write_text("Say: {prompt}")
    cli("probe", run, "--sites", "mlp_out", "--layers", "1", "--save", "~/p.json", "--out", "~/p.csv")
    cli("units", run, "--site", "mlp_out", "--layer", "1", "--out", "~/u.csv")
    cli("intervene", run, "--run", "a", "--add", "~/p.json", "--prompts", "~/p.txt", "--template-file", "~/t.txt")
    cli("intervene", run, "--run", "b", "--ranking", "~/u.csv", "--top", "1", "--zero", "--store", "~/second")
    cli("export", run, "~/copy.zip")
    assert ss.open_run("~/store/tiny/a").table()["prompt_text"].tolist() == ["Say: Hi"]
    assert not Path("~").exists() and all(Path(name).exists() for name in ("p.csv", "u.csv", "second", "copy.zip"))


def test_reading_and_saving_need_nothing_that_windows_lacks(run, tmp_path, monkeypatch):
    def open_only_files(path, *args, real=os.open, **options):
        if os.path.isdir(path) and "dir_fd" not in options and args[0] == os.O_RDONLY:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *args, **options)

    expected = ss.cwa(run, target="n", allow_cut_off=True)["mlp"].to_numpy()
    for name in ("pread", "posix_fadvise", "sched_getaffinity", "O_DIRECTORY"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.setattr(os, "open", open_only_files)
    ss.export(run.path, tmp_path / "copy.zip")
    ss.save(ss.dla(f"{tmp_path}/copy.zip\\tiny\\main"), tmp_path / "dla.zarr")
    np.testing.assert_allclose(
        ss.cwa(tmp_path / "dla.zarr", target="n", allow_cut_off=True)["mlp"], expected, atol=1e-6
    )


def test_without_file_locks_a_leftover_claim_is_named(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    claim = tmp_path / "llama/main/n_steps/.claim"
    claim.parent.mkdir(parents=True)
    claim.write_text("1\nanother-node\n")
    with pytest.raises(ss.StepstoreError, match=f"a killed job has left its lock; delete {claim}"):
        record(tmp_path, tiny.build())
    claim.unlink()
    assert len(record(tmp_path, tiny.build())) == len(tiny.PROMPTS)


def failing_with(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_needs_neither_locks_nor_syncs(tmp_path, monkeypatch, code):
    expected = record(tmp_path / "plain", model := tiny.build(), max_new_tokens=2)
    monkeypatch.setattr(fcntl, "flock", failing_with(code))
    monkeypatch.setattr(os, "fsync", failing_with(errno.EINVAL))
    ss.export(record(tmp_path / "store", model, max_new_tokens=2), tmp_path / "copy.zip")
    ss.save(ss.dla(f"{tmp_path}/copy.zip/llama/main"), tmp_path / "dla.h5")
    np.testing.assert_allclose(ss.open_result(tmp_path / "dla.h5")["mlp"], ss.dla(expected)["mlp"], atol=1e-6)


def test_a_sync_that_loses_data_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing_with(errno.EIO))
    with pytest.raises(OSError, match="Input/output"):
        LocalFolder(tmp_path).put("key", b"1", durably=True)


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(claims, "HEARTBEAT_SECONDS", 0.05)


@pytest.mark.parametrize("first", [fcntl.flock, failing_with(errno.ENOLCK)])
@pytest.mark.parametrize("second", [fcntl.flock, failing_with(errno.ENOLCK)])
def test_a_second_writer_is_refused_whichever_of_the_two_has_locks(tmp_path, monkeypatch, short_leases, first, second):
    folder = LocalFolder(tmp_path)
    monkeypatch.setattr(fcntl, "flock", first)
    with claims.claim(folder, "c") as check:
        monkeypatch.setattr(fcntl, "flock", second)
        with pytest.raises(ss.StepstoreError, match="Another process"), claims.claim(folder, "c"):
            pass
        monkeypatch.setattr(fcntl, "flock", first)
        check()
    monkeypatch.setattr(fcntl, "flock", second)
    with claims.claim(folder, "c") as check:
        check()


def test_without_locks_the_lease_of_a_job_killed_on_another_node_lapses(tmp_path, monkeypatch, short_leases):
    monkeypatch.setattr(fcntl, "flock", failing_with(errno.ENOLCK))
    monkeypatch.setattr(claims, "LEASE_SECONDS", 0.3)
    folder = LocalFolder(tmp_path)
    with claims.claim(folder, "c"):
        lease = (tmp_path / "c.lease").read_text()
    assert socket.gethostname() in lease
    (tmp_path / "c.lease").write_text(lease.replace(socket.gethostname(), "another-node"))
    with claims.claim(folder, "c") as check:
        check()
        (tmp_path / "c.lease").unlink()
        with pytest.raises(ss.StepstoreError, match="removed or replaced"):
            check()
