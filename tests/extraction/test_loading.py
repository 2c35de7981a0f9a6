"""Precisions, quantisation, adapters, placement, and what is refused on the way in."""

import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
import xarray as xr
from helpers import assert_matches_plain_passes, generated, hook_count, lists, record, texts
from huggingface_hub.errors import GatedRepoError

import stepstore as ss


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_values_read_back_bit_for_bit(tmp_path, dtype):
    model, seen = tiny.build(end_tokens=[]).to(dtype), {"mlp_out": [], "resid_mid": []}
    layer = model.model.layers[1]
    layer.mlp.register_forward_hook(lambda _, x, y: seen["mlp_out"].append(y[0, -1]))
    layer.post_attention_layernorm.register_forward_pre_hook(lambda _, x: seen["resid_mid"].append(x[0][0, -1]))
    stored = xr.open_zarr(record(tmp_path, model, ["The dog"]).path)
    for site, values in seen.items():
        np.testing.assert_array_equal(stored[site][0, :, 1], torch.stack(values[-12:]).float())


@pytest.fixture
def from_bfloat16(tmp_path):
    """A run in the store `s`, made on the CPU from the bfloat16 checkpoint `half`."""
    tiny.build().bfloat16().save_pretrained(tmp_path / "half")
    tiny.tokenizer().save_pretrained(tmp_path / "half")
    return record(tmp_path / "s", ss.ModelSpec(tmp_path / "half", device="cpu"))


def test_a_bfloat16_checkpoint_runs_in_float32_on_a_cpu(from_bfloat16):
    assert from_bfloat16.attrs["model"]["dtype"] == "float32"


def test_a_model_name_refuses_other_weights(from_bfloat16, tmp_path):
    for other in (ss.ModelSpec(tmp_path / "half", dtype="bfloat16"), tiny.build(seed=1)):
        with pytest.raises(ss.StepstoreError, match="model_name="):
            record(tmp_path / "s", other, model_name="half", run="other")
    assert not (tmp_path / "s/half/other").exists()


@pytest.fixture(scope="module", params=["4bit", "8bit"])
def quantised(request, tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("models") / "m", hidden_size=64, intermediate_size=64)
    return record(tmp_path_factory.mktemp("quantised"), ss.ModelSpec(folder, quantize=request.param))


def test_quantised_models_store_their_effective_weights(quantised):
    exact = tiny.build(hidden_size=64, intermediate_size=64).model.layers[0].self_attn.o_proj.weight.T.numpy()
    assert 1e-4 < np.abs(quantised.weights["out_proj"][0] - exact).max() < 0.2
    by_head = ss.dla(quantised, heads=True)["attn"].sum("head", min_count=1)
    np.testing.assert_allclose(by_head, ss.dla(quantised)["attn"], atol=0.1)


def test_an_intervention_quantises_the_model_as_the_run_did(quantised):
    again = ss.intervene(quantised, ss.Scale(ss.Target("mlp_out", 0), 1), name="again")
    assert lists(again["token"]) == lists(quantised["token"])


@pytest.mark.parametrize("dora", [False, True])
def test_an_adapter_applies_from_a_folder_and_when_already_loaded(tmp_path, model_folder, dora):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, use_dora=dora)
    adapted = peft.get_peft_model(tiny.build(), config).eval()
    adapted.save_pretrained(tmp_path / "lora")
    run = record(tmp_path / "s", ss.ModelSpec(model_folder, adapter=tmp_path / "lora"))
    assert_matches_plain_passes(run, adapted)
    assert abs(ss.dla(run, heads=True)["remainder"]).max() < 1e-3
    loaded = record(tmp_path / "s", adapted, model_name="tiny", run="loaded")
    assert lists(loaded["token"]) == lists(run["token"]) != lists(record(tmp_path / "t", model_folder)["token"])


def test_a_model_that_accelerate_has_split_equals_the_whole_one(tmp_path, model_folder, run):
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    options = {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path / "offload"}
    split = record(tmp_path / "s", transformers.AutoModelForCausalLM.from_pretrained(model_folder, **options))
    assert_matches_plain_passes(split, tiny.build())
    assert split.attrs["model"]["fingerprint"] == run.attrs["model"]["fingerprint"]
    xr.testing.assert_allclose(split.weights["out_proj"], run.weights["out_proj"])


def test_the_users_model_is_left_as_it_was_when_a_run_raises(tmp_path):
    model, calls = tiny.build(end_tokens=[]).train(), []
    before = model(torch.tensor([[1, 2, 3]])).logits

    def own_hook(*_):
        calls.append(1)
        if len(calls) == 12:
            raise KeyError("mine")

    model.model.layers[0].register_forward_hook(own_hook)
    hooks = hook_count(model)
    with pytest.raises(KeyError, match="mine"):
        record(tmp_path, model)
    assert hook_count(model) == hooks and model.training and model.config._attn_implementation == "sdpa"
    assert torch.equal(model(torch.tensor([[1, 2, 3]])).logits, before)


def test_the_request_wins_over_the_generation_config(tmp_path):
    model = tiny.build()
    expected = generated(model, [tiny.START, *b"Hi"])
    model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=3.0, max_new_tokens=2)
    run = record(tmp_path, model, ["Hi"])
    assert lists(run["token"]) == [expected]
    assert run.attrs["settings"].items() >= {"temperature": 0, "repetition_penalty": 1, "max_new_tokens": 12}.items()


def test_remote_code_runs_only_on_the_flag_and_never_for_a_store(cli, tmp_path, monkeypatch):
    folder, marker = Path(tiny.save(tmp_path / "custom")), tmp_path / "ran"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(marker)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    (tmp_path / "p.txt").write_text("Hi\n")
    cli("extract", "p.txt", "s", "--model", folder, fails="--trust-remote-code")
    assert not marker.exists()
    cli("extract", "p.txt", "s", "--model", folder, "--trust-remote-code")
    assert marker.exists() and not ss.model_spec_of("s/custom/main").trust_remote_code


def test_a_gated_model_says_how_to_log_in(monkeypatch):
    def refuse(*_, **__):
        raise OSError("gated") from GatedRepoError("401", response=Mock(headers={}))

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", refuse)
    with pytest.raises(ss.StepstoreError, match=r"accept its terms.*hf auth login"):
        ss.load_model("owner/gated")


def test_a_dry_run_needs_no_weights_and_counts_the_files_and_folders(tmp_path):
    folder = Path(tiny.save(tmp_path / "m", end_tokens=[]))
    run = record(tmp_path / "s", folder)
    files = list(Path(run.path).rglob("*"))
    (folder / "model.safetensors").unlink()
    expected = ss.estimate(
        tiny.PROMPTS, model=folder, chat=False, decoding=ss.decoding_of(run), compute=ss.Compute(batch_size=4)
    )
    assert expected.steps == sum(len(tokens) for _, tokens in texts(run)) and abs(expected.files - len(files)) <= 2
    assert 0.7 < expected.bytes / sum(path.stat().st_size for path in files if path.is_file()) < 1.3


def test_mps_is_refused_where_it_does_not_exist(model_folder, monkeypatch):
    spec = ss.ModelSpec(model_folder, device="mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(ss.StepstoreError, match="No device 'mps' here"):
        ss.load_model(spec)


def test_mps_is_accepted_where_it_exists_and_is_called_untested(model_folder, monkeypatch, caplog):
    spec, asked = ss.ModelSpec(model_folder, device="mps"), []

    def load_on_the_cpu(_, device_map, **__):
        asked.append(device_map)
        return tiny.build(), {"missing_keys": []}

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", load_on_the_cpu)
    ss.load_model(spec)
    assert asked == ["mps"] and "mps is untested" in caplog.text
