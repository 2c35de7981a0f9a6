"""Short ways to make runs, and independent answers to compare them with."""

import time
from dataclasses import fields
from pathlib import Path

import numpy as np
import tiny
import torch

import stepstore as ss

LONG_JOB = {"temperature": 1.0, "repeats": 30, "max_new_tokens": 10, "sites": ["mlp_out"], "logits": "none"}
QUIET = ss.Compute(batch_size=4, progress=False)


def record(store, model, prompts=tiny.PROMPTS, **options):
    """Call `extract`, taking the fields of `Decoding`, `Recording` and `Compute` as plain keywords."""
    options = {"max_new_tokens": 12, "batch_size": 4, "progress": False, "chat": False, **options}
    settings = {
        name: kind(**{field.name: options.pop(field.name) for field in fields(kind) if field.name in options})
        for name, kind in (("decoding", ss.Decoding), ("recording", ss.Recording), ("compute", ss.Compute))
    }
    if isinstance(model, torch.nn.Module):
        options.setdefault("tokenizer", tiny.tokenizer())
    return ss.extract(prompts, store, model=model, **settings, **options)


def lists(array):
    """Return each prompt's ids, without the padding."""
    return [row[row >= 0].tolist() for row in np.asarray(array)]


def texts(run):
    return list(zip(lists(run["input_ids"]), lists(run["token"]), strict=True))


@torch.inference_mode()
def plain_pass(model, ids, tokens):
    """Return the logits and the stream entering each layer at every step, from one unpadded, uncached pass."""
    out = model(torch.tensor([ids + tokens[:-1]]), use_cache=False, output_hidden_states=True)
    steps = slice(len(ids) - 1, None)
    return out.logits[0, steps].float().numpy(), torch.cat(out.hidden_states[:-1])[:, steps].float().numpy()


def generated(model, ids, max_new_tokens=12, **options):
    prompt = torch.tensor([ids])
    out = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=max_new_tokens, **options)
    return out[0, len(ids) :].tolist()


def assert_matches_plain_passes(run, model, tolerance=1e-4):
    stored = run.dataset.compute()
    for prompt, (ids, tokens) in enumerate(texts(run)):
        logits, entering = plain_pass(model, ids, tokens)
        steps = stored.isel(prompt=prompt, step=slice(len(tokens)))
        streams = np.concatenate([steps["embed"].to_numpy()[:, None], steps["resid_post"][:, :-1]], axis=1)
        np.testing.assert_allclose(steps["logits"], logits, atol=tolerance * np.abs(logits).max())
        np.testing.assert_allclose(streams, entering.swapaxes(0, 1), atol=tolerance * np.abs(entering).max())


def assert_same_run(run, expected, tolerance=1e-4):
    assert set(run.dataset.data_vars) == set(expected.dataset.data_vars)
    for name, values in expected.dataset.compute().data_vars.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(run[name], values, atol=tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(run[name], values, err_msg=name)


def assert_stream_adds_up_in_bfloat16(run):
    """The stored stream is the bfloat16 sum of its stored terms, bit for bit."""
    stored = {name: torch.tensor(values.to_numpy()) for name, values in run.dataset.items() if values.ndim > 2}
    stream = stored["embed"].bfloat16()
    for layer in range(run.dataset.sizes["layer"]):
        for term, total in (("attn_out", "resid_mid"), ("mlp_out", "resid_post")):
            np.testing.assert_array_equal(stored[term][:, :, layer].bfloat16().float(), stored[term][:, :, layer])
            stream = stream + stored[term][:, :, layer].bfloat16()
            np.testing.assert_array_equal(stored[total][:, :, layer], stream.float())


def replay_rows(run):
    """Return prompts for `replay="ids"` that give the run's texts again."""
    prompts = run["prompt_text"].to_numpy()
    return [{"prompt": prompt, "ids": ids} for prompt, ids in zip(prompts, lists(run["token"]), strict=True)]


def hook_count(model):
    return sum(len(part._forward_hooks) + len(part._forward_pre_hooks) for part in model.modules())


def commits(store):
    return {path.name: path.stat().st_mtime_ns for path in Path(store, "tiny/main/n_steps/commits").glob("[0-9]*")}


def wait_for_commits(store, count):
    deadline = time.monotonic() + 120
    while len(commits(store)) < count:
        assert time.monotonic() < deadline
        time.sleep(0.005)
