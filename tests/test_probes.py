"""Probes and unit rankings, on planted data and against scikit-learn and plain torch."""

import numpy as np
import pandas as pd
import pytest
import tiny
from analyze import plain_mlp, rows_of
from helpers import record
from mlp_gradients import autograd_epoch, random_ensemble
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from synthetic import write_run

import stepstore as ss
from stepstore.analysis.probes.mlp_training import Member
from stepstore.analysis.probes.samples import row_values
from stepstore.store.format.layout import Tile
from stepstore.store.reading.run import reader_of

LINEAR, U_SHAPED, CONSTANT, CLASS = 3, 7, 5, 9


def planted_run(path, seed=0, n_prompts=70, offset=0.0, width=12):
    """Layer 1 has the planted units, and layer 0 only noise."""
    random = np.random.default_rng(seed)

    def values(_, prompt, step):
        units = random.normal(size=(len(step), 2, width))
        units[:, 1, LINEAR] += step / 4
        units[:, 1, U_SHAPED] = random.choice([-1, 1], len(step)) * (step + 1) + units[:, 1, U_SHAPED]
        units[:, 1, CLASS] += 6 * (prompt % 2)
        units[:, :, CONSTANT] = 0.1
        return units + offset

    columns = {"kind": np.array(["even", "odd"], object)[np.arange(n_prompts) % 2], "same": np.ones(n_prompts)}
    return write_run(
        path, random.integers(4, 30, n_prompts), values, width=width, layers=2, columns=columns, tile=Tile(9, 7)
    )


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


def test_targets(planted, run):
    reader = reader_of(planted.select([2]))
    n, rows = reader.n_steps[0], reader.rows()
    assert row_values(reader, rows, "remaining").tolist() == [*range(n - 1, -1, -1)]
    assert row_values(reader, rows, "words").tolist() == [*range(n)]
    assert row_values(reader, rows, "position").tolist() == [*range(2, n + 2)]
    ended = run.where("finish_reason=eos")
    assert len(ended) < len(run) and ss.probe(run, target="remaining").attrs["n_rows"] == ended["n_steps"].sum()
    assert (
        ss.probe(planted, steps="1:3").attrs["n_rows"] == 140 and ss.probe(planted, max_rows=50).attrs["n_rows"] == 50
    )
    for target, message in (
        ("same", "is constant"),
        ("kind", "where a number is needed"),
        ("nope", "or step, remaining"),
    ):
        with pytest.raises(ss.StepstoreError, match=message):
            ss.probe(planted, target=target)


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


def test_a_layer_too_large_for_memory_is_subsampled_aloud(planted, monkeypatch):
    monkeypatch.setattr("stepstore.analysis.probes.samples.IN_MEMORY_BYTES", 100 * 4 * 12)
    with pytest.warns(UserWarning, match="using 100 at random"):
        assert ss.probe(planted, kind="mlp").attrs["n_rows"] == 100


def test_classes_and_estimators(planted):
    accuracy = ss.probe(planted, target="kind", kind="logistic")["accuracy"].to_numpy()[0]
    assert accuracy[0] < 0.75 and accuracy[1] > 0.98
    assert ss.probe(planted, kind=DecisionTreeRegressor(random_state=0), layers=[1])["r2"].to_numpy() > 0.9


@pytest.mark.parametrize(("kind", "target"), [("ridge", "step"), ("mlp", "step"), ("logistic", "kind")])
def test_a_saved_probe_applies_to_another_run(planted, tmp_path, kind, target):
    ss.fit_probe(planted, site="attn_out", layer=-1, kind=kind, target=target).save(tmp_path / "p.json")
    probe, other = ss.Probe.load(tmp_path / "p.json"), planted_run(tmp_path / "m/r", seed=1, n_prompts=40)
    assert probe.held_out_score > 0.6 and probe.score(other) == pytest.approx(probe.held_out_score, abs=0.1)
    if kind != "mlp":
        assert np.abs(probe.direction().vector).argmax() == (LINEAR if kind == "ridge" else CLASS)
        assert probe.direction().vector @ probe.weights[0][0] == pytest.approx(1)


@pytest.mark.parametrize("kind", ["binned", "mlp"])
def test_planted_units_come_first(planted, kind):
    table = ss.to_table(ss.units(planted, site="attn_out", kind=kind))
    assert table[["layer", "unit", "rank", "rank_low", "rank_high"]][:2].to_numpy().tolist() == [
        [1, U_SHAPED, 1, 1, 1],
        [1, LINEAR, 2, 2, 2],
    ]
    assert table["r2"][2:].max() < 0.1 and table.query(f"unit == {CONSTANT}")["r2"].abs().max() < 0.05
    assert (table["rank_high"] - table["rank_low"])[2:].mean() > 3 and sorted(table["rank"]) == [*range(1, 25)]


def test_binned_scores_equal_a_plain_cross_validation(tmp_path):
    run = planted_run(tmp_path / "m/r", n_prompts=18)  # few enough that each prompt is a fold
    frame = run["attn_out"].sel(layer=1, unit=LINEAR).to_series().dropna().rename("x").reset_index()
    edges = np.sort(frame["x"])[len(frame) * np.arange(1, 32) // 32]
    frame["bin"], error, total = np.searchsorted(edges, frame["x"]), 0, 0
    for prompt, own in frame.groupby("prompt"):
        rest = frame[frame["prompt"] != prompt]
        error += (
            (own["step"] - own["bin"].map(rest.groupby("bin")["step"].mean()).fillna(rest["step"].mean())) ** 2
        ).sum()
        total += ((own["step"] - rest["step"].mean()) ** 2).sum()
    assert ss.units(run, site="attn_out", layer=1)["r2"].to_numpy()[0, LINEAR] == pytest.approx(1 - error / total)


def test_using_rankings(planted, tmp_path):
    ranking = ss.units(planted, site="attn_out", layer=1).compute()
    assert ranking["top30_mean"].item() == pytest.approx(ranking["r2"].mean().item())
    for name in ("u.csv", "u.parquet", "u.zarr", "u.h5"):
        ss.save(ranking, tmp_path / name)
        assert ss.top_units(tmp_path / name, 2) == [ss.Target("attn_out", 1, (U_SHAPED, LINEAR), None, "synthetic")]
    assert ss.top_units(ranking, 1, pick="smallest")[0].units == (ranking["r2"].argmin("unit").item(),)
    assert not {LINEAR, U_SHAPED} & set(ss.top_units(ranking, 6, pick="random")[0].units)
    assert ss.overlap(ranking, ss.units(planted_run(tmp_path / "m/r", seed=1), site="attn_out"), 2) == 1
    top = ss.most_active(planted, site="attn_out", layer=1, unit=U_SHAPED, k=1).iloc[0]
    assert (
        abs(top["value"]) == abs(planted["attn_out"][..., 1, U_SHAPED]).max() and top["text"].count("w") >= top["step"]
    )


def test_a_difference_of_means(planted):
    values = planted["attn_out"].sel(layer=1)
    direction = ss.difference_of_means(planted, site="attn_out", layer=1, of=["step>=9", "kind=odd"], minus=["step<2"])
    np.testing.assert_allclose(
        direction.vector, values[1::2, 9:].mean(["prompt", "step"]) - values[:, :2].mean(["prompt", "step"]), atol=1e-5
    )
