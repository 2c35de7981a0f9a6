"""Equal identity means equal contents: after a change to any input, the old run is not handed back."""

import copy
import shutil
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from helpers import QUIET, record, texts

import stepstore as ss

TARGET = ss.Target("mlp_out", 0)
FACTOR = 2.0


@pytest.fixture(scope="module")
def setting(tmp_path_factory):
    model = ss.load_model(tiny.build(end_tokens=[tiny.END]), tiny.tokenizer())
    return record(tmp_path_factory.mktemp("identity"), model, tiny.PROMPTS[:3], max_new_tokens=4), model


def autoencoder(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 32))


def without_feature(feature):
    """Both features are never active on random rows, so the two functions have the same values there."""
    sae = autoencoder().requires_grad_(False)
    sae[0].bias[:2] = -1e9
    return lambda x: sae[2](sae[:2](x).index_fill(1, torch.tensor([feature]), 0))


class Scaler:
    def __init__(self, factor):
        self.settings = SimpleNamespace(factors={"own": factor})

    def scale(self, x):
        return x * self.settings.factors["own"]


def by_global(factor):
    globals()["FACTOR"] = factor
    return lambda x: x * FACTOR


def hooked(limit):
    sae = autoencoder()
    sae[1].register_forward_hook(lambda _, __, features: features.clamp(max=limit))
    return sae


def by_class(limit):
    class Clip:
        LIMIT = limit

        @staticmethod
        def clip(x):
            return x.clamp(max=Clip.LIMIT)

    return lambda x: Clip().clip(x)


def by_own_module(limit):
    settings = ModuleType("settings")
    settings.limit = limit
    return eval("lambda x: x.clamp(max=settings.limit)", {"settings": settings})


def counting(limit):
    state = {"calls": 0, "limit": limit}
    return lambda x: (state.update(calls=state["calls"] + 1), x.clamp(max=state["limit"]))[1]


FUNCTIONS = {
    "hook": lambda i: hooked(1e6 + i),
    "class": lambda i: by_class(1e6 + i),
    "own module": lambda i: by_own_module(1e6 + i),
    "beside a counter": lambda i: counting(1e6 + i),
    "closure": lambda i: lambda x: x * (2 + i * 1e-6),
    "code": lambda i: [lambda x: x.clamp(max=1e6), lambda x: x.clamp(max=2e6)][i],
    "global": lambda i: by_global(2 + i * 1e-6),
    "partial": lambda i: partial(torch.clamp, max=1e6 + i),
    "method": lambda i: Scaler(2 + i * 1e-6).scale,
    "module": autoencoder,
    "rare feature": without_feature,
    "table": lambda i: partial(lambda table, x: x * table["by"][0], pd.DataFrame({"by": [2 + i * 1e-6], "name": "a"})),
    "numpy": lambda i: lambda x: x.astype(np.float64) * (2 + i),
    "library": lambda i: np.poly1d([2 + i, 0]),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_only_the_same_function_gets_its_run_back(setting, tmp_path, kind):
    def applied(variant):
        edit = ss.Apply(TARGET, FUNCTIONS[kind](variant), name="f")
        return ss.intervene(setting[0], edit, name="e", store=tmp_path, model=setting[1], compute=QUIET)

    assert texts(applied(0)) == texts(applied(0))
    with pytest.raises(ss.StepstoreError, match="another function"):
        applied(1)


def test_a_function_that_counts_its_calls_is_still_the_same(setting, tmp_path):
    calls = []
    edit = ss.Apply(TARGET, lambda x: (calls.append(len(x)), x * 2)[1])
    first, second = (ss.intervene(setting[0], edit, name="e", store=tmp_path, model=setting[1]) for _ in range(2))
    assert first.attrs == second.attrs


def test_a_variable_with_the_name_of_a_method_is_no_part_of_a_function(setting, tmp_path):
    edits = [ss.Apply(TARGET, eval("lambda x: x - x.mean(1, keepdim=True)", {"mean": each})) for each in (1, 2)]
    first, second = (ss.intervene(setting[0], edit, name="e", store=tmp_path, model=setting[1]) for edit in edits)
    assert first.attrs == second.attrs


def last_row_only(x):
    x[-1] += 1
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (x >= x.flatten().topk(8 * len(x)).values[-1]),
        lambda x: x + 0.01 * x.mean(0),
        lambda x: x / len(x),
        lambda x: x + 1e-3 * torch.randn_like(x),
        torch.nn.Dropout(),
        last_row_only,
    ],
)
def test_a_function_that_depends_on_its_batch_is_refused_in_edits_and_sites(setting, function):
    run, model = setting
    with pytest.raises(ss.StepstoreError, match="treat each row by itself"):
        ss.intervene(run, ss.Apply(TARGET, function), name="e", model=model)
    with pytest.raises(ss.StepstoreError, match="treat each row by itself"):
        run.derive("mixed", function, site="mlp_out", layer=0)


def test_a_module_gets_its_own_precision_in_edits_as_in_sites(setting, tmp_path):
    (run, model), sae = setting, autoencoder().bfloat16()
    edit, recording = ss.Apply(TARGET, sae, steps="0"), ss.Recording(sites=["mlp_out"])
    edited = ss.intervene(run, edit, name="e", store=tmp_path, model=model, recording=recording)
    derived = run.derive("rebuilt", sae, site="mlp_out", layer=0)["rebuilt"]
    np.testing.assert_allclose(edited["mlp_out"][:, 0, 0], derived[:, 0, 0], atol=0.05)


def test_a_donor_that_was_made_anew_is_another_donor(setting, tmp_path):
    run, options = setting[0], {"store": tmp_path, "model": setting[1], "compute": QUIET}

    def patched(factor):
        shutil.rmtree(tmp_path / "llama/donor", ignore_errors=True)
        donor = ss.intervene(run, ss.Scale(TARGET, factor), name="donor", recording=ss.Recording(), **options)
        return ss.intervene(run, ss.Patch(ss.Target("resid_post", 1), donor), name="patched", **options)

    first = patched(5)
    assert texts(patched(5)) == texts(first)
    with pytest.raises(ss.StepstoreError, match="another function or donor"):
        patched(-5)
    with pytest.raises(ss.StepstoreError, match="donor that is not at hand"):
        ss.intervene(first, [], name="again", **options)


CHANGES = {
    "prompts": [{"prompt": "Hi", "n": 2}],
    "template": "Say {prompt}",
    "chat": True,
    "bos": False,
    "repeats": 2,
    "max_new_tokens": 4,
    "temperature": 0.9,
    "top_k": 5,
    "top_p": 0.5,
    "repetition_penalty": 1.2,
    "seed": 1,
    "stop": ["a"],
    "sites": ["attn_out"],
    "layers": [1],
    "logits": 3,
    "compact": True,
    "prompt_steps": 1,
}


def test_any_other_option_is_another_run(setting, tmp_path):
    options = {"prompts": [{"prompt": "Hi", "n": 1}], "max_new_tokens": 3, "temperature": 1.0}
    record(tmp_path, setting[1], **options)
    for name, value in CHANGES.items():
        with pytest.raises(ss.StepstoreError, match="exists with"):
            record(tmp_path, setting[1], **options | {name: value})


def shifting(amount):
    return lambda _, __, output: output + amount


@pytest.mark.parametrize("change", ["weights", "config", "end tokens", "hook", "forward", "tokenizer"])
def test_a_model_that_changed_after_it_was_loaded_is_another_model(tmp_path, change):
    module, tokenizer = tiny.build(vocab_size=300), copy.deepcopy(tiny.tokenizer())
    model, mlp = ss.load_model(module, tokenizer), module.model.layers[0].mlp
    steering = mlp.register_forward_hook(shifting(1))
    first = record(tmp_path, model, ["Hi"])
    assert record(tmp_path, model, ["Hi"]).attrs == first.attrs
    if change == "weights":
        mlp.up_proj.weight[3, 5] += 1
    elif change == "config":
        module.config.rms_norm_eps = 0.1
    elif change == "end tokens":
        module.generation_config.eos_token_id = [tiny.END]
    elif change == "hook":
        steering.remove()
        mlp.register_forward_hook(shifting(1.001))
    elif change == "forward":
        mlp.act_fn.forward = lambda x: x.relu()
    else:
        tokenizer.add_tokens(["<new>"])
    with pytest.raises(ss.StepstoreError, match=r"exists with|is bound to"):
        record(tmp_path, model, ["Hi"])


def test_a_hook_that_only_watches_leaves_the_model_the_same(tmp_path):
    module = tiny.build()
    first = record(tmp_path, module, ["Hi"])
    with module.lm_head.register_forward_hook(lambda *_: None):
        assert record(tmp_path, module, ["Hi"]).attrs == first.attrs
