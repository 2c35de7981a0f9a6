"""Telling a model's reasoning from its answer."""

import copy
import warnings

import chats
import numpy as np
import pytest
import tiny
import torch
import xarray as xr
from helpers import QUIET, lists, record

import stepstore as ss

HARMONY = "<|channel|>analysis<|message|>{}<|tail|><|head|>assistant<|channel|>final<|message|>{}"
FORMS = {"qwen3": "<think>\n{}\n</think>\n\n{}", "gpt-oss": HARMONY, None: "<think>{}</think> {}"}
pytestmark = pytest.mark.filterwarnings("ignore:.*(is a replay|cuts off)")


@pytest.fixture(scope="module", params=[(kind, template) for kind in chats.KINDS for template in FORMS], ids=str)
def case(request, tmp_path_factory):
    """A replay of a whole text, of one that is cut off while reasoning, and of one without reasoning."""
    arguments, form = chats.model(*request.param), FORMS[request.param[1]]
    written = [form.format("Need 2 words.", "Two words"), form.format("Hm, " * 99, ""), "One"]
    rows = [{"prompt": f"Say {i}:", "text": text, "n": 2, "reference": "Two words"} for i, text in enumerate(written)]
    store = tmp_path_factory.mktemp("reasoning")
    return record(store, prompts=rows, replay="text", chat=None, max_new_tokens=70, **arguments), arguments


def test_the_two_parts_are_told_apart(case):
    run, arguments = case
    table, tokens = run.table(), lists(run["token"])
    assert table["answer_text"].tolist() == ["Two words", "", "One"] and table["answer_words"].tolist() == [2, 0, 1]
    assert table["reasoning_text"][[0, 2]].tolist() == ["Need 2 words.", ""]
    assert table["reasoning_text"][1].startswith("Hm, Hm") and table["answer_step"][1] == 70
    reasoning = arguments["tokenizer"].decode(tokens[0][: table["answer_step"][0]])
    assert reasoning.endswith(("</think>", "final<|message|>"))
    np.testing.assert_array_equal(xr.open_zarr(run.path)["answer_step"], table["answer_step"])
    assert run.tokens().query("prompt == 0 and part == 'reasoning'")["step"].max() == table["answer_step"][0] - 1


@pytest.mark.slow
def test_lengths_metrics_and_cwa_can_be_of_the_answer_alone(case, tmp_path):
    run = case[0].select([0])
    assert ss.length_error(run, target="n", steps="all")["mean"] > 0
    assert ss.length_error(run, target="n")["mean"] == ss.length_error(run, target="n", steps="answer")["mean"] == 0
    means = ss.evaluate(run, target="n", steps="answer")["mean"].to_series()
    assert means[["words", "mae", "rouge_l"]].tolist() == [2, 0, 1]
    assert ss.evaluate(run, steps="reasoning")["mean"].to_series()["words"] == 3

    ss.save(ss.dla(run), tmp_path / "dla.zarr")
    answer = ss.dla(run)["mlp"].isel(step=slice(int(run["answer_step"][0]), None)).mean("step")
    for source in (run, tmp_path / "dla.zarr"):  # Every step of the answer is within its target.
        np.testing.assert_allclose(ss.cwa(source, target="n", steps="answer")["mlp"], answer, atol=1e-5)


def test_steps_can_name_either_part_for_rows_and_edits(case):
    run, arguments = case[0].select([0, 1]), case[1]
    is_answer = (run["step"] >= run["answer_step"]).transpose().to_numpy()
    exists = run["token"].to_numpy() >= 0
    for part, expected in (("answer", is_answer & exists), ("reasoning", ~is_answer & exists)):
        found = np.zeros_like(exists)
        for batch in ss.RowBatches(run, site="embed", steps=part):
            found[batch["prompt"], batch["step"]] = True
        options = {"name": part, "recording": ss.Recording(sites=["mlp_out"]), "compute": QUIET, **arguments}
        edited = ss.intervene(run, ss.Zero(ss.Target("mlp_out", 0), steps=part), **options)
        np.testing.assert_array_equal(found, expected)
        np.testing.assert_array_equal((edited["mlp_out"].sel(layer=0) == 0).all("unit"), expected)


def test_an_export_keeps_the_record(case, tmp_path):
    ss.export(case[0], tmp_path / "copy.zip", prompts=[0, 2], progress=False)
    assert ss.open_run(tmp_path / "copy.zip/llama/main").table()["answer_text"].tolist() == ["Two words", "One"]


def test_reasoning_that_the_prompt_opens_is_found_and_being_cut_off_in_it_is_said(tmp_path):
    rows = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>"}]}]
    arguments = chats.model("bpe", "gemma") | {"chat": True, "max_new_tokens": 3}
    with pytest.warns(UserWarning, match="1 of the 1 texts .* still reasoning"):
        assert record(tmp_path, prompts=rows, **arguments).table()["answer_step"].tolist() == [3]


@pytest.mark.parametrize("part", ["answer", "reasoning"])
def test_an_edit_while_generating_keeps_to_its_side_of_the_stored_border(tmp_path, part):
    """Random texts open and close reasoning anywhere. The second prompt opens it for them."""
    tokenizer, model = copy.deepcopy(tiny.tokenizer()), tiny.build(vocab_size=len(tiny.tokenizer()) + 2, end_tokens=[])
    tokenizer.add_tokens(["<think>", "</think>"])
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(len(tokenizer)).index_fill(0, torch.tensor([-2, -1]), 10))
    loaded, recording = ss.load_model(model, tokenizer), ss.Recording(sites=["mlp_out"], logits="none")
    run = record(tmp_path, loaded, ["Q:", "Q: <think>"], repeats=20, temperature=3, sites=[], batch_size=40)
    edit = ss.Zero(ss.Target("mlp_out", 0), steps=part)
    edited = ss.intervene(run, edit, name="edited", model=loaded, recording=recording)
    is_edited = (edited["mlp_out"].sel(layer=0) == 0).all("unit").to_numpy()
    border = edited["answer_step"].to_numpy()[:, None]
    is_part = (np.arange(12) >= border) == (part == "answer")
    assert not (is_edited & ~is_part).any() and len(set(border[:20, 0])) > 2
    # Only the steps that show whether a text reasons at all go unedited.
    assert (is_edited == is_part)[20:].all() and (is_edited == is_part)[:, 4:].all()
    again = ss.replay(edited, model=loaded, name="again", recording=recording)
    for name in ("mlp_out", "answer_step"):
        np.testing.assert_allclose(again[name], edited[name], atol=1e-4)
    scanned = ss.scan(edited, site="attn_out", zero=True, layers=[1], model=loaded, compute=QUIET)
    np.testing.assert_allclose(scanned["baseline"], edited["token_logprob"].sum("step"), atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*end before those")
@pytest.mark.parametrize("steps", ["answer", "reasoning", "last"])
def test_a_patch_takes_the_same_part_of_its_donor(tmp_path, steps):
    tokenizer, model = copy.deepcopy(tiny.tokenizer()), tiny.build(vocab_size=len(tiny.tokenizer()) + 2)
    tokenizer.add_tokens(["<think>", "</think>"])
    options = {"model": ss.load_model(model, tokenizer), "compute": QUIET}
    written = ["<think>hm</think>Four", "<think>hm, well</think>Sixty"]
    run = record(
        tmp_path,
        options["model"],
        [{"prompt": "Q:", "text": text} for text in written],
        replay="text",
        max_new_tokens=None,
    )
    # These are each text's patched steps, and its donor's.
    own = {"answer": [range(4, 9), range(10, 15)], "reasoning": [range(4)] * 2, "last": [[8], [15]]}[steps]
    donor, site = run.select([1, 0]), ss.Target("resid_post", 1)
    logprobs, tokens = torch.tensor(run["logits"].to_numpy()).log_softmax(-1).numpy(), run["token"].to_numpy()
    expected = run["token_logprob"].fillna(0).to_numpy()
    for text in range(2):
        expected[text, own[text]] = logprobs[1 - text, own[1 - text], tokens[text, own[text]]]
    scanned = ss.scan(run, site="resid_post", layers=[1], patch=donor, steps=steps, at="0:20", **options)
    np.testing.assert_allclose(scanned["value"][:, 0], expected.sum(1), atol=1e-3)
    if steps != "last":
        patched = ss.intervene(run, ss.Patch(site, donor, steps=steps), name="patched", **options)
        np.testing.assert_allclose(patched["token_logprob"].fillna(0), expected, atol=1e-3)


def test_a_run_without_reasoning_says_so(run):
    assert "answer_step" not in run
    with pytest.warns(UserWarning, match="no record of any reasoning"):
        xr.testing.assert_equal(ss.evaluate(run, steps="answer"), ss.evaluate(run))


@pytest.mark.parametrize(
    ("template", "prompt", "text", "answer"),
    [
        ("llama2", "Do not use <think> tags.", "Four", "Four"),
        (None, "Q: 2+2 A: <think>", "hm", ""),
        (None, "Q:", "Ok <think>hm</think>Four", "Four"),
        ("gpt-oss", "Q:", HARMONY.format("hm", "{}").replace("final", "final <|constrain|>json"), "{}"),
    ],
)
def test_marks_count_only_where_they_are_meant(tmp_path, template, prompt, text, answer):
    arguments, rows = chats.model("bpe", template), [{"prompt": prompt, "text": text}]
    run = record(tmp_path, prompts=rows, replay="text", chat=None, max_new_tokens=None, **arguments)
    assert run.table()["answer_text"][0].strip() == answer
    options = {"name": "z", "recording": ss.Recording(sites=["mlp_out"]), "compute": QUIET, **arguments}
    with warnings.catch_warnings(action="ignore"):
        edited = ss.intervene(run, ss.Zero(ss.Target("mlp_out", 0), steps="reasoning"), **options)
    assert (edited["mlp_out"].sel(layer=0) == 0).all("unit").sum() == run["answer_step"][0]
