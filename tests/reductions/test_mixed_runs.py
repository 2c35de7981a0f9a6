"""A run with every kind of reduction beside raw sites, under kills, workers, a lack of memory and exports."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import xarray as xr
from helpers import QUIET, assert_same_run, commits, record, wait_for_commits
from pretend_cuda import pretend_gpu
from processes import run_command, started

import stepstore as ss
from stepstore.extraction.engines.packed import PackedEngine
from stepstore.extraction.jobs import worker
from stepstore.extraction.jobs.pool_buffer import PoolBuffer
from stepstore.extraction.jobs.tile_buffer import TileBuffer

pytestmark = pytest.mark.filterwarnings("ignore:.*(cuts off active|cut off)")
DIRECTION = ss.Direction("resid_post", 0, np.arange(32))
MIXED = {
    "sites": ["mlp_out", "resid_post", "embed"],
    "dla": True,
    "pool": {"resid_post": "mean", "embed": "last", "peak": "max"},
    "derive": {"along": DIRECTION, "peak": DIRECTION, "few": ss.Derived(torch.relu, site="attn_out", top=4)},
    "prompt_steps": 2,
}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, model_folder):
    return record(tmp_path_factory.mktemp("mixed"), model_folder, **MIXED)


def test_plain_xarray_reads_it_and_only_such_a_run_has_version_3(mixed, run):
    stored = xr.Dataset(mixed.dataset.drop_dims("few_feature").variables)
    xr.testing.assert_equal(xr.open_zarr(mixed.path).compute(), stored.compute())
    folders = [Path(mixed.path), Path(mixed.path).with_name("weights"), *Path(mixed.path).parents[:2], Path(run.path)]
    versions = [json.loads((each / "zarr.json").read_text())["attributes"]["format_version"] for each in folders]
    assert versions == [3, 2, 2, 2, 2]


@pytest.mark.parametrize(("kind", "method"), [(PackedEngine, "advance"), (TileBuffer, "put"), (PoolBuffer, "prepare")])
def test_no_step_is_lost_or_counted_twice_when_memory_runs_out(
    mixed, tmp_path, model_folder, monkeypatch, kind, method
):
    calls, original = itertools.count(), getattr(kind, method)

    def failing(*args):
        if next(calls) == 6:
            raise torch.OutOfMemoryError("out of memory")
        return original(*args)

    monkeypatch.setattr(kind, method, failing)
    assert_same_run(record(tmp_path, model_folder, **MIXED), mixed)


def test_damage_is_found_and_the_same_call_mends_it(mixed, tmp_path, model_folder):
    run = record(tmp_path, model_folder, **MIXED)
    for name in ("resid_post/c.0.0.0", "few_index/c.1.0.0.0"):
        path = Path(run.path, name)
        path.write_bytes(path.read_bytes()[::-1])
    assert len(ss.verify(tmp_path, progress=False).damage) == 2
    ss.verify(tmp_path, repair=True, progress=False)
    assert_same_run(record(tmp_path, model_folder, **MIXED), mixed)


@pytest.mark.slow
@pytest.mark.parametrize("compute", [{"workers": 2}, {"compile": True}], ids=lambda options: next(iter(options)))
def test_workers_and_the_compiler_give_the_same(mixed, tmp_path, model_folder, compute):
    assert_same_run(record(tmp_path, model_folder, **MIXED, **compute), mixed)


@pytest.mark.slow
def test_a_killed_job_resumes(tmp_path, model_folder, cli):
    DIRECTION.save("along.json")
    Path("p.json").write_text(json.dumps(tiny.PROMPTS))
    options = "--no-chat --temperature 1 --repeats 20 --max-new-tokens 10 --batch-size 4"
    options += " --dla --derive along.json --pool mean --sites mlp_out"
    command = ["extract", "p.json", "store", "--model", model_folder, *options.split()]
    process = started(run_command, command, "errors.txt")
    try:
        wait_for_commits("store", 3)
    finally:
        process.kill()
        process.join()
    assert len(commits("store")) < 35
    cli(*command)
    cli(*command, "--run", "whole")
    assert_same_run(ss.open_run("store/tiny/main"), ss.open_run("store/tiny/whole"))


def test_exports_keep_what_is_asked_for(mixed, tmp_path):
    ss.export(mixed, tmp_path / "whole.zip", progress=False)
    assert_same_run(ss.open_run(tmp_path / "whole.zip/tiny/main"), mixed, tolerance=0)
    ss.export(mixed, tmp_path / "part", sites=["resid_post", "few"], layers=[1], prompts=[1, 6], progress=False)
    part, chosen = ss.open_run(tmp_path / "part/tiny/main"), mixed.select([1, 6])
    assert part.sites == ["resid_post", "few"] and "dla_final" not in part and not ss.verify(tmp_path / "part").damage
    np.testing.assert_array_equal(part["resid_post"], chosen["resid_post"].sel(layer=[1]))
    np.testing.assert_array_equal(part.prefill["few"], chosen.prefill["few"].sel(layer=[1]))
    ss.export(mixed, tmp_path / "all.h5", progress=False)
    with xr.open_dataset(tmp_path / "all.h5", group="tiny/main") as opened:
        for name in ("resid_post", "embed", "peak", "few_index", "dla_none", "term"):
            np.testing.assert_array_equal(opened[name], mixed.dataset[name])
    with pytest.raises(ss.StepstoreError, match="both pooled sites and values at each step"):
        ss.export(mixed, tmp_path / "all.parquet", progress=False)
    ss.export(mixed, tmp_path / "steps.parquet", sites=["few", "dla"], progress=False)
    first = pd.read_parquet(tmp_path / "steps.parquet").query("step == 0").sort_values("prompt")
    np.testing.assert_array_equal(np.stack(first["few_index_1"]), mixed.dataset["few_index"][:, 0, 1])


def test_an_export_whose_layers_leave_nothing_pooled_is_a_plain_run(tmp_path, model_folder):
    options = {"sites": ["mlp_out"], "derive": {"peak": DIRECTION}, "pool": {"peak": "max"}, "pool_by": "turn"}
    pooled = record(tmp_path, model_folder, **options)
    ss.export(pooled, tmp_path / "copy", layers=[1], progress=False)
    copy = ss.open_run(tmp_path / "copy/tiny/main")
    assert copy.attrs["settings"]["pool_by"] is None and xr.open_zarr(copy.path).attrs["format_version"] == 2
    assert "turn" not in copy.dataset.dims and not ss.verify(tmp_path / "copy").damage
    np.testing.assert_array_equal(copy["mlp_out"], pooled["mlp_out"].sel(layer=[1]))


def test_runs_that_were_reduced_otherwise_are_not_joined(mixed, tmp_path, model_folder):
    other = record(
        tmp_path,
        model_folder,
        ["Ho"],
        **MIXED | {"derive": MIXED["derive"] | {"along": ss.Direction("resid_post", 0, np.ones(32))}},
    )
    with pytest.raises(ss.StepstoreError, match="differ in the derived site 'along'"):
        ss.concat([mixed, other])


def test_its_effects_are_those_of_any_run_of_the_same_texts(mixed, tmp_path, model_folder):
    runs = mixed, record(tmp_path, model_folder)
    found, expected = (ss.backward(each, name=f"e{n}", store=tmp_path, compute=QUIET) for n, each in enumerate(runs))
    assert_same_run(found, expected)


def test_the_report_shows_what_it_can(mixed, tmp_path):
    assert "resid_post is pooled (mean)" in ss.write_report(mixed, tmp_path / "r.html", progress=False).read_text(
        "utf-8"
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_gpu_is_waited_for_once_a_step_and_gives_only_the_reduced_values(tmp_path, monkeypatch, dtype):
    sae, passes = torch.nn.Sequential(torch.nn.Linear(32, 500), torch.nn.ReLU()), []
    derive = {"along": DIRECTION, "sae": ss.Derived(sae, site="resid_post", top=4)}
    options = {"dla": True, "sites": ["resid_post"], "pool": "mean", "derive": derive}
    decode, advance, download, copied = worker.decode, PackedEngine.advance, TileBuffer._download, []
    with pretend_gpu() as gpu:
        model = ss.load_model(tiny.build().to("cuda", dtype), tiny.tokenizer())

        def counted(engine, counts):
            if not passes:
                gpu.count_anew()
            passes.append(counts)
            return advance(engine, counts)

        monkeypatch.setattr(worker, "decode", lambda *args: (passes.clear(), decode(*args)))
        monkeypatch.setattr(PackedEngine, "advance", counted)
        monkeypatch.setattr(
            TileBuffer, "_download", lambda own, tile: (copied.append(tile.shape), download(own, tile))[1]
        )
        run = record(tmp_path, model, **options)
    assert gpu.counts.waits.total() == len(passes), gpu.counts.waits
    assert gpu.counts.bytes_waited_for == 8 * 4 * run["n_steps"].sum()
    # Apart from one row of the stream for each prompt, only the terms, the score and the top features are copied.
    assert {shape[-1] for shape in copied} == {18, 1, 4, 32}
    assert sum(shape[1] for shape in copied if shape[-1] == 32) == 8
    assert abs(ss.dla(run, heads=True)["remainder"]).max() < (0.1 if dtype == torch.bfloat16 else 1e-3)


@pytest.mark.parametrize("family", ["llama", "falcon"])
def test_without_log_probabilities_later_layers_are_not_run(tmp_path, family):
    module, seen = tiny.build(family, num_hidden_layers=3), []
    model, options = ss.load_model(module, tiny.tokenizer()), {"sites": ["resid_post"], "layers": [1], "logits": "none"}
    full = record(tmp_path, model, prompt_steps="all", **options)
    model._model.anatomy.layers[2].module.register_forward_pre_hook(lambda *_: seen.append(1))
    model._model._state = None
    read = record(tmp_path, model, run="read", prompt_steps="all", logprobs=False, max_new_tokens=1, **options)
    again = ss.replay(full, name="again", model=model, recording=ss.Recording(logprobs=False, **options), compute=QUIET)
    assert bool(seen) == (family in tiny.PADDED) and set(read.table()["completion"]) == {""}
    np.testing.assert_allclose(read.prefill["resid_post"], full.prefill["resid_post"], atol=1e-4)
    np.testing.assert_allclose(read["resid_post"], full["resid_post"][:, :1], atol=1e-4)
    np.testing.assert_allclose(again["resid_post"], full["resid_post"], atol=1e-4)
    assert "token_logprob" not in again.tokens() and len(ss.most_active(read, site="resid_post", unit=0, steps="all"))
    assert ss.write_report(tmp_path, tmp_path / "report.html", progress=False).exists()
    assert ss.evaluate(again)["mean"].sel(metric="words").notnull()
    with pytest.raises(ss.StepstoreError, match="can choose no tokens"):
        record(tmp_path, model, run="other", logprobs=False)
