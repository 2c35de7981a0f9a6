import re
import shlex
import tracemalloc

import numpy as np
import pytest
import tiny
import torch
from helpers import QUIET, plain_pass, record, texts
from peft import LoraConfig, get_peft_model
from scipy.special import log_softmax

import stepstore as ss
from stepstore.analysis.differences import divergence
from stepstore.analysis.differences.aligning import Beside
from stepstore.analysis.differences.cka import cka_with_interval
from stepstore.cli.flags import with_flags
from stepstore.selection.rows import Rows


def cka_by_kernels(x, y):
    """The definition, through centred kernel matrices."""
    centring = np.eye(len(x)) - 1 / len(x)
    k, m = (centring @ (each @ each.T) @ centring for each in (x.astype(float), y.astype(float)))
    return (k * m).sum() / np.sqrt((k * k).sum() * (m * m).sum())


def kl_of(a, b):
    a, b = (log_softmax(np.asarray(each, float), axis=-1) for each in (a, b))
    return (np.exp(a) * (a - b)).sum(axis=-1)


@pytest.fixture(scope="module")
def other_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("models") / "other", seed=1)


@pytest.fixture(scope="module")
def other(run, other_folder, tmp_path_factory):
    """Another model on the tokens of `run`, in chunks of another shape."""
    return ss.replay(run, model=other_folder, store=tmp_path_factory.mktemp("other"), compute=ss.Compute(batch_size=7))


def test_it_equals_numpy_and_reads_nothing_until_computed(run, other, reads, monkeypatch):
    monkeypatch.setattr(divergence, "_TOKENS_AT_ONCE", 37)
    monkeypatch.setattr(divergence, "_ROWS_AT_ONCE", 50)
    lazy = ss.compare(run.path, other.path)
    assert not any("resid_post" in path or "/logits/" in path for path, _ in reads)
    result = lazy.compute()
    x, y = run["resid_post"].to_numpy(), other["resid_post"].to_numpy()
    kl, distance = kl_of(run["logits"], other["logits"]), np.linalg.norm(x - y, axis=-1)
    relative = 2 * distance / (np.linalg.norm(x, axis=-1) + np.linalg.norm(y, axis=-1))
    assert np.isnan(kl).any() and np.nanmin(kl) > 1e-3
    for name, expected in {"kl": kl, "distance": distance, "relative_distance": relative}.items():
        np.testing.assert_allclose(result[name], expected, rtol=1e-4)
        np.testing.assert_allclose(result[f"mean_{name}"], np.nanmean(expected, axis=(0, 1)), rtol=1e-4)
    exists = ~np.isnan(kl)
    by_layer = [cka_by_kernels(x[exists][:, layer], y[exists][:, layer]) for layer in range(x.shape[2])]
    np.testing.assert_allclose(result["cka"], by_layer, rtol=1e-4)
    for name in ("mean_kl", "mean_distance", "cka"):
        assert (result[f"{name}_low"] < result[name]).all() and (result[name] < result[f"{name}_high"]).all()


@pytest.mark.parametrize("recording", [{"compact": True}, {"logits": "none", "sites": ["resid_post"]}])
def test_runs_without_stored_logits_give_the_same(run, other, other_folder, tmp_path, recording):
    lean = ss.replay(run, model=other_folder, store=tmp_path, recording=ss.Recording(**recording), compute=QUIET)
    result, expected = ss.compare(run, lean).compute(), ss.compare(run, other).compute()
    for name in expected:
        np.testing.assert_allclose(result[name], expected[name], rtol=1e-3, atol=1e-5)


def test_a_selection_is_compared_with_its_own_prompts_at_its_own_steps(run, other, other_folder, tmp_path):
    part = ss.replay(run.where("group=b"), model=other_folder, store=tmp_path, compute=QUIET)
    whole = ss.compare(run, other).compute().sel(prompt=run.where("group=b").prompts, step=slice(2, 4), layer=[1])
    result = ss.compare(run, part, steps="2:5", layers=[-1]).compute()
    assert result["prompt"].to_numpy().tolist() == whole["prompt"].to_numpy().tolist() != part.prompts
    for name in ("kl", "distance"):
        np.testing.assert_allclose(result[name], whole[name], rtol=1e-3)
    np.testing.assert_allclose(ss.compare(part, run, steps="2:5", layers=[1])["distance"], whole["distance"], rtol=1e-3)


def test_an_adapter_in_one_layer_is_found_at_that_layer(tmp_path):
    folder = tiny.save(tmp_path / "deep", num_hidden_layers=5)
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["down_proj"], layers_to_transform=[3], init_lora_weights=False)
    adapted = get_peft_model(tiny.build(num_hidden_layers=5), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    base = record(tmp_path / "store", folder)
    spec = ss.ModelSpec(folder, adapter=str(tmp_path / "adapter"))
    result = ss.compare(base, ss.replay(base, model=spec, model_name="adapted", compute=QUIET)).compute()
    assert (result["mean_relative_distance_high"][:3] < 1e-5).all() and result["mean_relative_distance_low"][3] > 1e-3
    assert (result["cka"][:3] > 1 - 1e-6).all() and result["cka"][3] < 1 - 1e-5
    ids, tokens = texts(base)[0]
    expected = kl_of(*(plain_pass(model, ids, tokens)[0] for model in (tiny.build(num_hidden_layers=5), adapted)))
    np.testing.assert_allclose(result["kl"][0, : len(tokens)], expected, rtol=0.01, atol=1e-6)


@pytest.mark.parametrize("kind", ["model", "edit"])
@pytest.mark.parametrize("in_python", [True, False])
def test_other_ids_are_refused_with_the_call_that_aligns_them(
    kind, in_python, model_folder, other_folder, tmp_path, cli
):
    first = record(tmp_path / "my store", model_folder, prompt_steps=2)
    if kind == "model":
        second = record(tmp_path / "my store", other_folder)
    else:
        push = ss.Add(ss.Direction("resid_post", 0, np.full(first["embed"].shape[-1], 3.0)))
        second = ss.intervene(first, push, name="pushed", compute=QUIET)
    with pytest.raises(ss.StepstoreError, match=r"other tokens in prompt \d+ from step \d+ on") as refusal:
        ss.compare(first, second)
    for call in re.findall("`(replay.*?)`", refusal.value.args[0]):
        if in_python:
            eval(call, {"replay": ss.replay, "ModelSpec": ss.ModelSpec, "Recording": ss.Recording})
        else:
            cli(*shlex.split(with_flags(f"`{call}`"))[1:])
    (made,) = (tmp_path / "my store").glob("*/on-*")
    if kind == "model":
        assert ss.compare(first, made, steps=-2)["mean_kl"] > 1e-3
    else:
        assert ss.compare(made, f"{second.path}-recorded")["mean_kl"] > 1e-3


def test_overlapping_selections_and_runs_joined_in_another_order_are_paired(run, other):
    whole = ss.compare(run, other)["kl"].compute()
    overlap = ss.compare(run.select(range(7)), other.select(range(3, 10)))["kl"].compute()
    np.testing.assert_allclose(overlap, whole[3:7, : overlap.sizes["step"]], rtol=1e-5)
    swapped = ss.concat([other.select(range(10, 21)), other.select(range(10))])
    np.testing.assert_allclose(ss.compare(run, swapped)["kl"], whole, rtol=1e-5)


def test_what_cannot_be_compared_is_left_out_or_refused(run, other_folder, tmp_path):
    def replayed(name, model=other_folder, **recording):
        return ss.replay(
            run, model=model, store=tmp_path, name=name, recording=ss.Recording(**recording), compute=QUIET
        )

    with pytest.warns(UserWarning, match="activations are not compared"):
        assert "cka" not in ss.compare(run, replayed("logits", sites=()))
    with pytest.warns(UserWarning, match="KL divergence needs"):
        result = ss.compare(run, first := replayed("first", layers=[0], logits=5))
    assert "kl" not in result and result["layer"].to_numpy().tolist() == [0]
    with pytest.warns(UserWarning, match="differ in depth"):
        assert "cka" not in ss.compare(run, replayed("deep", tiny.save(tmp_path / "models/deep", num_hidden_layers=3)))
    with pytest.warns(UserWarning, match="another width"):
        result = ss.compare(run, wide := replayed("wide", tiny.save(tmp_path / "models/wide", hidden_size=48)))
    exists = run["token"].to_numpy() >= 0
    expected = cka_by_kernels(*(each["resid_post"].to_numpy()[exists][:, 1] for each in (run, wide)))
    assert "distance" not in result and result["cka"][1] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(ss.StepstoreError, match="did not record layer 1"):
        ss.compare(run, first, layers=[1])
    with pytest.raises(ss.StepstoreError, match="needs full logits"):
        ss.compare(run, replayed("texts", sites=(), logits="none"))
    with pytest.raises(ss.StepstoreError, match="prompt_steps"):
        ss.compare(replayed("prompts", prompt_steps="all"), run, steps="all")


def test_further_tokens_of_one_vocabulary_count(run, tmp_path):
    folder = tiny.save(tmp_path / "larger", vocab_size=len(tiny.tokenizer()) + 100)
    larger = ss.replay(run, model=folder, store=tmp_path / "store", compute=QUIET)
    a, b = (log_softmax(each["logits"].to_numpy().astype(float), axis=-1) for each in (run, larger))
    expected = (np.exp(a) * (a - b[..., : a.shape[-1]])).sum(axis=-1)
    np.testing.assert_allclose(ss.compare(run, larger)["kl"], expected, rtol=1e-4)
    with pytest.warns(UserWarning, match="is infinite"):
        assert "kl" not in ss.compare(larger, run)


def test_the_table_the_file_and_the_command(run, other, cli, tmp_path):
    result = ss.compare(run, other)
    assert list(ss.to_table(result)) == ["prompt", "step", "layer", "kl", "distance", "relative_distance"]
    assert list(ss.to_table(result[["cka", "cka_low"]])) == ["layer", "cka", "cka_low"]
    said = cli("compare", run.path, other.path, "--where", "group=a", "--plot", "both.png").out
    assert f"{float(result['kl'].sel(prompt=run.where('group=a').prompts).mean()):.4g} nats" in said
    cli("compare", run.path, other.path, "--out", "both.zarr")
    saved = ss.open_result(tmp_path / "both.zarr")
    for name in result:
        np.testing.assert_allclose(saved[name], result[name])
    assert len(ss.plot_compare(saved).axes) == 3 and (tmp_path / "both.png").stat().st_size > 10_000


class Held:
    def __init__(self, values):
        self.values, self.width = values.astype(np.float32), values.shape[1]

    def read(self, rows, units=None):
        return self.values[rows.prompt][:, slice(None) if units is None else units]


class Listed(Rows):
    def batches(self, most_rows, most_tiles=None):
        return [slice(first, first + most_rows) for first in range(0, len(self), most_rows)]


def listed(count):
    return Listed(np.arange(count), np.zeros(count, int))


def test_the_interval_of_cka_covers_the_truth_where_a_prompts_steps_are_alike():
    random, n_prompts, n_steps = np.random.default_rng(0), 40, 8
    mixing = random.normal(size=(8, 8)) + 2 * np.tile(np.eye(4), (2, 2))
    covariance = mixing.T @ mixing
    truth = (
        np.square(covariance[:4, 4:]).sum() / np.linalg.norm(covariance[:4, :4]) / np.linalg.norm(covariance[4:, 4:])
    )
    found = []
    for _ in range(300):
        noise = random.normal(size=(n_prompts, 1, 8)) + random.normal(size=(n_prompts, n_steps, 8))
        values = 1000 + noise.reshape(-1, 8) @ mixing
        source = Beside(Held(values[:, :4]), Held(values[:, 4:]))
        found.append(cka_with_interval(source, listed(len(values)), np.repeat(np.arange(n_prompts), n_steps)))
    cka, low, high = np.transpose(found)
    assert np.mean((low < truth) & (truth < high)) > 0.92 and np.mean(high - low) < 6 * cka.std()


def test_the_divergence_holds_few_logits_at_once_and_takes_ruled_out_tokens():
    a, b = np.random.default_rng(0).normal(size=(2, 64, 200_000)).astype(np.float32)
    a[:, :5000] = b[:, :5000] = -np.inf

    class Columns(Held):
        def read(self, rows, units):
            return self.values[:, units]

    measure = divergence.Divergence(*(divergence._Logits(Columns(each), None) for each in (a, b)), a.shape[1])
    tracemalloc.start()
    found, (_, peak) = measure.at(listed(64)), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_allclose(found, kl_of(a[:, 5000:], b[:, 5000:]), rtol=1e-5)
    assert peak < a.nbytes / 4
