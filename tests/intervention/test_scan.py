"""Scans and `Apply`, against plain forward passes with a hook."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from helpers import QUIET, generated, hook_count, lists, record, texts
from processes import forking_workers

import stepstore as ss
from stepstore.extraction.decoding.memory import MemoryPlan
from stepstore.selection.prompt_places import steps_of_texts

LONG = ["Ann saw Bo; Bo ran to", "Io hid", "Kim met Lu and so Lu told", "Ann saw Bo; Bo ran to"]
OTHER = ["Ann saw Bo; Al ran to", "Eve sat", "Kim met Lu and so Lu sold", "Bo ran to"]
ROWS = [
    {"prompt": text, "right": right, "wrong": "z", "who": text[:2]} for text, right in zip(LONG, "xywx", strict=True)
]
THREE = {"num_hidden_layers": 3, "end_tokens": [tiny.END]}


@pytest.fixture(scope="module")
def setting(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("scan"), tiny.build(**THREE)
    loaded = ss.load_model(tiny.save(folder / "tiny", **THREE))
    runs = (
        record(folder / "store", loaded, rows, run=name, prompt_steps="all", max_new_tokens=3)
        for name, rows in (("main", ROWS), ("donor", OTHER))
    )
    return model, {"model": loaded, "compute": ss.Compute(batch_size=5, progress=False)}, *runs


@torch.inference_mode()
def hooked(model, ids, site="resid_post", layer=0, change=lambda values: None):
    """Return the logits of a plain pass in which `change` may alter one site's (position, unit) values in place."""
    block = model.model.layers[layer]

    def hook(_, inputs, output=None):
        change((inputs[0] if output is None else output)[0])

    register = {
        "head_out": block.self_attn.o_proj.register_forward_pre_hook,
        "embed": block.register_forward_pre_hook,
        "mlp_out": block.mlp.register_forward_hook,
        "resid_post": block.register_forward_hook,
    }[site]
    with register(hook):
        return model(torch.tensor([ids])).logits[0]


def patched(model, own, donor, site, layer, positions, units=slice(None)):
    """Return the logits of a text from its step 0 on, with values from a donor whose prompt is aligned at the end."""
    (ids, tokens), (theirs, their_tokens), seen = own, donor, []
    hooked(model, theirs + their_tokens[:-1], site, layer, lambda values: seen.append(values.clone()))

    def change(values):
        for position in positions:
            if (there := position + len(theirs) - len(ids)) >= 0:
                values[position, units] = seen[0][there, units]

    return hooked(model, ids + tokens[:-1], site, layer, change)[len(ids) - 1 :]


def logprob(logits, tokens):
    return float(logits.log_softmax(-1)[range(len(tokens)), tokens].sum())


def test_patching_each_head_gives_the_logit_difference_of_a_plain_pass(setting):
    model, options, run, donor = setting
    with pytest.warns(UserWarning, match="2 prompts .* aligned at the end"):
        result = ss.scan(
            run, site="head_out", by="head", patch=donor, token_column="right", minus_column="wrong", **options
        )
    for (prompt, layer, head), value in result["value"].to_series().items():
        own, units = texts(run)[prompt], slice(8 * head, 8 * head + 8)
        logits = patched(model, own, texts(donor)[prompt], "head_out", layer, range(len(own[0])), units)[0]
        assert value == pytest.approx(float(logits[ord(ROWS[prompt]["right"])] - logits[ord("z")]), abs=1e-3)
    stored = run["logits"][:, 0].to_numpy()
    np.testing.assert_allclose(result["baseline"], stored[range(4), list(b"xywx")] - stored[:, ord("z")], atol=1e-3)
    np.testing.assert_allclose(result["effect"], (result["value"] - result["baseline"]).mean("prompt"), atol=1e-6)
    assert (result["effect_low"] < result["effect"]).all() and (result["effect"] < result["effect_high"]).all()
    np.testing.assert_allclose(ss.plot_scan(result).axes[0].images[0].get_array(), result["effect"])


@pytest.mark.filterwarnings("ignore:.*aligned at the end")
@pytest.mark.parametrize("site", ["resid_post", "mlp_out", "embed"])
def test_patching_each_step_gives_the_log_probability_of_the_text(setting, site, monkeypatch):
    model, options, run, donor = setting
    monkeypatch.setattr(MemoryPlan, "replay_rows", lambda _: 40)
    result = ss.scan(run.select([2, 0, 1]), site=site, by="step", patch=donor.select([2, 3, 1]), steps="-9:", **options)
    table, own_texts, donors = ss.to_table(result), texts(run), texts(donor)
    assert list(table) == ["prompt", "layer", "step", "value", "baseline"]
    assert table.groupby("prompt")["step"].min().tolist() == [-9, -6, -9] and table["step"].max() == 2
    for prompt, layer, step, value, _ in table.itertuples(index=False):
        own = own_texts[prompt]
        logits = patched(model, own, donors[[3, 1, 2][prompt]], site, layer, [len(own[0]) - 1 + step])
        assert value == pytest.approx(logprob(logits, own[1]), abs=1e-3)
    assert ss.plot_scan(result, run).axes[0].get_xticklabels()[9].get_text() == "o (0)"


def test_the_divergence_a_function_and_the_end_token(setting):
    model, options, run, _ = setting
    options = options | {"site": "mlp_out", "layers": [1], "steps": "@who"}
    divergence = ss.scan(run, zero=True, metric="kl", **options)
    own = ss.scan(run, zero=True, metric=lambda logits: logits.std(-1), at="-2:2", **options)
    with pytest.warns(UserWarning, match="no natural end"):
        ending = ss.scan(run, zero=True, token="end", **options)
    last = ss.scan(run, zero=True, **options | {"steps": "last"})
    for prompt, (ids, tokens) in enumerate(texts(run)):
        before = hooked(model, ids + tokens[:-1])[len(ids) - 1 :].log_softmax(-1)
        after = hooked(model, ids + tokens[:-1], "mlp_out", 1, lambda values: values[2].zero_())
        expected = torch.nn.functional.kl_div(after[len(ids) - 1 :].log_softmax(-1), before.exp(), reduction="sum")
        assert divergence["value"][prompt].item() == pytest.approx(float(expected), abs=1e-4)
        assert own["value"][prompt].item() == pytest.approx(
            after[len(ids) - 3 : len(ids) + 1].std(-1).sum().item(), abs=1e-3
        )
        assert ending["value"][prompt].item() == pytest.approx(after[-1].log_softmax(-1)[tiny.END].item(), abs=1e-3)
        at_end = hooked(model, ids + tokens[:-1], "mlp_out", 1, lambda values: values[-1].zero_())
        assert last["value"][prompt].item() == pytest.approx(logprob(at_end[len(ids) - 1 :], tokens), abs=1e-3)
    assert not divergence["baseline"].any() and divergence["value"].max() > 1e-3


@pytest.mark.parametrize(
    ("family", "site", "heads"),
    [
        ("gpt2", "resid_mid", None),
        ("gpt_neox", "attn_out", None),
        ("gemma2", "key", [1]),
        ("gpt_oss", "query", [1]),
        ("granite", "resid_post", None),
        ("lfm2", "mlp_hidden", None),
    ],
)
def test_a_scan_equals_one_intervention_for_each_layer(tmp_path, family, site, heads):
    model = tiny.build(family)
    options = {"model": ss.load_model(model, tiny.tokenizer()), "compute": QUIET}
    run, n_hooks = (
        record(tmp_path, options["model"], ROWS, replay="who", sites=[site], prompt_steps=4),
        hook_count(model),
    )
    result = ss.scan(run, site=site, by="head" if heads else "layer", mean=True, steps="-3:2", at="0:99", **options)
    edits = {f"l{layer}": ss.Mean(ss.Target(site, layer, heads=heads), steps="-3:2") for layer in (0, 1)}
    with pytest.warns(UserWarning, match="replayed again"):
        expected = [each["token_logprob"].sum("step") for each in ss.sweep(run, edits, **options).values()]
    np.testing.assert_allclose((result["value"].sel(head=1) if heads else result["value"]).T, expected, atol=1e-3)
    assert hook_count(model) == n_hooks and not any("forward" in vars(part) for part in model.modules())


def test_what_an_edit_cannot_change_is_not_computed_again(setting):
    _, options, run, donor = setting
    model, rows = options["model"]._model.module, {"first": 0, "second": 0, "logits": 0}
    scan = partial(ss.scan, run.select([0]), site="head_out", by="head", patch=donor.select([0]), layers=[1], token="a")
    scan(**options)  # The first scan of a layer also checks that a pass can begin there.
    parts = dict(zip(rows, (model.model.layers[0].mlp, model.model.layers[1].mlp, model.lm_head), strict=True))
    hooks = [
        part.register_forward_hook(lambda _, x, __, name=name: rows.update({name: rows[name] + x[0].shape[1]}))
        for name, part in parts.items()
    ]
    scan(**options)
    list(map(torch.utils.hooks.RemovableHandle.remove, hooks))
    n_input, n_changed = len(texts(run)[0][0]), len("Al ran to")
    assert rows == {"first": n_input, "second": n_input + 4 * n_changed, "logits": n_changed + 4}


def test_the_command_writes_one_table_and_no_run(setting, cli):
    _, _, run, donor = setting
    before, scan = set(Path(run.path).parent.iterdir()), ["scan", run.path, "--site", "head_out"]
    printed = cli(
        *scan, "--patch", donor.path, "--by", "head", "--token-column", "right", "--minus", "z", "--out", "s.csv"
    )
    table = pd.read_csv("s.csv")
    assert list(table) == ["prompt", "layer", "head", "value", "baseline"] and len(table) == 4 * 3 * 4
    largest = (table["value"] - table["baseline"]).groupby([table["layer"], table["head"]]).mean().abs().idxmax()
    assert printed.out.splitlines()[2].split()[:2] == list(map(str, largest)) and "aligned at the end" in printed.err
    assert set(Path(run.path).parent.iterdir()) == before
    cli(*scan, fails="--patch, --zero or --mean")
    cli(*scan[:3], "attn_out", "--zero", "--by", "head", fails="has no heads")
    cli(*scan, "--zero", "--steps", "1:", "--at", 0, fails="earlier --steps, or measure later, as with --at last")
    cli(*scan, "--zero", "--metric", "kl", "--token", "a", fails="uses no token")


def test_dla_is_plotted_and_ranks_the_heads(setting, tmp_path):
    _, _, run, _ = setting
    result = ss.dla(run, heads=True, token_column="right", minus_column="wrong", steps=0)
    means = result["attn"].mean(["prompt", "step"]).compute()
    np.testing.assert_allclose(ss.plot_dla(result).axes[1].images[0].get_array(), means, atol=1e-5)
    ss.save(result, tmp_path / "dla.csv")
    for source in (result, tmp_path / "dla.csv"):
        assert [(each.layer, *each.heads) for each in ss.top_components(source, 3)] == means.to_series().nlargest(
            3
        ).index.tolist()


@pytest.mark.slow
def test_a_function_edits_like_a_hook_also_on_workers(own_run):
    secret, model = 1.2345, tiny.build()
    edit = ss.Apply(
        ss.Target("mlp_out", 0, units=[3, 5, 9]), lambda x: x.flip(1) * -secret * 9, name="turn", steps="all"
    )
    with forking_workers():
        edited = ss.intervene(own_run, edit, name="e", compute=ss.Compute(workers=1, progress=False))

    def turn(_, __, output):
        output[..., [3, 5, 9]] = output[..., [9, 5, 3]] * -secret * 9

    prompts = lists(own_run["input_ids"])[:7]
    with model.model.layers[0].mlp.register_forward_hook(turn):
        expected = [generated(model, ids, 20) for ids in prompts]
    with ss.editing(model, edit):
        assert generated(model, prompts[1], 20) == expected[1]
    assert lists(edited["token"])[:7] == expected != lists(own_run["token"])[:7]
    record_of_edit = {"kind": "apply", "site": "mlp_out", "layer": 0, "start": None, "stop": None, "units": [3, 5, 9]}
    (stored,) = json.loads(Path(edited.path, "zarr.json").read_bytes())["attributes"]["edits"]
    assert set(stored.pop("function")) == {"contents", "values"} and stored == record_of_edit | {"name": "turn"}
    assert ss.intervene(own_run, edit, name="e", compute=QUIET).path == edited.path


def test_dla_adds_up_after_a_function_of_the_stream(own_run):
    edit = ss.Apply(ss.Target("resid_post", 0), torch.Tensor.relu_, steps="-2:3")
    with pytest.warns(UserWarning, match="no effect with .* Apply"):
        edited = ss.intervene(
            own_run,
            edit,
            name="e",
            recording=ss.Recording(prompt_steps=2),
            compute=ss.Compute(compile=True, progress=False),
        )
    result = ss.dla(edited, steps="-2:").compute()
    assert abs(result["remainder"]).max() < 1e-3 and edited.prefill["resid_post"].sel(layer=0).min() == 0
    assert result["edit"].sel(step=-1, layer=0).all() and not result["edit"].sel(step=3, layer=0).fillna(0).any()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[:, :2], "returned the shape"),
        (lambda x: None, "returned a NoneType"),
        (3, "in place of a function"),
    ],
)
def test_a_wrong_function_gets_one_line(own_run, function, message):
    with pytest.raises(ss.StepstoreError, match=message):
        ss.intervene(own_run, ss.Apply(ss.Target("mlp_out", 0), function), name="e", compute=QUIET)


def test_a_filter_keeps_each_prompt_with_its_donor(setting, cli):
    _, options, run, _ = setting
    rows = [row | {"prompt": text} for row, text in zip(ROWS[::-1], OTHER, strict=True)]
    donor = record("store", options["model"], rows, run="reversed", max_new_tokens=3)
    selection = ["--patch", donor.path, "--site", "resid_post", "--where", "right=y", "--steps", "0"]
    cli("scan", run.path, *selection, "--out", "s.csv")
    expected = ss.scan(run.select([1]), site="resid_post", patch=donor.select([1]), steps=0, **options)
    np.testing.assert_allclose(pd.read_csv("s.csv")["value"], expected["value"][0], atol=1e-4)
    cli("intervene", run.path, *selection, "--layer", 1, "--run", "patched", "--store", "store")
    assert ss.open_run("store/tiny/patched").attrs["edits"][0]["source"]["selection"] == [1]


def test_steps_that_a_donor_lacks_are_no_evidence(setting, tmp_path):
    _, options, run, _ = setting
    donor = record(tmp_path, options["model"], OTHER, max_new_tokens=2)
    with pytest.warns(UserWarning, match="4 texts .* end before those they patch"):
        result = ss.scan(run, site="mlp_out", by="step", patch=donor, steps="0:", **options)
    assert result["step"].to_numpy().tolist() == [0, 1] and (result["effect"] != 0).all()
    assert (result.attrs["at"], result.attrs["donor"]) == ("0:", "tiny/main")
    assert ss.plot_scan(result.sel(layer=0)).axes and ss.plot_dla(ss.dla(run, heads=True).sel(layer=1)).axes


def test_a_mean_says_if_prompt_positions_are_missing(setting, tmp_path):
    options = {"site": "mlp_out", "mean": True, **setting[1]}
    run = record(tmp_path, options["model"], ROWS, prompt_steps=2, max_new_tokens=1)
    with pytest.raises(ss.StepstoreError, match=r"did not record step -5.*prompt_steps"):
        ss.scan(run, steps="-5:-1", **options)
    with pytest.warns(UserWarning, match="no step before -2, so the mean lacks those"):
        ss.scan(run, **options)


def test_layers_that_share_their_keys_are_edited_in_the_prompt(tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    model = tiny.build("gemma4_text", num_kv_shared_layers=2, global_head_dim=12, **layers)
    loaded = ss.load_model(model, tiny.tokenizer())
    run = record(tmp_path, loaded, ROWS[:2], max_new_tokens=2)
    result = ss.scan(run, site="mlp_out", zero=True, layers=[3], model=loaded, compute=QUIET)
    for value, (ids, tokens) in zip(result["value"][:, 0], texts(run), strict=True):
        logits = hooked(model, ids + tokens[:-1], "mlp_out", 3, torch.Tensor.zero_)
        assert value == pytest.approx(logprob(logits[len(ids) - 1 :], tokens), abs=1e-3)


@pytest.mark.parametrize(("text", "message"), [("aw B", "part of a word"), ("user", "outside the prompt's own text")])
def test_a_doubtful_place_gets_a_warning(text, message):
    seen = np.frombuffer(b"user: Ann saw Bo", np.uint8)
    cells, own, vocabulary = np.array([text], object), ["Ann saw Bo"], [bytes([each]) for each in range(256)]
    with pytest.warns(UserWarning, match=message):
        steps_of_texts("who", cells, [0], own, [seen], vocabulary)
