"""Texts that did not end by themselves are counted, and refused where a limit would decide the result."""

import itertools
import warnings

import pandas as pd
import pytest
import tiny
from helpers import QUIET, record
from intervention.test_exact import planted

import stepstore as ss

pytestmark = pytest.mark.filterwarnings("ignore:.*cut")
ANALYSES = {
    "lengths": lambda runs, **options: ss.length_error(runs, **options)["cut_off"],
    "cwa": lambda runs, **options: ss.cwa(runs, by=[], **options)["cut_off"],
    "evaluate": lambda runs, **options: ss.evaluate(runs, **options)["mean"].sel(metric="cut_off"),
}
CHAIN = ["The", " cat", " dog", " runs", " fast", " a", " b", "</s>"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Texts of 2, 3, 4 and 6 words with a token for each, under several limits. The model follows `CHAIN`."""
    store = tmp_path_factory.mktemp("limits")
    model = planted({token: {following: 1} for token, following in itertools.pairwise(CHAIN)}, tiny.tokenizer())
    prompts = "x fast", "x runs", "x dog", "The"
    rows = [{"prompt": prompt, "text": " a b", "few": 2, "four": 4, "many": 9} for prompt in prompts]
    limits = {
        "whole": {"max_new_tokens": 7},
        "roomy": {"max_new_tokens": 30},
        "short": {"max_new_tokens": 4},
        "stopped": {"max_new_tokens": 7, "stop": ["runs"]},
        "unended": {"max_new_tokens": None, "replay": "text", "replay_end": False},
    }
    return {name: record(store, model, rows, run=name, **each) for name, each in limits.items()}


@pytest.mark.parametrize("analyse", ANALYSES.values(), ids=ANALYSES)
def test_every_result_counts_the_texts_whatever_cut_them_off(runs, analyse):
    for name, share, said in (
        ("short", 0.5, "2 of 4 texts were cut off"),
        ("stopped", 0.5, r"2 of 4 texts were cut off \(2 by a stop string\)"),
        ("unended", 1, r"4 of 4 texts were cut off \(4 by the end of the replayed text\)"),
    ):
        with pytest.warns(UserWarning, match=said):
            assert analyse(runs[name], target="many", allow_cut_off=True) == share
    with warnings.catch_warnings(action="error"):
        assert analyse(runs["whole"], target="many") == 0


@pytest.mark.parametrize("analyse", ANALYSES.values(), ids=ANALYSES)
def test_texts_are_refused_only_if_the_limit_came_before_they_passed_their_target(runs, analyse):
    for target in ("many", "four"):
        with pytest.raises(ss.StepstoreError, match=r"2 of 4 texts .* before they passed .* `allow_cut_off=True`"):
            analyse(runs["short"], target=target)
    assert analyse(runs["short"], target="few") == 0.5
    assert analyse(runs["short"], target="many", steps="0:4") == 0.5  # These steps were all written.
    assert analyse(runs["stopped"], target="many") == 0.5


@pytest.mark.parametrize("analyse", ANALYSES.values(), ids=ANALYSES)
def test_runs_are_refused_only_if_their_limits_made_them_differ(runs, analyse):
    for name, limit in (("short", "4 tokens"), ("stopped", "the stop string 'runs'")):
        for pair in ([runs[name], runs["whole"]], [runs["whole"], runs[name]]):
            with pytest.raises(ss.StepstoreError, match=f"{name} were cut off at {limit}"):
                analyse(pair, target="few")
        assert analyse(pair, target="few", allow_cut_off=True).to_numpy().tolist() == [[0, 0.5]]
    assert not analyse([runs["whole"], runs["roomy"]], target="few").any()


def test_a_baseline_under_another_limit_is_refused(runs):
    with pytest.raises(ss.StepstoreError, match="cut off at 4 tokens"):
        ss.evaluate(runs["whole"], baseline=runs["short"])
    with pytest.raises(ss.StepstoreError, match="cut off at 4 tokens"):
        ss.cwa(ss.dla(runs["short"]), baseline=runs["whole"], target="few")
    with pytest.raises(ss.StepstoreError, match="cut off at a stop string"):
        ss.cwa(ss.dla(runs["stopped"]), baseline=runs["whole"], target="few")


@pytest.mark.parametrize("command", ANALYSES)
def test_the_commands_refuse_and_count_alike(runs, cli, command):
    arguments = command, runs["short"].path, "--target", "many"
    cli(*arguments, fails="pass --allow-cut-off")
    with warnings.catch_warnings(action="always"):
        assert "2 of 4 texts were cut off" in cli(*arguments, "--allow-cut-off", "--out", "result.csv").err
    table = pd.read_csv("result.csv")
    assert (table.query("metric == 'cut_off'")["mean"] if command == "evaluate" else table["cut_off"]).mean() == 0.5


def test_given_texts_without_an_end_token_have_no_limit_but_a_replayed_run_keeps_its_own(runs, tmp_path):
    model, rows = tiny.build(), [{"prompt": prompt, "right": " a", "wrong": " cat dog"} for prompt in "xyz"]
    right, wrong = (
        record(tmp_path, model, rows, run=name, replay=name, replay_end=False) for name in ("right", "wrong")
    )
    assert ss.evaluate(wrong, baseline=right)["diff"].sel(metric="words") == 1
    options = {"model": model, "tokenizer": tiny.tokenizer(), "compute": QUIET}
    short, whole = (ss.replay(runs[name], store=tmp_path / name, name=name, **options) for name in ("short", "whole"))
    with pytest.raises(ss.StepstoreError, match="cut off at 4 tokens"):
        ss.evaluate(whole, baseline=short)
