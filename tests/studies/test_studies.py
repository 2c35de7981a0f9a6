"""The two studies from prompts to report on tiny models, with their tables checked against the stored runs."""

import io
import itertools
import json
import shutil
from contextlib import chdir, redirect_stdout
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tiny
import xarray as xr
from browsing import opened, serve, started
from helpers import lists
from scipy import stats

import stepstore as ss
from stepstore.analysis.probes import mlp_training
from stepstore.cli import main
from stepstore.extraction.model import loading
from stepstore.store.folders.local import LocalFolder
from stepstore.studies.recipes import length_units, word_count

QUIET = ss.Compute(progress=False)
STORIES = Path(__file__).parents[1] / "stories.csv"
TEMPLATES = {
    "de": {"tuned": ["Schreib {n} Wörter.", "{n} Wörter, bitte."], "base": ["{n} Wörter:"]},
    "fr": {"tuned": ["Écris {n} mots."], "base": ["{n} mots :"]},
}


def forbid_models(monkeypatch):
    monkeypatch.setattr(loading, "load_module", lambda spec: pytest.fail(f"{spec.id} was loaded"))


def table(folder, name):
    return pd.read_csv(folder / f"tables/{name}.csv")


@pytest.fixture(scope="module")
def counted(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("word-count")
    (folder / "templates.json").write_text(json.dumps(TEMPLATES))
    models = {"base": model_folder, "tuned": tiny.save(folder / "tuned", seed=1)}
    study = ss.WordCountStudy(**models, templates=folder / "templates.json", max_words=11, repeats=2, max_new_tokens=24)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(word_count._SIZES, "small", word_count._Size(8, 1, 1))
        assert study.run(folder / "out", compute=QUIET) == folder / "out/report.html"
        yield study, folder / "out"


@pytest.mark.slow
def test_word_count_runs_what_the_paper_does(counted):
    _, out = counted
    runs = ss.info(out / "store").set_index(["model", "run"])
    recorded = {key: set(sites) for key, sites in runs["sites"].items() if sites and key[1] != "matched_effects"}
    assert recorded == {(name, "matched"): {"dla"} for name in ("base", "tuned")}
    base, tuned = (ss.open_run(out / "store" / name / "mismatched") for name in ("base", "tuned"))
    assert [run.attrs["settings"]["chat"] for run in (base, tuned)] == [False, True]
    assert "Schreib 11 Wörter." in set(base.table()["prompt_text"]) and tuned.table()["prompt_text"][0] == "0 Wörter:"


@pytest.mark.slow
def test_the_cost_counts_every_text_and_token(counted):
    study, out = counted
    runs = ss.info(out / "store").query("run != 'matched_effects'")
    cost = study.cost()
    assert cost["texts"].sum() == runs["prompts"].sum() and cost["new_tokens"].sum() == 24 * runs["prompts"].sum()


@pytest.mark.slow
def test_the_table_of_length_errors_equals_the_stored_texts(counted):
    _, out = counted
    run = ss.open_run(out / "store/tuned/matched").where("n>=3", "language=de")
    texts = run.table()
    row = table(out, "errors-matched").query("model == 'tuned' and run == 'matched' and language == 'de'").iloc[0]
    errors = texts["words"] - texts["n"]
    assert [row["mean"], row["mae"], row["count"]] == pytest.approx([errors.mean(), errors.abs().mean(), 2 * 2 * 9])


@pytest.mark.slow
def test_the_cwa_tables_equal_equation_4(counted, tmp_path):
    _, out = counted
    run = ss.open_run(out / "store/tuned/matched").where("n>=3", "language=de")
    texts = run.table()
    run = ss.replay(run, store=tmp_path, recording=ss.Recording(sites=["mlp_out"], logits="none"), compute=QUIET)
    # This computes the last MLP's CWA from its outputs and the unembedding, without the final norm.
    unembed, outputs, values = run.weights["unembed"].to_numpy(), run["mlp_out"].to_numpy()[:, :, -1], []
    for output, tokens, ends, text in zip(
        outputs, lists(run["token"]), lists(run["char_end"]), texts.itertuples(), strict=True
    ):
        words = [sum(any(c.isalnum() for c in word) for word in text.completion[:end].split()) for end in ends]
        signs = np.where(np.array(words) <= text.n, 1, -1)
        signs[-1] = -1 if text.finish_reason == "eos" and words[-1] < text.n else signs[-1]
        values.append(np.mean(signs * (output[: len(tokens)] * unembed[tokens]).sum(1)))
    for name, layer in (("cwa", " and layer == 1"), ("cwa-deep", "")):
        row = table(out, name).query(f"model == 'tuned' and language == 'de' and component == 'mlp'{layer}").iloc[0]
        assert row["value"] == pytest.approx(np.mean(values), rel=1e-4) and row["low"] < row["value"] < row["high"]


@pytest.mark.slow
def test_the_causal_test_edits_the_heads_of_highest_cwa(counted):
    _, out = counted
    scores = ss.cwa(
        out / "store/tuned/matched", target="n", allow_cut_off=True, heads=True, norm="none", where=["n>=3"]
    )
    best = scores["attn"].mean("prompt").to_series().nlargest(4).index
    edited, plain = (ss.open_run(out / "store/tuned" / name) for name in ("heads_top_x0", "unedited"))
    assert {(edit["layer"], *edit["heads"]) for edit in edited.attrs["edits"]} == set(best)
    after, before = ((run.table()["words"] - run.table()["n"]).abs().mean() for run in (edited, plain))
    row = table(out, "causal").query("run == 'heads_top_x0' and metric == 'mae'").iloc[0]
    assert row["diff"] == pytest.approx(after - before) and plain.attrs["settings"]["seed"] == 1


@pytest.mark.slow
def test_the_influential_heads_are_those_whose_effects_go_with_a_low_error(counted):
    _, out = counted
    effects = ss.open_run(out / "store/tuned/matched_effects")
    texts, sums = effects.table(), effects["head_effect"].sum("step").to_numpy().reshape(len(effects), -1)
    errors = (texts["words"] - texts["n"]).abs().to_numpy()
    by_prompt = [np.cov(errors[own], sums[own].T)[0, 1:] for own in texts.groupby("prompt_text").indices.values()]
    edits = ss.open_run(out / "store/tuned/heads_influential_x2").attrs["edits"]
    assert {4 * edit["layer"] + edit["heads"][0] for edit in edits} == set(np.mean(by_prompt, axis=0).argsort()[:4])
    weights = sum(first * second for first, second in itertools.permutations(by_prompt, 2))
    expected = np.clip(weights[4:].sum() / weights.sum(), 0, 1) if weights.sum() > 0 else np.nan
    depth = word_count._mean_layers(word_count._with_errors(effects), 0)[0]
    assert depth == pytest.approx(expected, rel=1e-3, nan_ok=True) and len(table(out, "influence-depth")) == 3
    assert "heads_influential_x0" in set(table(out, "causal-controls")["run"])


@pytest.mark.slow
def test_the_causal_map_is_compared_with_cwa_and_with_the_dla_of_the_end_token(counted):
    _, out = counted
    run, scanned = ss.open_run(out / "store/tuned/matched"), xr.open_zarr(out / "results/scan-heads.zarr")
    texts = run.table().loc[scanned["prompt"].to_numpy()]
    assert set(texts["finish_reason"]) == {"eos"}

    def means(values):
        prompts = run.table()["prompt_text"][values["prompt"].to_numpy()].to_numpy()
        by_prompt = pd.DataFrame(values.to_numpy().reshape(len(prompts), -1)).groupby(prompts).mean()
        return by_prompt.loc[texts["prompt_text"].unique()].mean()

    loss = means(scanned["baseline"] - scanned["value"])
    cwa = ss.cwa(run, target="n", heads=True, norm="none", allow_cut_off=True)["attn"]
    dla = ss.dla(run, heads=True, norm="none")["attn"].compute().sel(prompt=texts.index)
    last = dla.isel(step=xr.DataArray(texts["n_steps"].to_numpy() - 1, dims="prompt"))
    rho = table(out, "scan").query("components == 'heads' and effect == 'loss'")["rho"]
    assert rho.tolist() == pytest.approx([stats.spearmanr(means(each), loss).statistic for each in (cwa, last)])


@pytest.mark.slow
def test_random_sets_can_be_added_and_are_counted_against_the_named_ones(counted, tmp_path):
    out = shutil.copytree(counted[1], tmp_path / "more")
    study = replace(counted[0], parts=["Causal"], random_sets=3)
    assert [job.key for job in study.jobs()] == ["tuned/matched", "tuned/causal"]
    study.run(out, compute=QUIET)
    changes = table(out, "causal").query("metric == 'mae'").set_index("run")["diff"]
    random = changes[[f"heads_random{number}_x2" for number in (1, 2, 3)]]
    row = table(out, "causal-controls").set_index("run").loc["heads_top_x2"]
    assert row["as_large"] == sum(abs(random) >= abs(changes["heads_top_x2"])) and row["random_max"] == random.max()


@pytest.mark.slow
def test_a_moved_study_resumes_without_its_models(counted, tmp_path, monkeypatch):
    study, finished = counted
    out = shutil.copytree(finished, tmp_path / "moved")
    shutil.rmtree(out / "tables")
    shutil.rmtree(out / "results/dla-base.zarr")
    forbid_models(monkeypatch)
    study.run(out, compute=QUIET)
    pd.testing.assert_frame_equal(table(out, "cwa"), table(finished, "cwa"))
    assert "Figure 5" in (out / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_a_studys_folder_refuses_other_options(counted, tmp_path, monkeypatch):
    study, finished = counted
    out = shutil.copytree(finished, tmp_path / "moved")
    forbid_models(monkeypatch)
    for change, message in ({"seed": 5}, "input for base/matched"), ({"size": "medium"}, "another size"):
        with pytest.raises(ss.StepstoreError, match=message):
            replace(study, **change).run(out)


def test_a_result_is_kept_only_for_the_same_runs_and_options(own_run, tmp_path):
    work, calls = ss.Workspace(tmp_path / "study", [], title="", compute=QUIET), []

    def analyse(run, **options):
        calls.append(len(run))
        return ss.length_error(run, allow_cut_off=True, **options)

    for run, unit in ((own_run, "words"), (own_run, "words"), (own_run, "tokens"), (own_run.where("n=1"), "tokens")):
        assert work.result("errors", analyse, run, target="n", unit=unit)["count"] == len(run)
    assert calls == [21, 21, 7]


@pytest.mark.slow
def test_a_study_that_made_nothing_can_change(counted, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalFolder, "free_bytes", lambda _: 0)
    for repeats in (2, 1):
        with pytest.raises(ss.StepstoreError, match="disk space"):
            replace(counted[0], repeats=repeats).run(tmp_path / "study")


@pytest.mark.slow
def test_a_studys_report_and_explorer_open_on_its_figures(counted):
    n_figures = len(list((counted[1] / "figures").glob("*.png")))
    with started() as browser, serve(counted[1]) as explorer:
        for url, width in ((counted[1] / "report.html", 390), (explorer.url, 1280)):
            with opened(browser, url, width) as page:
                assert page.locator("figure img").count() == n_figures and page.is_in_sight("#figures h2")
                assert page.evaluate("document.documentElement.scrollWidth") == width
                page.do("click", "#to-generations")
                assert page.do("click", "#list a >> nth=1").text_content("#token").startswith("Step 0")


@pytest.mark.slow
def test_a_report_takes_nothing_from_outside_a_study(counted, tmp_path):
    out = shutil.copytree(counted[1], tmp_path / "study")
    (tmp_path / "private.csv").write_text("a\n1\n")
    (out / "study.json").write_text((out / "study.json").read_text().replace('"errors-by-n"', '"../../private"'))
    with pytest.raises(ss.StepstoreError, match="does not hold"):
        ss.write_report(out, tmp_path / "report.html")


def write_pairs(count):
    rows = [{"text": f"The dog {i} runs fast .", "summaries": [" ".join(["dog"] * (1 + i % 3))]} for i in range(count)]
    Path("pairs.json").write_text(json.dumps(rows))


@pytest.fixture(scope="module")
def ranked(tmp_path_factory):
    """A finished length-units study: its command, what that printed, and its folder."""
    folder, printed = tmp_path_factory.mktemp("ranked"), io.StringIO()
    model = tiny.save(folder / "wide", hidden_size=64, intermediate_size=64, max_position_embeddings=512)
    command = ["study", "length-units", "--data", "pairs.json", "--model", model, "--max-new-tokens", "8"]
    command += ["--translation", "pairs.json", "--stories", str(STORIES), "--random-sets", "2"]
    with pytest.MonkeyPatch.context() as patch, chdir(folder), redirect_stdout(printed):
        shrink_length_units(patch)
        write_pairs(30)
        main(command)
    return SimpleNamespace(command=command, printed=printed.getvalue(), out=folder / "length-units")


def shrink_length_units(monkeypatch):
    small = length_units._Size(12, 16, (3, (1, 2), (5,)), (2, (2,), (-5,)), 2, 2)
    monkeypatch.setitem(length_units._SIZES, "small", small)
    monkeypatch.setattr(mlp_training, "MAX_EPOCHS", 10)


@pytest.mark.slow
def test_length_units_names_its_report(ranked):
    assert "report.html" in ranked.printed


@pytest.mark.slow
def test_length_units_adds_a_fine_tuned_and_two_quantised_models(ranked):
    out = ranked.out
    runs = ss.info(out / "store")
    assert set(runs["model"]) == {"wide", "wide-lora", "wide-8bit", "wide-4bit"}
    assert len(pd.read_csv(out / "adapters/wide-lora/losses.csv")) == 2
    assert ss.open_run(out / "store/wide-4bit/priming").attrs["model"]["quantize"] == "4bit"


@pytest.mark.slow
def test_the_probe_table_equals_a_probe_of_the_stored_run(ranked, monkeypatch):
    shrink_length_units(monkeypatch)
    out = ranked.out
    papers_way = {"kind": "mlp", "split": "row", "steps": "1:"}
    probed = ss.probe(out / "store/wide-lora/length", sites=["mlp_out"], layers=[1], seeds=2, **papers_way)
    row = table(out, "wide-probe-ends").query("run == 'wide-lora/length' and layer == 1").iloc[0]
    assert row["mlp_out"] == pytest.approx(probed["r2"].compute().item(), abs=1e-4)


@pytest.mark.slow
def test_each_task_scales_the_top_units_of_its_ranking(ranked):
    out = ranked.out
    best = table(out, "wide-units").query("rank <= 2").groupby("run")["unit"].agg(sorted)
    for name, ranked_on, setting, value in (
        ("wide/story-greedy_top2_x-5", "wide/priming", "temperature", 0),
        ("wide/translation-greedy_top2_x-5", "wide/priming", "beams", 1),
        ("wide/length-greedy_top2_x-5", "wide/length", "beams", 1),
        ("wide-lora/priming-beam3_top2_x-5", "wide-lora/priming", "beams", 3),
        ("wide-lora/priming-sampled_top2_x-5", "wide-lora/priming", "top_k", 10),
    ):
        attrs = ss.open_run(out / "store" / name).attrs
        (edit,) = attrs["edits"]
        assert (edit["site"], edit["layer"], edit["start"], edit["factor"]) == ("attn_out", 1, 1, -5)
        assert edit["units"] == best[ranked_on] and attrs["settings"][setting] == value


@pytest.mark.slow
def test_the_scaling_table_has_the_papers_metrics(ranked):
    assert {"delta_cr", "rouge_l", "bleu", "perplexity"} <= set(table(ranked.out, "wide-scaling")["metric"])


@pytest.mark.slow
def test_the_top_units_are_set_against_random_ones(ranked):
    def words(name):
        return ss.open_run(ranked.out / f"store/wide/priming-greedy_{name}").table()["words"].mean()

    top, *random = (words(name) - words("baseline") for name in ("top2_x5", "set1_x5", "set2_x5"))
    row = table(ranked.out, "wide-priming-greedy-controls").iloc[0]
    assert row[["diff", "random_min", "as_large"]].tolist() == pytest.approx(
        [top, min(random), sum(np.abs(random) >= abs(top))]
    )


@pytest.mark.slow
def test_a_finished_study_runs_again_without_its_models(ranked, cli, monkeypatch):
    shrink_length_units(monkeypatch)
    forbid_models(monkeypatch)
    monkeypatch.chdir(ranked.out.parent)
    before = table(ranked.out, "wide-scaling")
    cli(*ranked.command)
    pd.testing.assert_frame_equal(table(ranked.out, "wide-scaling"), before)


def test_fine_tuning_never_sees_a_studied_sentence(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    write_pairs(12)
    (design,) = ss.LengthUnitsStudy(data="pairs.json", train="pairs.json", models=model_folder, limit=9)._designs()
    expected = [ss.prompt_set(task, "pairs.json")["prompt"][9 + i] for i, task in enumerate(length_units.SUMMARY_TASKS)]
    assert design.tuned.pairs["prompt"].tolist() == expected


@pytest.fixture
def commands(cli, model_folder, monkeypatch):
    """The start of each study's command, to be run in a folder that holds only `pairs.json`. No model may load."""
    forbid_models(monkeypatch)
    write_pairs(20)
    return SimpleNamespace(
        word_count=["study", "word-count", "--base", model_folder, "--tuned", model_folder],
        length_units=["study", "length-units", "--data", "pairs.json", "--model", model_folder],
    )


def test_dry_runs_write_nothing(cli, commands):
    # The paper has 2 languages, 3 templates, 10 lengths and 20 repeats.
    assert "1200" in cli(*commands.word_count, "--size", "paper", "--dry-run").out
    assert "(fine-tuning)" in cli(*commands.length_units, "--size", "paper", "--limit", "10", "--dry-run").out
    assert [path.name for path in Path().iterdir()] == ["pairs.json"]


def test_each_half_of_length_units_generates_only_what_it_needs(cli, commands):
    zero_shot = cli(*commands.length_units, "--parts", "zero-shot", "--dry-run").out
    assert "tiny-4bit" in zero_shot and "tiny-lora" not in zero_shot
    study = ss.LengthUnitsStudy(data="pairs.json", models=commands.length_units[-1], limit=9, parts="fine-tuned")
    assert {job.model.name for job in study.jobs() if job.runs > 1} == {"tiny-lora"}
    assert {job.model.name for job in study.jobs()} == {"tiny", "tiny-lora"}
    cli(*commands.length_units, "--parts", "probes", fails="use one of: zero-shot, fine-tuned")


def test_mistakes_in_length_units_write_nothing(cli, commands, model_folder, tmp_path_factory):
    cli(*commands.length_units, fails="No sentence is left to fine-tune on")
    limited = [*commands.length_units, "--limit", "10"]
    cli(*limited, "--stories", "pairs.json", fails="InputSentence1")
    cli(*limited, "--model", model_folder, fails="same name")
    named_like_the_tuned = shutil.copytree(model_folder, tmp_path_factory.mktemp("m") / "tiny-lora")
    cli(*limited, "--model", named_like_the_tuned, fails="same name")
    cli(*limited, "--stories", STORIES, "--judge", "./absent", "--max-new-tokens", "1", fails="Cannot load")
    assert [path.name for path in Path().iterdir()] == ["pairs.json"]


def test_mistakes_in_word_count_write_nothing(cli, commands):
    cli(*commands.word_count, "--tuned", "./absent", fails="Cannot load the model")
    cli(*commands.word_count, "--max-words", "2", fails="give 3 or more")
    for count in ("--max-words", "--repeats", "--random-sets"):
        cli(*commands.word_count, count, 10**9, fails="give at most")
    cli(*commands.word_count, "--out", ".", fails="holds something else")
    assert [path.name for path in Path().iterdir()] == ["pairs.json"]


@pytest.mark.slow
@pytest.mark.parametrize(("correlation", "noise"), [(0, 1), (0.4, 3), (0.8, 1), (0.8, 3)])
def test_a_rank_correlation_of_noisy_means_is_covered(correlation, noise, monkeypatch):
    monkeypatch.setattr(word_count, "_RESAMPLES", 50)
    random, covered = np.random.default_rng(0), []
    for _ in range(100):
        means = random.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], 60).T
        tables = (pd.DataFrame(each + noise * random.normal(size=(20, 60))) for each in means)
        _, low, high = word_count._rank_correlation(*tables)
        covered.append(low <= stats.spearmanr(*means).statistic <= high)
    assert np.mean(covered) >= 0.9
