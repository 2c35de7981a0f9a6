"""DLA and the logit lens, against NumPy on the model's own weights."""

import numpy as np
import pytest
import tiny
import torch
from helpers import record

import stepstore as ss


@pytest.fixture
def small_parts(monkeypatch):
    """Make an analysis of even a tiny run take several tasks."""
    monkeypatch.setattr("stepstore.analysis.common.graphs._ONE_LAYER_BYTES", 8000)


@pytest.fixture(scope="module")
def by_hand(run):
    """The model, the run's arrays, and each chosen token's unembedding row without and with the final norm."""
    model, stored = tiny.build(), run.dataset.compute()
    rows = model.lm_head.weight.numpy()[stored["token"]]
    final = stored["resid_post"].to_numpy()[:, :, -1]
    normed = rows * model.model.norm.weight.numpy() / np.sqrt((final**2).mean(-1, keepdims=True) + 1e-6)
    return model, stored, rows, normed


def test_a_layers_term_without_the_norm_is_its_output_times_the_unembedding(run, by_hand, small_parts):
    _, stored, rows, _ = by_hand
    np.testing.assert_allclose(
        ss.dla(run, norm="none")["mlp"], np.einsum("pslu,psu->psl", stored["mlp_out"], rows), atol=1e-4
    )


def test_the_units_terms_include_the_norm_and_leave_no_remainder(run, by_hand, small_parts):
    _, stored, _, normed = by_hand
    np.testing.assert_allclose(ss.dla(run, units=True)["mlp"], stored["mlp_out"] * normed[:, :, None], atol=1e-5)
    assert abs(ss.dla(run, units=True)["remainder"]).max() < 1e-3


def test_a_heads_term_goes_through_its_part_of_the_output_projection(run, by_hand, small_parts):
    model, stored, _, normed = by_hand
    third_head = (
        stored["head_out"].to_numpy()[:, :, 1, 16:24]
        @ model.model.layers[1].self_attn.o_proj.weight.numpy()[:, 16:24].T
    )
    np.testing.assert_allclose(
        ss.dla(run, heads=True)["attn"].sel(layer=1, head=2), (third_head * normed).sum(-1), atol=1e-5
    )


@pytest.mark.parametrize("family", ["gemma2", "phi"])
def test_the_terms_add_up_to_a_given_tokens_logit_or_to_a_difference_of_two(tmp_path, family):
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


@pytest.fixture(scope="module")
def last_layer_only(tmp_path_factory):
    folder = tmp_path_factory.mktemp("last")
    return record(folder, tiny.build(), sites=["attn_out", "mlp_out"], layers=[1], logits="none")


def test_a_missing_array_names_the_option(last_layer_only):
    for analyse, option in (
        (lambda: ss.dla(last_layer_only, heads=True), "head_out among `Recording.sites`"),
        (lambda: ss.logit_lens(last_layer_only), "resid_post among `Recording.sites`"),
        (lambda: ss.probe(last_layer_only, layers=[0]), "among `Recording.layers`"),
        (lambda: last_layer_only["logits"], "logits='full'"),
    ):
        with pytest.raises(ss.StepstoreError, match=option):
            analyse()


def test_dla_warns_that_unrecorded_terms_go_into_the_remainder(last_layer_only):
    with pytest.warns(UserWarning, match="remainder"):
        ss.dla(last_layer_only)
