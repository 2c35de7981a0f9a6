"""A user's own study: what a workspace reuses, and what it refuses to reuse."""

import json
import runpy
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import tiny
import xarray as xr
from helpers import QUIET, texts

import stepstore as ss
from stepstore.extraction.model import loading
from stepstore.studies.recipes import word_count


@pytest.fixture
def job(model_folder):
    model = ss.StudyModel("tiny", ss.ModelSpec(model_folder), chat=False)
    prompts = pd.DataFrame({"prompt": tiny.PROMPTS})
    return ss.StudyJob(model, "main", prompts, ss.Decoding(max_new_tokens=6), ss.Recording(sites=["mlp_out"]))


def workspace(folder, *jobs):
    return ss.Workspace(folder, jobs, title="Mine", compute=QUIET)


def scaled(factor):
    return {"scaled": ss.Scale(ss.Target("mlp_out", 1), factor)}


def test_a_finished_sweep_is_reused_without_a_model(job, tmp_path, monkeypatch):
    work = workspace(tmp_path, job)
    first = work.sweep(job, work.extract(job), scaled(3))["scaled"]
    monkeypatch.setattr(loading, "load_module", lambda spec: pytest.fail("The model was loaded."))
    work = workspace(tmp_path, job)
    again = work.sweep(job, work.extract(job), scaled(3))["scaled"]
    spec = ss.EditSpec(site="mlp_out", layer=1, scale=3)
    assert work.sweep(job, work.extract(job), {"scaled": spec})["scaled"].path == first.path
    assert texts(again) == texts(first) and again.attrs["settings"]["sites"] == ["mlp_out"]


def test_a_sweep_with_other_edits_is_refused(job, tmp_path):
    work = workspace(tmp_path, job)
    work.sweep(job, work.extract(job), scaled(3))
    with pytest.raises(ss.StepstoreError, match="exists with other edits"):
        work.sweep(job, work.extract(job), scaled(4))


def test_a_job_that_was_not_listed_is_refused(job, tmp_path):
    work = workspace(tmp_path, job)
    work.extract(job)
    with pytest.raises(ss.StepstoreError, match="tiny/main is not one of"):
        work.extract(replace(job, prompts=job.prompts[:2]))


def test_two_jobs_of_one_name_are_refused(job, tmp_path):
    with pytest.raises(ss.StepstoreError, match="same model name and job name"):
        workspace(tmp_path, job, replace(job, prompts=job.prompts[:2]))


def test_a_jobs_hash_is_the_one_that_saved_studies_have(job, tmp_path, monkeypatch):
    monkeypatch.setattr("stepstore.studies.workspace.cost_of", list)  # The model below does not exist.
    workspace(tmp_path, replace(job, model=replace(job.model, spec=ss.ModelSpec("owner/name"))))
    assert json.loads((tmp_path / "study.json").read_text())["jobs"] == {
        "tiny/main": "d6b25952f51c57866908f7c6f21e9b865569debbd80655b2c4eef053d497fcb6"
    }


def test_a_study_resumes_if_only_the_spelling_of_greedy_decoding_changes(job, tmp_path):
    spelled_out = replace(job, decoding=replace(job.decoding, temperature=0.0))
    first = workspace(tmp_path, spelled_out).extract(spelled_out)
    assert workspace(tmp_path, job).extract(job).path == first.path
    with pytest.raises(ss.StepstoreError, match="another input for tiny/main"):
        workspace(tmp_path, replace(job, decoding=replace(job.decoding, temperature=1.0)))


def test_a_copy_of_a_recipe_works_outside_the_package(tmp_path, model_folder):
    copied = runpy.run_path(shutil.copy(word_count.__file__, tmp_path / "mine.py"))["WordCountStudy"]
    models = {"base": model_folder, "tuned": model_folder, "max_new_tokens": 8}
    pd.testing.assert_frame_equal(copied(**models).cost(), ss.WordCountStudy(**models).cost())


def test_one_jobs_run_is_not_taken_for_anothers(job, tmp_path):
    other = replace(job, name="other", prompts=job.prompts[:2])
    work = workspace(tmp_path, job, other)
    run = work.extract(job)
    work.sweep(job, run, scaled(3) | {"other": []})
    work = workspace(tmp_path, job, other)
    with pytest.raises(ss.StepstoreError, match="tiny/scaled belongs to the job tiny/main"):
        work.sweep(other, run, scaled(3))
    with pytest.raises(ss.StepstoreError, match="tiny/other belongs to the job tiny/main"):
        work.extract(other)


def test_an_edited_run_is_not_taken_for_an_extraction(job, tmp_path):
    other = replace(job, name="scaled")
    work = workspace(tmp_path, job, other)
    work.sweep(other, work.extract(job), scaled(3))
    with pytest.raises(ss.StepstoreError, match="exists with other edits"):
        work.extract(other)


def test_two_models_of_one_name_are_refused(job, tmp_path):
    halved = replace(job.model, spec=replace(job.model.spec, dtype="bfloat16"))
    with pytest.raises(ss.StepstoreError, match="both called 'tiny'"):
        workspace(tmp_path, job, replace(job, name="other", model=halved))
    with pytest.raises(ss.StepstoreError, match="both called 'tiny'"):
        workspace(tmp_path, job).model(halved)


def test_a_job_takes_prompts_and_a_model_as_extract_does(model_folder, tmp_path):
    (tmp_path / "prompts.txt").write_text("One\nTwo\n")
    model, short = ss.StudyModel("tiny", model_folder), ss.Decoding(max_new_tokens=2)
    jobs = (
        ss.StudyJob(model, "list", ["One", "Two"], short),
        ss.StudyJob(model, "file", tmp_path / "prompts.txt", short),
    )
    work = workspace(tmp_path / "study", *jobs)
    assert [work.extract(job).table()["prompt_text"].tolist() for job in jobs] == [["One", "Two"]] * 2


def test_a_result_of_another_function_is_computed_anew(run, tmp_path):
    work = workspace(tmp_path)
    assert [work.result("r", each, run).attrs["analysis"] for each in (ss.dla, ss.logit_lens)] == ["dla", "lens"]
    for layer in (0, 1):
        assert work.result("r", partial(ss.dla, layers=[layer]), run)["layer"] == [layer]


@pytest.mark.parametrize("kind", [np.array, pd.Series, pd.DataFrame, xr.DataArray])
def test_a_users_own_analysis_is_kept_until_any_value_of_an_option_changes(run, tmp_path, kind):
    work, calls, weights = workspace(tmp_path), [], np.zeros(2000)

    def total(runs, weights):
        calls.append(len(runs))
        return xr.Dataset({"total": np.sum(np.asarray(weights))})

    for middle in (0, 0, 5):
        weights[1000] = middle
        assert work.result("own", total, (run, run), weights=kind(weights))["total"] == middle
    assert calls == [2, 2]


def test_a_function_of_the_same_name_with_other_code_or_values_is_computed_anew(run, tmp_path):
    def times(factor):
        return lambda run: xr.Dataset({"n": factor * len(run)})

    functions = times(1), times(2), lambda run: xr.Dataset({"n": -len(run)})
    assert [workspace(tmp_path).result("r", each, run)["n"] for each in functions] == [21, 42, -21]


def test_a_model_that_was_trained_anew_in_place_is_refused(job, tmp_path):
    job = replace(job, model=replace(job.model, spec=ss.ModelSpec(tiny.save(tmp_path / "model"))))
    workspace(tmp_path / "study", job).extract(job)
    tiny.save(tmp_path / "model")
    workspace(tmp_path / "study", job)
    tiny.save(tmp_path / "model", seed=1)
    with pytest.raises(ss.StepstoreError, match="another model as tiny"):
        workspace(tmp_path / "study", job)
