"""Capture, attribution and scaling on every family, against plain forward passes and generate()."""

import numpy as np
import pytest
import tiny
import torch
from helpers import QUIET, assert_matches_plain_passes, generated, lists, record, texts

import stepstore as ss

# These families get their attention term from a module other than self_attn.
ATTENTION_TERMS = {
    **dict.fromkeys(["gemma2", "gemma3_text", "olmo2"], "post_attention_layernorm"),
    **dict.fromkeys(["gpt_neox", "gpt_neox-sequential"], "attention"),
    "gpt2": "attn",
    "falcon": "self_attention",
    "bloom": "self_attention.dense",
}


QUICK = {"llama", "gemma2", "gpt2", "granite", "gpt_oss", "falcon", "qwen3_next"}
FAMILIES = [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in tiny.FAMILIES]


@pytest.fixture(scope="module", params=FAMILIES)
def case(request, tmp_path_factory):
    model = tiny.build(request.param)
    return request.param, model, record(tmp_path_factory.mktemp("store"), model)


def attention_term(family, model):
    suffix = f".1.{ATTENTION_TERMS.get(family, 'self_attn')}"
    return next(part for name, part in model.named_modules() if name.endswith(suffix))


def test_only_the_listed_families_need_padded_batches(case):
    family, model, _ = case
    assert (ss.load_model(model, tiny.tokenizer())._model.kernel is None) == (family in tiny.PADDED)


def test_capture_equals_plain_passes_and_generate(case):
    _, model, run = case
    assert_matches_plain_passes(run, model)
    assert [generated(model, ids) for ids, _ in texts(run)] == lists(run["token"])


def test_the_stream_is_the_sum_of_its_terms(case):
    _, _, run = case
    stored = run.dataset.compute()
    entering = stored["resid_post"].shift(layer=1).where(stored["layer"] > 0, stored["embed"])
    np.testing.assert_allclose(entering + stored["attn_out"], stored["resid_mid"], atol=1e-5)
    np.testing.assert_allclose(stored["resid_mid"] + stored["mlp_out"], stored["resid_post"], atol=1e-4)


def test_attributions_add_up_to_the_logit(case):
    _, _, run = case
    by_layer, by_head = ss.dla(run).compute(), ss.dla(run, heads=True).compute()
    assert abs(by_layer["remainder"]).max() < 1e-3 and abs(by_head["remainder"]).max() < 1e-3
    np.testing.assert_allclose(by_head["attn"].sum("head") + by_head["attn_bias"], by_layer["attn"], atol=1e-4)
    totals = ss.to_table(by_head).groupby(["prompt", "step"])["value"].sum()
    np.testing.assert_allclose(totals, run["token_logit"].to_series().dropna(), atol=1e-4)


def test_the_lens_of_the_last_layer_gives_the_logit(case):
    _, _, run = case
    lens = ss.logit_lens(run)["logit"].sel(layer=1).reindex(step=range(run["token_logit"].sizes["step"]))
    np.testing.assert_allclose(lens, run["token_logit"], atol=1e-3)


def test_scaling_equals_a_hook_on_generate(case):
    family, model, run = case
    edit = ss.Scale(ss.Target("attn_out", 1, units=[3, 17, 20]), -6)
    options = {"model": model, "tokenizer": tiny.tokenizer(), "recording": ss.Recording(), "compute": QUIET}
    edited = ss.intervene(run, edit, name="scaled", **options)

    def scale(_, __, output):
        values = output[0] if isinstance(output, tuple) else output
        if values.shape[1] == 1:
            values[..., [3, 17, 20]] *= -6

    with attention_term(family, model).register_forward_hook(scale):
        assert [generated(model, ids) for ids, _ in texts(run)] == lists(edited["token"])
    assert not np.allclose(edited["logits"][:, 1], run["logits"][:, 1], atol=1e-3, equal_nan=True)
    np.testing.assert_array_equal(edited["logits"][:, 0], run["logits"][:, 0])
    assert abs(ss.dla(edited, heads=True)["remainder"]).max() < 1e-3


@pytest.mark.parametrize(
    "changes",
    [
        {"family": "opt", "do_layer_norm_before": False},
        {"family": "opt", "word_embed_proj_dim": 16},
        {"family": "bloom", "apply_residual_connection_post_layernorm": True},
    ],
)
def test_a_model_that_does_not_add_up_is_refused(tmp_path, changes):
    with pytest.raises(ss.StepstoreError, match="cannot be recorded exactly"):
        record(tmp_path / "store", tiny.build(**changes))
    assert not (tmp_path / "store").exists()


def test_sites_are_the_modules_own_values(tmp_path):
    model, seen = tiny.build(), {}
    run = record(tmp_path, model, sites=["attn_out", "resid_mid", "mlp_out", "head_out", "mlp_hidden"], layers=[-1])
    layer = model.model.layers[1]
    layer.self_attn.o_proj.register_forward_hook(lambda _, x, y: seen.update(head_out=x[0], attn_out=y))
    layer.mlp.down_proj.register_forward_hook(lambda _, x, y: seen.update(mlp_hidden=x[0], mlp_out=y))
    layer.post_attention_layernorm.register_forward_pre_hook(lambda _, x: seen.update(resid_mid=x[0]))
    ids, tokens = texts(run)[1]
    model(torch.tensor([ids + tokens[:-1]]))
    for site, values in seen.items():
        np.testing.assert_allclose(
            run[site].sel(prompt=1, layer=1)[: len(tokens)], values[0, len(ids) - 1 :], atol=1e-4
        )
    assert len(seen) == 5 and "resid_post" not in run.dataset


def test_a_mixture_of_experts_has_no_mlp_hidden(tmp_path):
    with pytest.raises(ss.StepstoreError, match="dense MLP"):
        record(tmp_path, tiny.build("mixtral"), sites=["mlp_hidden"])
