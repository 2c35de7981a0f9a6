"""Means and components over steps: the first position, and two sides that have read the same tokens."""

import warnings

import numpy as np
import pytest
import tiny
from helpers import QUIET, record
from sklearn.decomposition import PCA

import stepstore as ss

PLACE = {"site": "resid_post", "layer": 0}


def towering_model():
    model = tiny.build()
    model.get_input_embeddings().weight[tiny.START] *= 400
    return model


@pytest.fixture(scope="module")
def towering(tmp_path_factory):
    """A run whose first position dwarfs the others, and for each prompt the stream at its other positions."""
    model = towering_model()
    rows = [{"prompt": f"{text} {i}", "n": i} for i, text in enumerate(tiny.PROMPTS * 2)]
    run = record(tmp_path_factory.mktemp("towering"), model, rows, prompt_steps="all", max_new_tokens=1)
    stream = np.concatenate([run.prefill["resid_post"][:, :, 0], run["resid_post"][:, :, 0]], axis=1)
    return run, [each[~np.isnan(each[:, 0])][1:] for each in stream]


def test_the_first_position_can_be_left_out(towering):
    run, others = towering
    with warnings.catch_warnings(action="error"):
        found = ss.pca(run, steps="all-but-first", **PLACE)
        pooled = ss.pca(run, steps="prompt-but-first", pool="mean", **PLACE)
        direction = ss.difference_of_means(run, of="n<4", minus="n>=4", steps="all-but-first", **PLACE)
    np.testing.assert_allclose(found["explained"], PCA(2).fit(np.vstack(others)).explained_variance_ratio_, rtol=1e-4)
    np.testing.assert_allclose(pooled["mean"], np.mean([each.mean(0) for each in others], axis=0), atol=1e-4)
    np.testing.assert_allclose(
        direction.vector, np.vstack(others[:4]).mean(0) - np.vstack(others[4:]).mean(0), atol=1e-4
    )
    counts = ss.dla(run, steps="all-but-first")["logit"].count("step")
    assert counts.to_numpy().tolist() == list(map(len, others))


def test_a_first_position_that_dominates_is_named(towering):
    run, _ = towering
    for analyse in (
        lambda: ss.pca(run, steps="all", **PLACE),
        lambda: ss.probe(run, target="n", steps="prompt", pool="mean"),
        lambda: ss.difference_of_means(run, of="n<4", minus="n>=4", steps="all", **PLACE),
        lambda: ss.RowBatches(run, steps="all", **PLACE),
    ):
        with pytest.warns(UserWarning, match="first position .* 'prompt-but-first'"):
            analyse()
    with warnings.catch_warnings(action="error"):
        ss.pca(run, steps="all", site="mlp_out", layer=0)


def test_a_mean_ablation_can_leave_the_first_position_out_of_the_mean_and_the_edit(towering):
    run, others = towering
    options = {"model": towering_model(), "tokenizer": tiny.tokenizer(), "compute": QUIET}
    recording = ss.Recording(sites=["resid_post"], prompt_steps="all")
    with pytest.warns(UserWarning, match="first position"):
        ss.scan(run, site="resid_post", layers=[0], mean=True, **options)
    edit = ss.Mean(ss.Target(**PLACE), steps="all-but-first")
    edited = ss.intervene(run, edit, name="ablated", recording=recording, **options)
    n_before = len(others[0])
    stream, unedited = (each.prefill["resid_post"][0, -n_before:, 0].to_numpy() for each in (edited, run))
    np.testing.assert_allclose(stream[0], unedited[0], rtol=1e-5)
    np.testing.assert_allclose(stream[1:] - np.vstack(others).mean(0), 0, atol=1e-4)


def test_the_whole_prompt_is_refused_if_only_its_end_was_recorded(tmp_path):
    run = record(tmp_path, tiny.build(), prompt_steps=2, max_new_tokens=1)
    with pytest.raises(ss.StepstoreError, match="give the steps '-2:1'"):
        ss.pca(run, steps="prompt", pool="mean", **PLACE)


@pytest.mark.parametrize("precision", ["float", "bfloat16"])
def test_sides_that_have_read_the_same_tokens_are_refused(tmp_path, precision):
    rows = [{"prompt": text, "answer": f"({pick})", "pick": pick} for pick in "AB" for text in tiny.PROMPTS]
    run = record(tmp_path, getattr(tiny.build(), precision)(), rows, replay="answer")
    sides = {"of": "pick=A", "minus": "pick=B", **PLACE}
    for steps in (0, "0:2"):
        with pytest.raises(ss.StepstoreError, match=r"same tokens.* step 2 is the first"):
            ss.difference_of_means(run, steps=steps, **sides)
    values = run["resid_post"][:, 2, 0].to_numpy()
    found = ss.difference_of_means(run, steps=2, **sides).vector
    np.testing.assert_allclose(found, values[:7].mean(0) - values[7:].mean(0), atol=1e-5)
    with pytest.raises(ss.StepstoreError, match="same mean"):
        ss.difference_of_means(run, steps=3, **sides | {"site": "embed"})
