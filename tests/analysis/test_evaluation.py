"""Text metrics, paired tests and rating sheets."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
import tiny
import torch
from helpers import record
from scipy import stats

import stepstore as ss
from stepstore.analysis.common.means import paired_bootstrap

SOURCE = "The big dogs were running home today ."
TEXTS = {"short": ["The dog runs.", "=cats"], "long": ["The big dog runs home", "a b a b a b a b a b a b"]}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    store, model, references = tmp_path_factory.mktemp("texts"), tiny.build(), ["The dogs run", "unrelated"]
    rows = {
        name: [
            {"prompt": f"p{i}", "text": text, "source": SOURCE, "reference": references, "n": 3}
            for i, text in enumerate(each)
        ]
        for name, each in TEXTS.items()
    }
    return {name: record(store, model, rows[name], run=name, replay="text", max_new_tokens=None) for name in TEXTS}


def test_metrics_equal_values_worked_out_by_hand(runs):
    result = ss.evaluate(runs["short"], baseline=runs["long"], target="n")
    means = result["mean"].to_series()
    # "The dog runs." stems to the first reference. Of its 4 BLEU tokens, only "The" matches.
    expected = {
        "words": 2,
        "mae": 1,
        "delta_cr": -1 / 8,
        "rouge_l": 0.5,
        "bleu_1": 1 / 8,
        "finished": 0.5,
        "looping": 0,
    }
    assert means[list(expected)].to_dict() == pytest.approx(expected)
    assert result["se"].sel(metric="words") == pytest.approx(1)
    assert result["diff"].sel(metric=["words", "looping"]).to_numpy().tolist() == [-6.5, -0.5]


def test_perplexity_equals_the_judges_loss(runs):
    judge = tiny.build("gpt2")
    ids = [torch.tensor([tiny.tokenizer()(text)["input_ids"]]) for text in TEXTS["short"]]
    result = ss.evaluate(runs["short"], judge=judge, tokenizer=tiny.tokenizer())
    assert result["mean"].sel(metric="perplexity") == pytest.approx(
        np.mean([judge(x, labels=x).loss.exp() for x in ids]), rel=1e-4
    )


def test_the_bootstrap_agrees_with_a_t_test():
    differences = np.random.default_rng(0).normal(0.1, 1, 300)
    found, expected = paired_bootstrap(differences, np.arange(300), 20_000, 0), stats.ttest_1samp(differences, 0)
    assert [found[key] for key in ("diff_low", "diff_high", "p")] == pytest.approx(
        [*expected.confidence_interval(), expected.pvalue], abs=0.015
    )


def test_a_p_value_does_not_depend_on_how_ties_are_rounded():
    whole = np.random.default_rng(0).integers(-3, 4, 30).astype(float)  # Sums of whole numbers are exact.
    assert len({paired_bootstrap(each, np.arange(30), 10_000, 0)["p"] for each in (whole, whole / 10)}) == 1


def test_runs_with_other_prompts_cannot_be_paired(runs, run):
    with pytest.raises(ss.StepstoreError, match="different prompts"):
        ss.evaluate(run, baseline=runs["long"])


def test_word_diff_marks_dropped_and_added_words():
    assert ss.word_diff("The big dog runs", "The dog walks home") == "The [-big-] dog [-runs-] {+walks home+}"


@pytest.fixture(params=["sheet.xlsx", "sheet.csv"])
def blank(request, runs, tmp_path):
    """A new rating sheet: its file name, its table, and the path of its key."""
    name = request.param
    key = ss.rating_sheet(list(runs.values()), tmp_path / name)
    return name, (pd.read_excel if name.endswith("xlsx") else pd.read_csv)(tmp_path / name), key


def test_a_sheet_hides_the_names_of_the_runs(blank):
    _, sheet, _ = blank
    assert "short" not in sheet.to_csv()


def test_a_sheet_holds_no_formula(blank, tmp_path):
    name, sheet, _ = blank
    if name.endswith("xlsx"):
        cells = [cell for row in openpyxl.load_workbook(tmp_path / name).active for cell in row]
        assert [cell.data_type for cell in cells if cell.value == "=cats"] == ["s"]
    assert ("'=cats" in set(sheet["text"])) == name.endswith("csv")


def test_the_ratings_of_several_raters_are_averaged(blank, tmp_path):
    _, sheet, key = blank
    is_long = sheet["text"].isin(TEXTS["long"])
    sheet.assign(conciseness=np.where(is_long, 1, 5), informativeness=3).to_excel(tmp_path / "a.xlsx", index=False)
    sheet.assign(conciseness=np.where(is_long, 2, 4)).rename(columns=str.title).to_csv(
        tmp_path / "b.csv", sep=";", index=False
    )
    table = ss.read_ratings([tmp_path / "a.xlsx", tmp_path / "b.csv"], key, baseline="long").set_index(
        ["run", "criterion"]
    )
    assert table.loc[("llama/short", "conciseness"), ["mean", "diff"]].tolist() == [4.5, 3]


def test_a_rating_off_the_scale_is_refused(blank, tmp_path):
    _, sheet, key = blank
    sheet.assign(conciseness=7).to_csv(tmp_path / "c.csv", index=False)
    with pytest.raises(ss.StepstoreError, match="row 2, has '7'"):
        ss.read_ratings([tmp_path / "c.csv"], key)


def test_a_sheet_needs_its_own_key(runs, tmp_path):
    keys = [ss.rating_sheet(list(runs.values()), tmp_path / f"{seed}.csv", seed=seed) for seed in (0, 1)]
    with pytest.raises(ss.StepstoreError, match="its own key"):
        ss.read_ratings([tmp_path / "0.csv"], keys[1])


def test_a_metric_that_never_occurs_may_still_have_changed(tmp_path):
    rows = [{"prompt": f"p{i}", "text": "The dog"} for i in range(20)]
    a, b = (record(tmp_path, tiny.build(), rows, run=name, replay="text") for name in "ab")
    found = ss.evaluate([a, b], baseline=a, metrics={"refuses": lambda text: "cannot" in text}).sel(metric="refuses")
    own, other = found["diff_high"].to_numpy()[0]
    assert own == 0 and other == pytest.approx(stats.binomtest(0, 20).proportion_ci().high, abs=0.03)
