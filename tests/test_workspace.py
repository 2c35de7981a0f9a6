"""A user's own study: what a workspace reuses, and what it refuses to reuse."""

import json
import runpy
import shutil
from dataclasses import replace

import pandas as pd
import pytest
import tiny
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


def test_a_jobs_hash_is_that_of_release_1(job, tmp_path, monkeypatch):
    monkeypatch.setattr("stepstore.studies.workspace.cost_of", list)  # The model below does not exist.
    workspace(tmp_path, replace(job, model=replace(job.model, spec=ss.ModelSpec("owner/name"))))
    assert json.loads((tmp_path / "study.json").read_text())["jobs"] == {
        "tiny/main": "d6b25952f51c57866908f7c6f21e9b865569debbd80655b2c4eef053d497fcb6"
    }


def test_a_copy_of_a_recipe_works_outside_the_package(tmp_path, model_folder):
    copied = runpy.run_path(shutil.copy(word_count.__file__, tmp_path / "mine.py"))["WordCountStudy"]
    models = {"base": model_folder, "tuned": model_folder, "max_new_tokens": 8}
    pd.testing.assert_frame_equal(copied(**models).cost(), ss.WordCountStudy(**models).cost())
