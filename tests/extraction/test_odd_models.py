"""Adapters, configs and architectures that would be easy to get wrong without noticing."""

import copy
import json
from pathlib import Path

import chats
import numpy as np
import peft
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from helpers import QUIET, assert_matches_plain_passes, lists, plain_pass, record, texts

import stepstore as ss

PROMPTS = tiny.PROMPTS[:3]
LINEAR = {"target_modules": ["o_proj", "down_proj"], "task_type": "CAUSAL_LM"}
ADAPTERS = {
    "rslora": lambda: peft.LoraConfig(use_rslora=True, rank_pattern={"o_proj": 2}, bias="all", **LINEAR),
    "saved modules": lambda: peft.LoraConfig(modules_to_save=["lm_head", "embed_tokens", "norm"], **LINEAR),
    "embeddings": lambda: peft.LoraConfig(target_modules=["embed_tokens", "lm_head"], task_type="CAUSAL_LM"),
    "tokens": lambda: peft.LoraConfig(trainable_token_indices=[72, 105], **LINEAR),
    "parameters": lambda: peft.LoraConfig(target_modules=[], target_parameters=["up_proj.weight"]),
    "replicated": lambda: peft.LoraConfig(layer_replication=[(0, 2), (1, 2)], **LINEAR),
    "ia3": lambda: peft.IA3Config(feedforward_modules=["down_proj"], **LINEAR),
    "loha": lambda: peft.LoHaConfig(**LINEAR),
    "vera": lambda: peft.VeraConfig(r=4, **LINEAR),
    "norms": lambda: peft.LNTuningConfig(task_type="CAUSAL_LM"),
}


def save_adapter(config, model_folder, folder):
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model_folder), config)
    for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
        weight.data += 0.2 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return folder


def assert_same_logits(run, model):
    for prompt, (ids, tokens) in enumerate(texts(run)):
        with torch.inference_mode():
            expected = model(input_ids=torch.tensor([ids + tokens[:-1]]), use_cache=False).logits[0, len(ids) - 1 :]
        np.testing.assert_allclose(run["logits"][prompt, : len(tokens)], expected, atol=1e-4 * expected.abs().max())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_gives_pefts_logits(tmp_path, model_folder, kind):
    adapter = save_adapter(ADAPTERS[kind](), model_folder, tmp_path / "a")
    run = record(tmp_path / "s", ss.ModelSpec(model_folder, adapter=adapter), PROMPTS, max_new_tokens=4)
    assert_same_logits(run, peft.PeftModel.from_pretrained(tiny.build(), adapter))
    assert abs(ss.dla(run, heads=True)["remainder"]).max() < 1e-3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {}, {"trainable_token_indices": [266]}]
)
def test_an_adapter_may_add_tokens(tmp_path, model_folder, options):
    tokenizer, module = copy.deepcopy(tiny.tokenizer()), transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    tokenizer.add_tokens(["<tide>"])
    module.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=16, mean_resizing=False)
    adapted = peft.get_peft_model(module, peft.LoraConfig(init_lora_weights=False, **LINEAR, **options)).eval()
    adapted.save_pretrained(tmp_path / "a", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "a")
    for _ in range(2):  # The second load must give the same model.
        run = record(tmp_path / "s", ss.ModelSpec(model_folder, adapter=tmp_path / "a"), ["a<tide>"], max_new_tokens=2)
    assert lists(run["input_ids"])[0][-1] == 266
    assert_same_logits(run, adapted)


@pytest.mark.parametrize(
    "rope", [{"rope_type": "yarn", "original_max_position_embeddings": 32}, {"rope_type": "linear"}]
)
def test_a_scaling_of_positions_lengthens_the_context(tmp_path, rope):
    model = tiny.build("qwen2", max_position_embeddings=32, rope_parameters=rope | {"factor": 4.0, "rope_theta": 1e4})
    assert_same_logits(record(tmp_path, model, ["Herons fish. " * 7]), model)
    with pytest.raises(ss.StepstoreError, match="takes 128 tokens"):
        record(tmp_path, model, ["Herons fish. " * 10], run="longer")


def test_layers_that_share_keys_have_the_models_own_attention_patterns(tmp_path):
    model = tiny.build("gemma4_text-shared")
    run = record(tmp_path, model, PROMPTS[2:], sites=["query", "key"], prompt_steps="all", max_new_tokens=1)
    found = ss.attention(run, steps="all")["value"].isel(prompt=0).transpose("layer", "head", "step", "position")
    model.set_attn_implementation("eager")
    expected = torch.cat(model(torch.tensor(lists(run["input_ids"])), output_attentions=True).attentions)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_lost_recurrent_state_is_found_in_16_bits_too():
    assert not ss.load_model(tiny.build("jamba").bfloat16(), tiny.tokenizer())._model.abilities.long_feeds


def renamed(weights):
    return {name.replace("model.model.", "model._orig_mod.model."): value for name, value in weights.items()}


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        (peft.LoraConfig(**LINEAR), renamed, "_orig_mod.* fits no module"),
        (peft.LoraConfig(**LINEAR), lambda weights: dict(list(weights.items())[1:]), "lacks .*lora_A"),
        (peft.LoraConfig(**LINEAR), lambda weights: {k: v[1:] for k, v in weights.items()}, "another shape"),
        (peft.LoraConfig(alora_invocation_tokens=[72], **LINEAR), dict, "activated LoRA"),
        (peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), dict, "virtual tokens"),
    ],
)
def test_an_adapter_that_would_not_act_as_in_peft_is_refused(tmp_path, model_folder, config, change, message):
    file = save_adapter(config, model_folder, tmp_path) / "adapter_model.safetensors"
    safetensors.torch.save_file({k: v.clone() for k, v in change(safetensors.torch.load_file(file)).items()}, file)
    with pytest.raises(ss.StepstoreError, match=message):
        ss.load_model(ss.ModelSpec(model_folder, adapter=tmp_path))


def test_an_adapter_brings_its_own_chat_template(tmp_path, model_folder):
    adapter, own = (
        save_adapter(peft.LoraConfig(**LINEAR), model_folder, tmp_path / "a"),
        copy.deepcopy(tiny.tokenizer()),
    )
    own.chat_template = "Q{{ messages[0].content }}A"
    own.save_pretrained(adapter)
    for name in ("whole", "without_vocabulary"):
        run = record(tmp_path / "s", ss.ModelSpec(model_folder, adapter=adapter), ["Hi"], chat=None, run=name)
        assert lists(run["input_ids"]) == [list(b"QHiA")]
        (adapter / "tokenizer.json").unlink(missing_ok=True)
    with pytest.raises(ss.StepstoreError, match=r"is an adapter; give it as `ModelSpec.adapter`"):
        ss.load_model(adapter)


def test_a_model_whose_adapter_is_switched_off_is_another_model(tmp_path):
    adapted = peft.get_peft_model(tiny.build(), ADAPTERS["ia3"]())
    record(tmp_path, adapted, ["Hi"])
    with adapted.disable_adapter(), pytest.raises(ss.StepstoreError, match="adapter's settings"):
        record(tmp_path, adapted, ["Hi"])


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_the_same_weights_under_another_config_are_another_model(tmp_path):
    folder = tiny.save(tmp_path / "m")
    run = record(tmp_path / "s", folder, PROMPTS)
    edit_config(folder, use_cache=False, max_position_embeddings=300)
    assert record(tmp_path / "s", folder, PROMPTS).attrs == run.attrs
    edit_config(folder, rope_parameters={"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4})
    with pytest.raises(ss.StepstoreError, match="config has rope_parameters"):
        record(tmp_path / "s", folder, PROMPTS)
    with pytest.raises(ss.StepstoreError, match="config has rope_parameters"):
        ss.intervene(run, [], name="again")


def gemma4(**changes):
    sizes = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 16}
    model = tiny.build("gemma4_text", **sizes | changes)
    for layer, scalar in zip(model.model.layers, (0.5, 1.3, 0.8, 0.6), strict=True):
        layer.layer_scalar.fill_(scalar)
    return model


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        {"num_kv_shared_layers": 2, "final_logit_softcapping": 4.0},
    ],
)
def test_gemma_4_is_attributed_through_its_scaled_stream(tmp_path, changes):
    model = gemma4(**changes)
    run = record(tmp_path, model, PROMPTS, compact=True)
    assert_matches_plain_passes(run, model)
    edits = [ss.Scale(ss.Target(site, 1), 2) for site in ("attn_out", "resid_mid", "resid_post")]
    options = {"model": model, "tokenizer": tiny.tokenizer(), "recording": ss.Recording(), "compute": QUIET}
    for each in (run, ss.intervene(run, edits, name="edited", **options)):
        assert abs(ss.dla(each, heads=True)["remainder"]).max() < 1e-3
    model.model.layers[0].layer_scalar.fill_(2)
    with pytest.raises(ss.StepstoreError, match="other values in its buffers"):
        record(tmp_path, model, PROMPTS, compact=True)


def wrapper_config(kind):
    text = tiny.build("mistral", sliding_window=None).config.to_dict()
    if kind == "mistral3":
        vision = {"model_type": "pixtral", "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        return transformers.Mistral3Config(text_config=text, vision_config=vision | {"intermediate_size": 8})
    text["rope_parameters"] |= {"mrope_section": [2, 1, 1]}
    vision = {"depth": 2, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 32}
    return transformers.Qwen3VLConfig(text_config=text | {"model_type": "qwen3_vl_text"}, vision_config=vision)


@pytest.mark.parametrize("kind", ["mistral3", "qwen3_vl"])
def test_the_text_model_of_a_wrapper_works(tmp_path, kind):
    model = transformers.AutoModelForImageTextToText.from_config(wrapper_config(kind)).eval()
    for part in (model, tiny.tokenizer()):
        part.save_pretrained(tmp_path / "m")
    assert_same_logits(record(tmp_path / "s", tmp_path / "m", PROMPTS), model)


def test_llama_4_is_exact_past_the_position_at_which_it_scales_queries(tmp_path):
    sizes = {"intermediate_size_mlp": 40, "num_local_experts": 2, "no_rope_layers": [1, 0], "attention_chunk_size": 8}
    model = tiny.build("llama4_text", end_tokens=[], floor_scale=16, attn_scale=1.0, **sizes)
    assert_same_logits(record(tmp_path, model, tiny.PROMPTS), model)


@pytest.mark.parametrize(("family", "window"), [("llama", 4), ("llama", 12), ("falcon", 12), ("mistral", 12)])
def test_a_sliding_window_counts_only_if_the_model_uses_it(tmp_path, family, window):
    model = tiny.build(family, end_tokens=[], sliding_window=window)
    assert_same_logits(record(tmp_path, model, PROMPTS), model)
    assert model.config.sliding_window == window


def test_mamba_is_refused(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 4}
    model = transformers.Mamba2ForCausalLM(transformers.Mamba2Config(vocab_size=300, chunk_size=8, **sizes))
    with pytest.raises(ss.StepstoreError, match="no attention term and MLP term"):
        record(tmp_path, model)


@pytest.mark.parametrize("method", ["awq", "gptq", "gguf"])
def test_other_quantisations_get_their_true_cause(tmp_path, method):
    if method == "gguf":
        (tmp_path / "model-q4.gguf").write_bytes(b"GGUF")
    else:
        edit_config(tiny.save(tmp_path), quantization_config={"quant_method": method, "bits": 4})
    with pytest.raises(ss.StepstoreError, match=f"(?i){method}") as caught:
        ss.load_model(tmp_path)
    assert "log in" not in str(caught.value)


def test_what_quantising_does_not_do_is_said(tmp_path):
    folder = tiny.save(tmp_path, "mixtral", hidden_size=64, intermediate_size=64)
    with pytest.warns(UserWarning, match="experts"):
        ss.load_model(ss.ModelSpec(folder, quantize="4bit"))


def test_a_model_in_8_bits_equals_a_plain_pass_with_its_rounded_weights(tmp_path):
    folder = tiny.save(tmp_path / "m", hidden_size=64, intermediate_size=64)
    config = transformers.BitsAndBytesConfig(load_in_8bit=True)
    own = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    plain = tiny.build(hidden_size=64, intermediate_size=64)
    layers = {name: part for name, part in own.named_modules() if name.endswith("_proj")}
    for name, part in layers.items():
        plain.get_submodule(name).weight.copy_(part.weight.data * part.weight.SCB[:, None] / 127)
    assert_matches_plain_passes(record(tmp_path / "s", own), plain, tolerance=1e-3)
    assert {part.state.threshold for part in layers.values()} == {config.llm_int8_threshold}


def test_an_adapters_tokenizer_without_a_chat_template_gets_the_models(tmp_path, model_folder):
    adapter = save_adapter(peft.LoraConfig(**LINEAR), model_folder, tmp_path / "a")
    tiny.tokenizer().save_pretrained(adapter)
    (adapter / "chat_template.jinja").unlink()
    run = record(tmp_path / "s", ss.ModelSpec(model_folder, adapter=adapter), ["Hi"], chat=None)
    assert lists(run["input_ids"]) == [[tiny.START, *b"u:Hi\na:"]]


def test_a_run_is_replayed_through_another_model(cli, own_run, tmp_path):
    other = tiny.save(tmp_path / "base", seed=1)
    cli("replay", own_run.path, "--model", other, "--where", "n=1")
    chosen, replayed = own_run.where("n=1"), ss.open_run("store/base/main")
    assert texts(replayed) == texts(chosen) and replayed["embed"].shape == chosen["embed"].shape
    change = (replayed["token_logprob"].sum() - chosen["token_logprob"].sum()) / len(chosen)
    assert ss.evaluate(replayed, baseline=own_run)["diff"].sel(metric="logprob") == pytest.approx(
        float(change), abs=1e-4
    )
    ids, tokens = texts(chosen)[1]
    np.testing.assert_allclose(
        replayed["logits"][1, : len(tokens)], plain_pass(tiny.build(seed=1), ids, tokens)[0], atol=1e-4
    )


def test_a_model_with_another_vocabulary_is_not_given_a_runs_ids(own_run):
    with pytest.raises(ss.StepstoreError, match="but not in this model"):
        ss.replay(own_run, **chats.model("sentencepiece"))
