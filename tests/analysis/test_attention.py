"""Attention patterns from stored queries and keys, against transformers' eager attention."""

import tracemalloc

import dask
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import xarray as xr
from helpers import QUIET, record, texts

import stepstore as ss
from stepstore.analysis import patterns
from stepstore.analysis.results import array_files

KEYED = {"sites": ["query", "key"], "logits": "none", "max_new_tokens": 4}


@torch.inference_mode()
def assert_equals_eager(result, run, model):
    model.set_attn_implementation("eager")
    for values, (ids, tokens) in zip(result["value"].compute(), texts(run), strict=True):
        eager = torch.cat(model(torch.tensor([ids + tokens[:-1]]), output_attentions=True).attentions).numpy()
        positions, length = values["step"].to_numpy() + len(ids) - 1, eager.shape[-1]
        exists = (positions >= 0) & (positions < length)
        expected = eager[np.ix_(values["layer"], values["head"], positions[exists])].transpose(2, 0, 1, 3)
        np.testing.assert_allclose(values[exists, ..., :length], expected, atol=2e-4)
        assert values[~exists].isnull().all() and values[..., length:].isnull().all()


@pytest.fixture(scope="module")
def keyed(tmp_path_factory, model_folder):
    """It has keys for every position, and the rest for only two before step 0."""
    return record(tmp_path_factory.mktemp("keyed") / "store", model_folder, prompt_steps=2, **KEYED)


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family not in tiny.PADDED])
def test_patterns_equal_eager_attention(tmp_path, family):
    model = tiny.build(family)
    run = record(tmp_path, model, tiny.PROMPTS[:3], prompt_steps="all", **KEYED)
    assert_equals_eager(ss.attention(run, steps="all"), run, model)


def test_keys_are_stored_for_the_whole_prompt(keyed, model_folder, tmp_path):
    stored, n_input = xr.open_zarr(f"{keyed.path}/prefill"), keyed["n_input"].to_numpy()
    assert (stored["key"][..., 0, 0].count("step") == n_input - 1).all()
    assert (stored["query"][..., 0, 0].count("step") == 2).all()
    assert_equals_eager(ss.attention(keyed, steps="-2:", layers=1, heads=[3, 0]), keyed, tiny.build())
    with pytest.raises(ss.StepstoreError, match="prompt_steps=3"):
        ss.attention(keyed, steps=-3)
    plain = record(tmp_path / "a", model_folder, **KEYED)
    assert "query" not in plain.prefill
    assert_equals_eager(ss.attention(plain), plain, tiny.build())


def test_exports_keep_what_attention_needs(keyed, tmp_path):
    ss.export(keyed, tmp_path / "a", prompts=[1, 2, 5], weights=False, progress=False)
    copy = ss.open_run(tmp_path / "a/tiny/main")
    assert_equals_eager(ss.attention(copy, steps="-2:"), copy, tiny.build())
    ss.export(keyed, tmp_path / "b", sites=["query"], progress=False)
    queries = ss.open_run(tmp_path / "b/tiny/main").prefill["query"]
    xr.testing.assert_equal(queries.compute(), keyed.prefill["query"][:, -2:].compute())
    assert ss.verify(tmp_path / "a", progress=False).damage == ss.verify(tmp_path / "b", progress=False).damage == []


def test_the_files_hold_the_same_weights(keyed, cli, monkeypatch):
    monkeypatch.setattr(patterns, "_CHUNK_BYTES", 2000)
    monkeypatch.setattr(array_files, "_PIECE_BYTES", 8000)
    result = ss.attention(keyed, layers=[1], steps="-1:")
    assert_equals_eager(result, keyed, tiny.build())
    for name in ("a.csv", "a.zarr", "a.h5"):
        cli("attention", keyed.path, "--layers", 1, "--steps=-1:", "--out", name)
    table = pd.read_csv("a.csv")
    assert list(table) == ["prompt", "step", "layer", "head", "position", "value"]
    last = table.groupby(["prompt", "step"])["position"].max().reset_index()
    assert (last["position"] == keyed["n_input"].to_numpy()[last["prompt"]] - 1 + last["step"]).all()
    np.testing.assert_allclose(table.groupby(["prompt", "step", "head"])["value"].sum(), 1, atol=1e-5)
    for name in ("a.zarr", "a.h5"):
        xr.testing.assert_equal(ss.open_result(name)["value"].compute(), result["value"].compute())
    picked = ss.to_table(result.sel(prompt=2, head=1, step=0))
    np.testing.assert_allclose(
        picked["value"], table.query("prompt == 2 and head == 1 and step == 0")["value"], atol=1e-6
    )
    summary = cli("attention", keyed.path, "--layers", 1, "--heads", 2, "--steps=-1:").out.split()
    assert float(summary[-4]) == pytest.approx(table.query("head == 2 and position == 0")["value"].mean(), rel=0.01)


def test_a_long_text_takes_little_memory(tmp_path):
    model, n = tiny.build("mistral", max_position_embeddings=4096, sliding_window=3000, num_hidden_layers=1), 4000
    run = record(tmp_path, model, [np.random.default_rng(0).integers(0, 250, n).tolist()], prompt_steps="all", **KEYED)
    tracemalloc.start()
    with dask.config.set(scheduler="synchronous"):
        totals = ss.attention(run, steps="all")["value"].sum("position").compute()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(totals, 1, atol=1e-4)
    assert peak < 4 * totals.sizes["head"] * n * n / 3


def test_other_models_and_runs_are_refused(tmp_path, run):
    with pytest.raises(ss.StepstoreError, match="query needs a model whose attention"):
        record(tmp_path / "store", tiny.build("bloom"), **KEYED)
    assert not (tmp_path / "store").exists()
    with pytest.raises(ss.StepstoreError, match="query,key among"):
        ss.attention(run)


def test_edits_of_queries_and_keys_change_the_pattern(keyed, tmp_path):
    edits = [
        ss.Zero(ss.Target("query", 0, heads=[1]), steps="all"),
        ss.Zero(ss.Target("key", 1, heads=[1]), steps="all"),
    ]
    edited = ss.intervene(
        keyed, edits, name="e", store=tmp_path, recording=ss.Recording(sites=["query", "key"]), compute=QUIET
    )
    weights = ss.attention(edited.select([1]), steps=0)["value"].squeeze()
    is_uniform = (abs(weights - 1 / weights.sizes["position"]) < 1e-6).all("position")
    assert is_uniform.to_numpy().tolist() == [[False, True, False, False], [False, False, True, True]]


def test_the_plot_shows_the_weights_and_the_tokens(keyed):
    result = ss.attention(keyed, steps="-2:1")
    panel = ss.plot_attention(result, keyed, prompt=5, heads=[(1, 2)]).axes[0]
    expected = result["value"].sel(prompt=5, layer=1, head=2).dropna("position")
    np.testing.assert_allclose(panel.images[0].get_array(), expected)
    assert "".join(label.get_text() for label in panel.get_xticklabels()) == "<s>" + tiny.PROMPTS[5]
    assert [label.get_text() for label in panel.get_yticklabels()] == list("ree")
