"""Every accepted model equals a plain forward pass, however it is fed."""

import numpy as np
import pytest
import tiny
import torch
from helpers import QUIET, generated, lists, record, texts

import stepstore as ss
from stepstore.extraction.engines import base

QUICK = ["llama", "jamba", "gemma4_text-shared", "llama4_text-scaled"]
FAMILIES = [
    pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in tiny.FAMILIES | tiny.HYBRIDS
]
PROMPTS = ["Hi", "A heron stood in the reeds all morning.", "A heron stood still"]
OPTIONS = {"max_new_tokens": 4, "sites": []}


@pytest.fixture(scope="module", params=FAMILIES)
def case(request):
    module = tiny.build(request.param, end_tokens=[tiny.END])
    return module, ss.load_model(module, tiny.tokenizer())


@torch.inference_mode()
def plain(module, ids):
    return module(torch.tensor([ids]), use_cache=False).logits[0]


def assert_plain(run, module):
    stored = run["logits"].to_numpy()
    for prompt, (ids, tokens) in enumerate(texts(run)):
        expected = plain(module, ids + tokens[:-1])[len(ids) - 1 :]
        np.testing.assert_allclose(stored[prompt, : len(tokens)], expected, atol=2e-4 * expected.abs().max())


def test_generation_after_a_prompt_that_takes_several_passes(case, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "LONGEST_FEED", 16)
    assert_plain(record(tmp_path, case[1], PROMPTS, **OPTIONS), case[0])


def test_a_replay(case, tmp_path):
    rows = [{"prompt": prompt, "rest": " there, old bird"[: 1 + len(prompt) % 12]} for prompt in PROMPTS]
    assert_plain(record(tmp_path, case[1], rows, replay="rest", sites=[], max_new_tokens=None), case[0])


@pytest.mark.parametrize("depth", [3, "all"])
def test_prompt_positions(case, tmp_path, depth):
    run = record(tmp_path, case[1], PROMPTS, prompt_steps=depth, **OPTIONS)
    assert_plain(run, case[0])
    for ids, stored in zip(lists(run["input_ids"]), run.prefill["token_logprob"].to_numpy(), strict=True):
        stored = stored[~np.isnan(stored)]
        expected = plain(case[0], ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        np.testing.assert_allclose(stored, expected[-len(stored) :], atol=2e-3)


def test_beams(case, tmp_path):
    run = record(tmp_path, case[1], PROMPTS[::2], beams=2, **OPTIONS)
    assert_plain(run, case[0])
    assert lists(run["token"]) == [generated(case[0], ids, 4, num_beams=2, use_cache=False) for ids, _ in texts(run)]


def test_a_scan(case, tmp_path):
    module, loaded = case
    run = record(tmp_path, loaded, PROMPTS, **OPTIONS)
    result = ss.scan(run, site="mlp_out", zero=True, steps="-1:", model=loaded, compute=QUIET)

    def logprob(ids, tokens):
        return plain(module, ids + tokens[:-1])[len(ids) - 1 :].log_softmax(-1)[range(len(tokens)), tokens].sum()

    for prompt, (ids, tokens) in enumerate(texts(run)):
        assert result["baseline"][prompt] == pytest.approx(float(logprob(ids, tokens)), abs=2e-3)
        for layer in result["layer"].to_numpy().tolist():
            with ss.editing(module, ss.Zero(ss.Target("mlp_out", layer), steps="-1:"), prompt_length=len(ids)):
                assert result["value"][prompt, layer] == pytest.approx(float(logprob(ids, tokens)), abs=2e-3)
