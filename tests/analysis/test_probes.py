"""Probes and directions, on planted data and against scikit-learn and plain torch."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
from analyze import plain_mlp, rows_of
from helpers import record
from mlp_gradients import autograd_epoch, random_ensemble
from planted import CLASS, CONSTANT, LINEAR, planted_run
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from synthetic import write_run

import stepstore as ss
from stepstore.analysis.probes.mlp_training import Member
from stepstore.store.format.layout import Tile
from stepstore.store.reading.run import reader_of


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return planted_run(tmp_path_factory.mktemp("planted") / "m/r")


@pytest.mark.parametrize("shape", [{}, {"offset": 1e4}, {"n_prompts": 5, "width": 200}])
@pytest.mark.parametrize("split", ["prompt", "row"])
def test_ridge_equals_scikit_learn(tmp_path, shape, split):
    run = planted_run(tmp_path / "m/r", **shape)
    result = ss.probe(run, split=split).compute()
    for layer in (0, 1):
        inputs, target, held_out = rows_of(run, "attn_out", layer, result["held_out"])
        inputs, cell = inputs.astype(float), result.sel(site="attn_out", layer=layer)
        fitted = make_pipeline(StandardScaler(), Ridge(float(cell["alpha"]))).fit(inputs[~held_out], target[~held_out])
        assert cell["r2"] == pytest.approx(fitted.score(inputs[held_out], target[held_out]), abs=1e-5)
    position = ((run["n_input"] + run["step"]).to_numpy()[run["token"].to_numpy() >= 0])[:, None]
    baseline = (
        LinearRegression().fit(position[~held_out], target[~held_out]).score(position[held_out], target[held_out])
    )
    assert result["r2_position"] == pytest.approx(baseline, abs=0.05) and result["r2_shuffled"].max() < 0.1


def test_the_penalty_ignores_held_out_rows(tmp_path):
    first = planted_run(tmp_path / "m/a")
    result, values = ss.probe(first).compute(), first["attn_out"].to_numpy()
    values[result["held_out"].to_numpy()] *= -3
    second = write_run(
        tmp_path / "m/b", first["n_steps"].to_numpy(), lambda _, p, s: values[p, s], width=12, layers=2, tile=Tile(9, 7)
    )
    assert (ss.probe(second)["alpha"].to_numpy() == result["alpha"].to_numpy()).all()


def test_a_prompts_repeats_stay_on_one_side(tmp_path):
    run = record(tmp_path, tiny.build(), repeats=4, temperature=1.0)
    sides = pd.Series(ss.probe(run)["held_out"].any("step")).groupby(run.table()["prompt_text"]).mean()
    assert set(sides) == {0, 1}


def test_targets_count_steps_left_words_and_positions(planted):
    reader = reader_of(planted.select([2]))
    n, rows = reader.table.n_steps[0], reader.rows()
    assert reader.table.values_at("remaining", rows).tolist() == [*range(n - 1, -1, -1)]
    assert reader.table.values_at("words_so_far", rows).tolist() == [*range(n)]
    assert reader.table.values_at("position", rows).tolist() == [*range(2, n + 2)]


def test_the_steps_left_are_probed_only_in_texts_that_ended(run):
    ended = run.where("finish_reason=eos")
    n_cut_off = len(run) - len(ended)
    with pytest.warns(UserWarning, match=f"{n_cut_off} of 21 texts were cut off"):
        options = ss.probe(run, target="remaining").attrs
    assert n_cut_off and (options["n_rows"], options["n_cut_off"]) == (ended["n_steps"].sum(), n_cut_off)
    with pytest.warns(UserWarning, match=f"{n_cut_off} of 21 texts were cut off"):
        ss.difference_of_means(run, site="mlp_out", layer=0, of="remaining<2", minus="remaining>4")


def test_lengths_under_different_limits_are_probed_together_only_on_request(run, model_folder, prompt_rows, tmp_path):
    short = record(tmp_path, model_folder, prompt_rows, max_new_tokens=9, run="short")
    with pytest.raises(ss.StepstoreError, match="the limit would decide"):
        ss.probe([run, short], target="remaining")
    assert ss.probe([run, short], target="remaining", allow_cut_off=True).sizes["run"] == 2


def test_a_name_with_two_meanings_is_refused_and_each_meaning_has_a_name(tmp_path):
    run = record(tmp_path, tiny.build(), [{"prompt": f"Item {i}", "step": i % 3} for i in range(12)])
    reader, place = reader_of(run), {"site": "mlp_out", "layer": 0}
    for name, choices in (("words", "words_so_far .* run_words"), ("step", "run_step .* col_step")):
        with pytest.raises(ss.StepstoreError, match=choices):
            ss.probe(run, target=name)
        with pytest.raises(ss.StepstoreError, match=choices):
            ss.difference_of_means(run, of=f"{name}>1", minus=f"{name}<1", **place)
    rows = reader.rows()
    assert (reader.table.values_at("run_words", rows) == run.table()["words"].to_numpy()[rows.prompt]).all()
    assert (reader.table.values_at("col_step", rows) == rows.prompt % 3).all()
    assert (reader.table.values_at("run_step", rows) == rows.step).all()
    fitted = ss.fit_probe(run, **place)
    assert fitted.target == "step"
    assert fitted.score(run) == pytest.approx(fitted.held_out_score, abs=1e-5)
    replace(fitted, target="words").save(tmp_path / "old.json")
    assert ss.Probe.load(tmp_path / "old.json").target == "words_so_far"


def test_steps_and_max_rows_limit_the_rows(planted):
    assert (
        ss.probe(planted, steps="1:3").attrs["n_rows"] == 140 and ss.probe(planted, max_rows=50).attrs["n_rows"] == 50
    )


def test_an_unusable_target_is_refused(planted):
    for target, message in (
        ("same", "is constant"),
        ("kind", "where a number is needed"),
        ("nope", "or step, remaining"),
    ):
        with pytest.raises(ss.StepstoreError, match=message):
            ss.probe(planted, target=target)


@pytest.mark.slow
def test_batched_mlps_agree_with_plain_torch(planted):
    result = ss.probe(planted, kind="mlp", layers=[1]).compute().squeeze()
    alone = plain_mlp(
        *(
            x[..., np.arange(12) != CONSTANT] if x.ndim == 2 else x
            for x in rows_of(planted, "attn_out", 1, result["held_out"])
        ),
        32,
        10,
    )
    assert result["r2"] > 0.95 and result["r2_shuffled"] < 0.1 and 0 < result["r2_se"] < 0.01
    assert result["r2"] == pytest.approx(alone, abs=0.01)


def test_written_out_gradients_train_like_autograd():
    members = [Member(0, 0, 0), Member(1, 0, 0), Member(1, 0, 1)]
    untrained, ours, theirs = (random_ensemble(2, 5, members, n_rows=200) for _ in range(3))
    ours.run_epoch(32)
    autograd_epoch(theirs, 32)
    for before, weight, expected in zip(untrained.weights, ours.weights, theirs.weights, strict=True):
        assert (weight - before).abs().mean() > 1e-3
        np.testing.assert_allclose(weight, expected.detach(), atol=1e-5)


def test_a_layer_too_large_for_memory_is_subsampled_with_a_warning(planted, monkeypatch):
    monkeypatch.setattr("stepstore.analysis.probes.samples.IN_MEMORY_BYTES", 100 * 4 * 12)
    with pytest.warns(UserWarning, match="using 100 at random"):
        assert ss.probe(planted, kind="mlp").attrs["n_rows"] == 100


def test_a_logistic_probe_finds_the_layer_that_holds_the_class(planted):
    accuracy = ss.probe(planted, target="kind", kind="logistic")["accuracy"].to_numpy()[0]
    assert accuracy[0] < 0.75 and accuracy[1] > 0.98


def test_a_scikit_learn_estimator_serves_as_a_probe(planted):
    assert ss.probe(planted, kind=DecisionTreeRegressor(random_state=0), layers=[1])["r2"].to_numpy() > 0.9


@pytest.mark.parametrize(("kind", "target"), [("ridge", "step"), ("mlp", "step"), ("logistic", "kind")])
def test_a_saved_probe_applies_to_another_run(planted, tmp_path, kind, target):
    ss.fit_probe(planted, site="attn_out", layer=-1, kind=kind, target=target).save(tmp_path / "p.json")
    probe, other = ss.Probe.load(tmp_path / "p.json"), planted_run(tmp_path / "m/r", seed=1, n_prompts=40)
    assert probe.held_out_score > 0.6 and probe.score(other) == pytest.approx(probe.held_out_score, abs=0.1)
    if kind != "mlp":
        assert np.abs(probe.direction().vector).argmax() == (LINEAR if kind == "ridge" else CLASS)
        assert probe.direction().vector @ probe.weights[0][0] == pytest.approx(1)


def test_a_difference_of_means_equals_xarrays(planted):
    values = planted["attn_out"].sel(layer=1)
    direction = ss.difference_of_means(planted, site="attn_out", layer=1, of=["step>=9", "kind=odd"], minus=["step<2"])
    np.testing.assert_allclose(
        direction.vector, values[1::2, 9:].mean(["prompt", "step"]) - values[:, :2].mean(["prompt", "step"]), atol=1e-5
    )


def test_probing_no_site_is_a_clear_error(run):
    with pytest.raises(ss.StepstoreError, match="No site is given"):
        ss.probe(run, sites=["none"])


def test_a_result_in_place_of_a_run_is_a_clear_error(run):
    with pytest.raises(ss.StepstoreError, match="A Dataset is given where a run is needed"):
        ss.probe(ss.dla(run))
