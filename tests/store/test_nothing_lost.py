"""No command destroys bytes that are sound and cannot be made again."""

import errno
import itertools
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import tiny
import xarray as xr
from helpers import assert_same_run, record

import stepstore as ss
from stepstore.store.copying import export
from stepstore.store.folders.local import LocalUpload
from stepstore.store.writing import set_aside

ROWS = [{"prompt": f"a b {i}", "n": i} for i in range(6)]
SAMPLED = {"max_new_tokens": 4, "batch_size": 2, "temperature": 1.0, "sites": ["mlp_out"], "logits": 2}


@pytest.fixture(scope="module")
def model():
    return tiny.build()


@pytest.fixture(scope="module")
def sound(tmp_path_factory, model):
    """A store with a sampled run of a model that was passed as an object, and with copies of it beside."""
    top = tmp_path_factory.mktemp("sound")
    record(top / "original", model, ROWS, **SAMPLED)
    for name, options in {"whole": {}, "prompts": {"where": ["n>0"]}, "sites": {"sites": []}}.items():
        ss.export(top / "original", top / name, progress=False, **options)
    return top


@pytest.fixture
def store(sound, tmp_path, request):
    return shutil.copytree(sound / getattr(request, "param", "original"), tmp_path / "store")


def data_files(store):
    return sorted(path for path in store.rglob("[!.]*") if path.is_file() and path.name != "zarr.json")


def held(store):
    """Return the contents of all files that hold data, whatever their names."""
    return {path.read_bytes() for path in data_files(store)}


def damage_at_random(store, seed):
    random, files = np.random.default_rng(seed), [path for path in data_files(store) if path.suffix != ".md"]
    for path in random.choice(files, 3, replace=False):
        path.unlink() if random.random() < 0.5 else path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
@pytest.mark.parametrize("store", ["original", "whole"], indirect=True)
def test_a_repair_keeps_every_byte_until_the_same_call_has_replaced_it(store, sound, model, seed, monkeypatch):
    damage_at_random(store, seed)
    before = held(store)
    assert all(damage.repairable for damage in ss.verify(store, repair=True, progress=False).damage)
    assert before <= held(store)

    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(LocalUpload, "finish", full_disk)
        record(store, model, ROWS, **SAMPLED)
    assert before <= held(store)
    run, original = record(store, model, ROWS, **SAMPLED), ss.open_run(sound / "original/llama/main")
    assert_same_run(run, original)
    xr.testing.assert_equal(run.weights.compute(), original.weights.compute())
    assert not ss.verify(store, progress=False).damage and not list(store.rglob("n_steps/.[!c]*"))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("store", ["prompts", "sites"], indirect=True)
def test_a_repair_leaves_a_copy_that_no_call_can_resume_as_it_is(store, seed, cli):
    damage_at_random(store, seed)
    (store / "llama/main/end_prob/c.1.0").unlink(missing_ok=True)
    before = {path: path.read_bytes() for path in data_files(store)}
    out = cli("verify", store, "--repair", status=1).out
    assert "No command can make" in out and "extract" not in out
    assert {path: path.read_bytes() for path in data_files(store)} == before


@pytest.mark.parametrize("store", ["prompts"], indirect=True)
def test_a_copy_gets_its_completion_mark_back(store, cli):
    (store / "llama/main/n_steps/commits/complete.json").unlink()
    assert "complete.json is missing" in cli("verify", store, status=1).out
    cli("verify", store, "--repair")
    assert len(ss.open_run(store / "llama/main")) == 5


@pytest.mark.parametrize("store", ["whole"], indirect=True)
def test_a_whole_copy_without_its_commits_is_damaged_and_set_aside(store, model):
    shutil.rmtree(store / "llama/main/n_steps/commits")
    before = held(store)
    assert ss.verify(store, progress=False).damage
    assert ss.verify(store, repair=True, progress=False).unfinished and held(store) == before
    assert not ss.verify(store, progress=False).damage


def test_a_repair_undoes_the_metadata_of_another_run(store, sound, model):
    record(store, model, ROWS, run="other", seed=1, **SAMPLED)
    shutil.copy(store / "llama/other/zarr.json", store / "llama/main")
    (damage,) = ss.verify(store, repair=True, progress=False).damage
    assert "main/zarr.json belongs to another run" in damage.fault
    assert_same_run(ss.open_run(store / "llama/main"), ss.open_run(sound / "original/llama/main"))


def test_a_run_that_lost_its_metadata_and_its_mark_gets_both_back(store, sound):
    for key in ("zarr.json", "n_steps/commits/complete.json"):
        (store / "llama/main" / key).write_text("{")
    ss.verify(store, repair=True, progress=False)
    assert_same_run(ss.open_run(store / "llama/main"), ss.open_run(sound / "original/llama/main"))


def test_a_store_that_lost_its_listing_gets_it_back(store):
    listing = (store / "zarr.json").read_bytes()
    (store / "zarr.json").unlink()
    (damage,) = ss.verify(store, repair=True, progress=False).damage
    assert "store/zarr.json is missing" in damage.fault and (store / "zarr.json").read_bytes() == listing


def test_the_sound_weights_stay_in_use_after_a_repair(store):
    texts = ss.open_run(store / "llama/main").tokens()
    (store / "llama/weights/out_proj/c.1.0.0").unlink()
    ss.verify(store, repair=True, progress=False)
    assert ss.open_run(store / "llama/main").tokens().equals(texts)


def test_a_repair_of_a_run_whose_function_is_lost_can_be_undone(store, model):
    edit = ss.Apply(ss.Target("mlp_out", 0), lambda x: x * 3, steps="all")
    run = ss.intervene(store / "llama/main", edit, name="e", model=model, tokenizer=tiny.tokenizer())
    table = run.table()
    Path(run.path, "end_prob/c.0.0").unlink()
    ss.verify(store, repair=True, progress=False)
    assert len(ss.open_run(run.path, partial=True)) == 4
    shutil.copytree(Path(run.path, "n_steps/.set-aside"), run.path, dirs_exist_ok=True)
    assert ss.open_run(run.path).table().equals(table)


@pytest.mark.parametrize("n_moved", range(0, 15, 7))
def test_an_interrupted_repair_loses_nothing_to_the_next_job(store, model, monkeypatch, n_moved):
    for key in ("mlp_out/c.0.0.0.0", "n_steps/commits/complete.json"):
        (store / "llama/main" / key).unlink()
    texts, counter, move = (store / "llama/main/completion/c.0").read_bytes(), itertools.count(), set_aside._move

    def interrupted(source, target, keys):
        for key in keys:
            if next(counter) == n_moved:
                raise KeyboardInterrupt
            move(source, target, [key])

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(set_aside, "_move", interrupted)
        ss.verify(store, repair=True, progress=False)
    record(store, model, ROWS, **SAMPLED)
    assert texts in held(store)


def test_texts_that_come_out_differently_are_kept(store, model):
    earlier = (store / "llama/main/completion/c.1").read_bytes()
    (store / "llama/main/mlp_out/c.1.0.0.0").unlink()
    ss.verify(store, repair=True, progress=False)
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="Prompts 2 to 3 now have other texts"):
        patch.setattr(np.random, "default_rng", lambda *_: np.random.Generator(np.random.PCG64(1)))
        record(store, model, ROWS, **SAMPLED)
    assert (store / "llama/main/completion/c.1").read_bytes() != earlier and earlier in held(store)


def test_a_job_refuses_a_folder_with_arrays_and_no_metadata(store, model):
    (store / "llama/main/zarr.json").unlink()
    shutil.rmtree(store / "llama/main/n_steps")
    before = held(store)
    with pytest.raises(ss.DamagedStoreError, match="other arrays"):
        record(store, model, ROWS, **SAMPLED)
    assert held(store) == before


@pytest.mark.parametrize("name", ["copy", "copy.zip", "copy.h5"])
def test_an_export_keeps_a_file_that_appears_at_its_destination_meanwhile(store, tmp_path, monkeypatch, name):
    progress_bar = export.progress_bar
    monkeypatch.setattr(
        export, "progress_bar", lambda *a, **k: ((tmp_path / name).write_text("mine"), progress_bar(*a, **k))[1]
    )
    with pytest.raises(ss.StepstoreError, match="exists already"):
        ss.export(store, tmp_path / name, progress=False)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("is_source", [False, True])
def test_an_export_keeps_what_has_the_name_of_its_draft(store, tmp_path, is_source):
    mine = shutil.copytree(store, tmp_path / ".copy.partial/store")
    if is_source:
        (mine.parent / ".export").write_text("another plan")
    with pytest.raises(ss.StepstoreError, match=r"\.copy\.partial"):
        ss.export(mine if is_source else store, tmp_path / "copy", progress=False)
    assert held(mine) == held(store)


@pytest.mark.slow
def test_a_report_replaces_only_a_report(sound, tmp_path):
    (page := tmp_path / "page.html").write_text("<title>My thesis</title>")
    with pytest.raises(ss.StepstoreError, match=r"page\.html"):
        ss.write_report(sound / "sites", page, progress=False)
    assert "thesis" in page.read_text()
    for _ in range(2):
        ss.write_report(sound / "sites", tmp_path / "report.html", progress=False)
