"""DLA, the logit lens and CWA, against NumPy on the model's own weights."""

import weakref

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import xarray as xr
from helpers import record
from synthetic import write_run

import stepstore as ss
from stepstore.analysis.attribution import dla
from stepstore.analysis.text.lengths import lengths_by_step
from stepstore.store.format.layout import Tile
from stepstore.text import count_words


def test_terms_by_layer_head_and_unit(run, monkeypatch):
    monkeypatch.setattr("stepstore.analysis.common.graphs._PART_BYTES", 8000)
    model, stored = tiny.build(), run.dataset.compute()
    rows = model.lm_head.weight.numpy()[stored["token"]]
    final = stored["resid_post"].to_numpy()[:, :, -1]
    normed = rows * model.model.norm.weight.numpy() / np.sqrt((final**2).mean(-1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(
        ss.dla(run, norm="none")["mlp"], np.einsum("pslu,psu->psl", stored["mlp_out"], rows), atol=1e-4
    )
    np.testing.assert_allclose(ss.dla(run, units=True)["mlp"], stored["mlp_out"] * normed[:, :, None], atol=1e-5)
    third_head = (
        stored["head_out"].to_numpy()[:, :, 1, 16:24]
        @ model.model.layers[1].self_attn.o_proj.weight.numpy()[:, 16:24].T
    )
    np.testing.assert_allclose(
        ss.dla(run, heads=True)["attn"].sel(layer=1, head=2), (third_head * normed).sum(-1), atol=1e-5
    )
    assert abs(ss.dla(run, units=True)["remainder"]).max() < 1e-3


@pytest.mark.parametrize("family", ["gemma2", "phi"])
def test_given_tokens_and_differences(tmp_path, family):
    run = record(tmp_path, tiny.build(family, end_tokens=[tiny.END]))
    logits, dog = run["logits"].to_numpy(), tiny.tokenizer().convert_tokens_to_ids(" dog")
    for minus, expected in (
        (None, logits[..., tiny.END]),
        (" dog", logits[..., tiny.END] - logits[..., dog]),
        (0, logits[..., tiny.END] - logits[..., 0]),
    ):
        table = ss.to_table(ss.dla(run, token="end", minus=minus))
        explained = table[table["component"] != "remainder"].groupby(["prompt", "step"])["value"].sum()
        np.testing.assert_allclose(explained, expected[~np.isnan(expected)], atol=1e-3)


@pytest.mark.parametrize(("family", "norm"), [("llama", "model.norm"), ("gpt2", "transformer.ln_f")])
def test_the_lens_uses_each_layers_own_divisor(tmp_path, family, norm):
    model = tiny.build(family)
    run = record(tmp_path, model)
    valid = run["token"].to_numpy() >= 0
    logits = model.lm_head(model.get_submodule(norm)(torch.tensor(run["resid_post"].to_numpy()[valid][:, 0])))
    lens = ss.logit_lens(run, token=65, layers=[0], top=True).compute()
    np.testing.assert_allclose(lens["logit"].to_numpy()[valid][:, 0], logits[:, 65], atol=1e-4)
    np.testing.assert_allclose(lens["logprob"].to_numpy()[valid][:, 0], logits.log_softmax(1)[:, 65], atol=1e-4)
    np.testing.assert_array_equal(lens["top_token"].to_numpy()[valid][:, 0], logits.argmax(1))


@pytest.mark.parametrize(
    ("text", "options", "signs"),
    [
        ("The dog runs", {}, "++++"),
        ("The dog .", {}, "+++-"),
        ("The dog .", {"sign": "equation"}, "++++"),
        ("The dog runs fast .", {}, "+++---"),
        ("The dog runs é", {}, "+++++--"),
        ("The dog .", {"unit": "tokens"}, "++++"),
        ("The dog .", {"unit": "characters"}, "+---"),
        ("The dog .", {"sign": lambda lengths, target, ended: np.where(lengths == 2, 1, -1)}, "-+++"),
    ],
)
def test_signs(tmp_path, text, options, signs):
    run = record(tmp_path, tiny.build(), [{"prompt": "Hi", "text": text, "n": 3}], replay="text", max_new_tokens=None)
    expected = np.array([1 if sign == "+" else -1 for sign in signs]) @ ss.dla(run)["mlp"].to_numpy()[0] / len(signs)
    np.testing.assert_allclose(ss.cwa(run, target="n", **options)["mlp"][0], expected, atol=1e-6)


def test_words_at_every_step_of_random_texts():
    assert [count_words(text) for text in ("The dog .", "l'uomo", "well-known", "- _ 3")] == [2, 1, 1, 1]
    random = np.random.default_rng(0)
    for _ in range(200):
        text = "".join(random.choice(list("a é\n._-3🙂"), 12))
        assert lengths_by_step(text, np.arange(13), False, "words").tolist() == [
            count_words(text[:i]) for i in range(13)
        ]


def test_groups_intervals_and_differences(own_run, tmp_path, prompt_rows):
    each, grouped = ss.cwa(own_run, target="n").compute(), ss.cwa(own_run, target="n", by=["group", "n"]).compute()
    table = own_run.table()
    np.testing.assert_array_equal(each["cut_off"], table["finish_reason"] == "length")
    members = each["mlp"].to_numpy()[(table["group"] == "b") & (table["n"] == 2)]
    np.testing.assert_allclose(grouped["mlp"].sel(group="b", n=2), members.mean(0), atol=1e-6)
    pooled = ss.cwa(own_run, target="n", by=[], resamples=4000).compute()
    np.testing.assert_allclose(
        pooled["mlp_high"] - pooled["mlp_low"], 3.92 * each["mlp"].std("prompt") / 21**0.5, rtol=0.1
    )
    other = record(tmp_path / "store", tiny.build(seed=1), prompt_rows[:15], model_name="other", run="b")
    both = ss.cwa([own_run, other], target="n", by="group").compute()
    assert (
        both["mlp"].dims == ("model", "run", "group", "layer") and both["mlp"].sel(model="tiny", run="b").isnull().all()
    )
    difference = ss.cwa(own_run, target="n", by="group", baseline=other)["mlp"]
    np.testing.assert_allclose(
        difference, both["mlp"].sel(model="tiny", run="main") - both["mlp"].sel(model="other", run="b"), atol=1e-6
    )
    assert not ss.cwa(own_run, target="n", baseline=own_run)["mlp_high"].any()
    for result in (both, ss.dla([own_run, other]), ss.cwa([own_run, other], target="n"), ss.probe([own_run, other])):
        assert set(ss.to_table(result)[["model", "run"]].itertuples(index=False)) == {("tiny", "main"), ("other", "b")}
        for name in ("both.zarr", "both.h5"):
            ss.save(result, tmp_path / name)
            xr.testing.assert_allclose(
                xr.load_dataset(tmp_path / name).drop_vars(set(result.variables) - {"mlp", "r2"}),
                result.drop_vars(set(result.variables) - {"mlp", "r2"}),
            )


@pytest.mark.parametrize("name", ["a.zarr", "a.h5"])
def test_cwa_from_a_saved_attribution(run, cli, name):
    cli("dla", run.path, "--heads", "--out", name)
    for options in ([], ["--heads", "--by", "group", "--where", "n<3"]):
        cli("cwa", name, "--target", "n", *options, "--out", "saved.csv")
        cli("cwa", run.path, "--target", "n", *options, "--out", "direct.parquet")
        np.testing.assert_allclose(
            pd.read_csv("saved.csv")["value"], pd.read_parquet("direct.parquet")["value"], atol=1e-4
        )
    cli("cwa", name, "--target", "n", "--norm", "none", fails="made with --norm final")


def test_length_errors(run):
    table = run.table()
    errors = (table["completion"].map(count_words) - table["n"])[table["group"] == "b"]
    described = ss.length_error(run, target="n", by="group").sel(group="b")
    assert [described[name] for name in ("mean", "std", "q75", "mae")] == pytest.approx(
        [errors.mean(), errors.std(), errors.quantile(0.75), errors.abs().mean()]
    )


def test_a_missing_array_names_the_option(tmp_path):
    run = record(tmp_path, tiny.build(), sites=["attn_out", "mlp_out"], layers=[1], logits="none")
    for analyse, option in (
        (lambda: ss.dla(run, heads=True), "head_out among --sites"),
        (lambda: ss.logit_lens(run), "resid_post among --sites"),
        (lambda: ss.probe(run, layers=[0]), "among --layers"),
        (lambda: run["logits"], "--logits full"),
    ):
        with pytest.raises(ss.StepstoreError, match=option):
            analyse()
    with pytest.warns(UserWarning, match="remainder"):
        ss.dla(run)


def test_the_end_token_is_the_one_that_the_run_used(tmp_path):
    run = record(tmp_path, tiny.build(), [{"prompt": "Hi", "ids": [65, 3]}], replay="ids")
    np.testing.assert_array_equal(ss.dla(run, token="end")["logit"], run["logits"][..., 3])


def test_what_cwa_compares(own_run):
    with pytest.raises(ss.StepstoreError, match="differ in norm"):
        ss.cwa(ss.dla(own_run, norm="none"), target="n", baseline=own_run)
    with pytest.raises(ss.StepstoreError, match="other layers"):
        ss.cwa(ss.dla(own_run, layers=[0]), target="n", baseline=ss.dla(own_run, layers=[1]))
    edited = ss.intervene(own_run, ss.Zero(ss.Target("resid_post", 0, [1])), name="e", recording=ss.Recording())
    difference = ss.cwa(edited, target="col_n", baseline=own_run)
    assert difference["edit"][0].compute() == pytest.approx(ss.cwa(edited, target="n")["edit"][:, 0].mean().compute())
    assert ss.cwa(own_run, target="n", by=["prompt_text", "repeat"])["count"].sum() == 21


@pytest.mark.parametrize("by", [None, "n"])
def test_few_parts_of_a_large_run_are_held_at_once(tmp_path, monkeypatch, by):
    shape = {"width": 4, "layers": 3, "sites": ("attn_out", "mlp_out"), "tile": Tile(1, 4)}
    run = write_run(
        tmp_path / "m/r", [4] * 40, lambda _, p, s: np.ones((len(p), 3, 4)), columns={"n": [2] * 40}, **shape
    )
    alive, most, readout = weakref.WeakValueDictionary(), [], dla.readout

    def counted(*args):
        alive[len(most)] = state = readout(*args)
        most.append(len(alive))
        return state

    monkeypatch.setattr("stepstore.analysis.common.graphs._PART_BYTES", 64)
    monkeypatch.setattr(dla, "readout", counted)
    with pytest.warns(UserWarning, match="lacks embed"):
        ss.cwa(run, target="n", by=by).compute(num_workers=2)
    assert len(most) == 40 and max(most) <= 8
