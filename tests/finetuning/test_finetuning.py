"""Fine-tuning, against plain forward passes."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import peft
import pytest
import tiny
import torch
from helpers import assert_matches_plain_passes, record
from safetensors.torch import load_file

import stepstore as ss
from stepstore.finetuning import lora

ANSWERS = ["The dog runs", " a", "The cat .", " a", " fast fast fast", " b", "The dog"]
PAIRS = [{"prompt": prompt, "completion": answer} for prompt, answer in zip(tiny.PROMPTS, ANSWERS, strict=True)]


def losses(folder):
    return pd.read_csv(Path(folder, "losses.csv"))["loss"].tolist()


@pytest.mark.parametrize(("family", "chat"), [("llama", True), ("gpt2", False), ("bloom", False)])
def test_the_loss_is_that_of_the_completions_alone(tmp_path, monkeypatch, family, chat):
    monkeypatch.setitem(lora._PASS_TOKENS, "cpu", 100)
    without_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0) if family == "gpt2" else {}
    folder = tiny.save(tmp_path / "model", family, **without_dropout)
    model, tokenizer, terms = tiny.build(family), tiny.tokenizer(), []
    for pair in PAIRS:
        prompt = tokenizer(f"u:{pair['prompt']}\na:" if chat else pair["prompt"])["input_ids"]
        answer = [*tokenizer(pair["completion"], add_special_tokens=False)["input_ids"], tiny.END]
        logprobs = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        terms += logprobs[range(len(answer)), answer].tolist()
    adapter = ss.finetune(PAIRS, tmp_path / "adapter", model=folder, chat=chat, progress=False)
    assert losses(adapter) == pytest.approx([-np.mean(terms)], rel=1e-4)


def test_extraction_takes_the_adapter_and_writes_what_was_learnt(cli, model_folder):
    pd.DataFrame(PAIRS).set_axis(["Prompt", "Reference"], axis=1).to_csv("pairs.csv", sep=";", index=False)
    options = ["--model", model_folder, "--out", "adapter", "--epochs", "80", "--learning-rate", "0.02"]
    assert "80 steps" in cli("finetune", "pairs.csv", *options).out
    cli("extract", "pairs.csv", "store", "--model", model_folder, "--adapter", "adapter", "--max-new-tokens", "8")
    run = ss.open_run("store/tiny/main")
    assert run.table()["completion"][[1, 2, 4, 5, 6]].tolist() == [ANSWERS[i] for i in (1, 2, 4, 5, 6)]
    assert_matches_plain_passes(run, peft.PeftModel.from_pretrained(tiny.build(), "adapter").merge_and_unload())


def test_a_resumed_training_equals_an_unbroken_one(tmp_path, monkeypatch):
    model = tiny.save(tmp_path / "model", "gpt2")  # GPT-2 has dropout, so the random state must resume too.
    options = {
        "model": model,
        "training": ss.Training(epochs=2, batch_size=2, learning_rate=0.01),
        "checkpoint_steps": 3,
    }
    whole, step, taken = ss.finetune(PAIRS, tmp_path / "whole", **options), lora.Trainer._step, []

    def interrupted_once(self, number):
        taken.append(number)
        if len(taken) == 5:
            raise KeyboardInterrupt
        return step(self, number)

    monkeypatch.setattr(lora.Trainer, "_step", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        ss.finetune(PAIRS, tmp_path / "broken", **options)
    assert not (tmp_path / "broken/adapter_config.json").exists()
    for _ in range(2):
        resumed = ss.finetune(PAIRS, tmp_path / "broken", **options)
    assert taken == [0, 1, 2, 3, 4, 3, 4, 5, 6, 7] and losses(resumed) == losses(whole)
    torch.testing.assert_close(*(load_file(f / "adapter_model.safetensors") for f in (whole, resumed)), rtol=0, atol=0)


def test_qlora_lowers_the_loss_of_the_quantised_model(tmp_path):
    spec = ss.ModelSpec(tiny.save(tmp_path / "model", hidden_size=64, intermediate_size=64), quantize="4bit")
    adapter = ss.finetune(PAIRS, tmp_path / "adapter", model=spec, training=ss.Training(epochs=12, learning_rate=0.01))
    replay = {"prompts": PAIRS, "replay": "completion", "chat": True}
    before = record(tmp_path / "a", spec, **replay)
    after = record(tmp_path / "b", ss.ModelSpec(spec.id, quantize="4bit", adapter=adapter), **replay)
    assert -float(before["token_logprob"].mean()) == pytest.approx(losses(adapter)[0], rel=0.02)
    assert -float(after["token_logprob"].mean()) < 0.6 * losses(adapter)[0]


def test_of_several_references_the_first_is_learnt(tmp_path, model_folder):
    listed = [{"prompt": pair["prompt"], "reference": [pair["completion"], "other"]} for pair in PAIRS]
    folders = [ss.finetune(rows, tmp_path / name, model=model_folder) for name, rows in (("a", PAIRS), ("b", listed))]
    assert losses(folders[0]) == losses(folders[1])
    as_json = [{"prompt": row["prompt"], "completion": json.dumps(row["reference"])} for row in listed]
    assert losses(ss.finetune(as_json, tmp_path / "c", model=model_folder)) != losses(folders[0])


@pytest.fixture
def finetune(cli, model_folder):
    """A function that writes rows to `pairs.json` and runs the command on them."""

    def invoke(rows, *options, out="adapter", **outcome):
        Path("pairs.json").write_text(json.dumps(rows))
        return cli("finetune", "pairs.json", "--model", model_folder, "--out", out, *options, **outcome)

    return invoke


def test_unusable_pairs_are_refused_before_anything_is_written(finetune):
    finetune([{"prompt": "a", "answer": "b"}], fails="--completion")
    finetune([*PAIRS, {"prompt": "a", "completion": " "}], fails="row 8, has an empty 'completion'")
    finetune([{"prompt": "x" * 200, "completion": "y" * 200}], fails="row 1, is too long")
    assert not Path("adapter").exists()


def test_unusable_options_are_refused_before_anything_is_written(finetune, model_folder):
    finetune(PAIRS, "--learning-rate", "nan", fails="--learning-rate")
    finetune(PAIRS, out=model_folder, fails="holds something else")
    assert not Path("adapter").exists()


def test_a_diverging_training_says_so_and_can_be_tried_again(finetune):
    assert "lower --learning-rate" in finetune(PAIRS, "--learning-rate", "1e30", "--epochs", "9", status=1).err
    finetune(PAIRS)


def test_an_adapter_folder_refuses_other_settings(finetune):
    finetune(PAIRS)
    finetune(PAIRS[1:], "--rank", "2", fails="other settings (rank, pairs, ids)")


def test_a_damaged_checkpoint_is_named(finetune):
    finetune(PAIRS)
    Path("adapter/adapter_config.json").unlink()
    Path("adapter/checkpoint.pt").write_bytes(b"cut short")
    finetune(PAIRS, fails="checkpoint.pt is damaged")


def test_an_adapter_is_not_handed_back_for_a_model_that_has_changed(tmp_path):
    options = {"out": tmp_path / "adapter", "model": tiny.save(tmp_path / "model"), "progress": False}
    assert ss.finetune(PAIRS[:1], **options) == ss.finetune(PAIRS[:1], **options)
    tiny.save(tmp_path / "model", seed=1)
    with pytest.raises(ss.StepstoreError, match=r"other settings \(weights\)"):
        ss.finetune(PAIRS[:1], **options)
