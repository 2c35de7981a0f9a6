"""Folds, pooling, classes, baselines, transfer and the gain over position and token, against scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
from planted import CLASS, planted_run
from sklearn import metrics
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from synthetic import write_run

import stepstore as ss
from stepstore.analysis.probes import held_out, ridge, samples
from stepstore.store.format.layout import Tile

LAYER_1 = {"site": "attn_out", "layer": 1}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return planted_run(tmp_path_factory.mktemp("planted") / "m/r", offset=50.0)


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """A run with three overlapping classes of unequal size in layer 1, and a column of random labels."""
    random = np.random.default_rng(0)
    label, centres = random.choice(3, 240, p=[0.6, 0.3, 0.1]), random.normal(size=(3, 6))
    own = random.normal(size=(240, 2, 6)) + np.stack([0 * centres, centres], axis=1)[label]
    columns = {"three": np.array(list("abc"), object)[label], "two": label > 0, "coin": random.integers(2, size=240)}

    def values(_, prompt, step):
        return own[prompt] + random.normal(size=(len(step), 2, 6))

    path = tmp_path_factory.mktemp("labelled") / "m/r"
    return write_run(path, random.integers(2, 9, 240), values, width=6, layers=2, columns=columns, tile=Tile(9, 3))


def rows_of(run, layer=1):
    """Return the values of a layer at all steps, with their prompts and steps."""
    prompt, step = np.nonzero(run["token"].to_numpy() >= 0)
    return run["attn_out"].sel(layer=layer).to_numpy()[prompt, step].astype(float), prompt, step


def standardised(estimator):
    return make_pipeline(StandardScaler(), estimator)


@pytest.mark.parametrize("folds", [2, 5])
@pytest.mark.parametrize("limit", ["none", "memory", "width"])
def test_cross_validated_ridge_equals_scikit_learn(planted, monkeypatch, folds, limit):
    monkeypatch.setattr(held_out, "IN_MEMORY_BYTES", 100 if limit == "memory" else 1 << 28)
    monkeypatch.setattr(ridge, "_WIDEST", 4 if limit == "width" else 100)
    result, (values, prompt, step) = ss.probe(planted, folds=folds).compute(), rows_of(planted)
    cell, fold = result.sel(LAYER_1), result["fold"].to_numpy()[prompt, step]
    estimator = standardised(Ridge(cell["alpha"].item()))
    expected = metrics.r2_score(step, cross_val_predict(estimator, values, step, cv=PredefinedSplit(fold)))
    assert cell["r2"] == pytest.approx(expected, abs=1e-5) and 0.6 < cell["r2_low"] < expected < cell["r2_high"]
    assert len(set(zip(prompt, fold, strict=True))) == len(planted) and set(fold) == set(range(folds))
    assert result["r2"].sel(layer=0) < 0.02 and result["r2_shuffled"].max() < 0.02
    kept = ss.fit_probe(planted, **LAYER_1, folds=folds)
    np.testing.assert_allclose(kept(values)[:, 0], estimator.fit(values, step).predict(values), atol=1e-2)
    assert kept.held_out_interval == pytest.approx([cell["r2_low"].item(), cell["r2_high"].item()])


def test_folds_and_unit_rankings_read_each_chunk_once(planted, reads):
    def bytes_read(job):
        reads.clear()
        job()
        return sum(size for path, size in reads if "attn_out" in path)

    once = bytes_read(lambda: list(ss.RowBatches(planted, site="attn_out", layer=1)))
    assert 0 < bytes_read(lambda: ss.probe(planted, layers=[1], folds=5).compute()) <= once
    assert 0 < bytes_read(lambda: ss.units(planted, **LAYER_1).compute()) <= once


@pytest.mark.parametrize("pool", ["last", "mean", "max"])
@pytest.mark.parametrize(("kind", "target"), [("logistic", "three"), ("mass-mean", "three"), ("mass-mean", "two")])
def test_pooled_probes_of_classes_equal_scikit_learn(labelled, kind, target, pool):
    result = ss.probe(labelled, kind=kind, target=target, pool=pool, folds=4, steps="1:6").compute()
    steps = [each[~np.isnan(each[:, 0])] for each in labelled["attn_out"].sel(layer=1)[:, 1:6].to_numpy().astype(float)]
    values = np.array([{"last": each[-1], "mean": each.mean(axis=0), "max": each.max(axis=0)}[pool] for each in steps])
    truth = np.unique(labelled.table()[target], return_inverse=True)[1]
    split = PredefinedSplit(result["fold"].max("step").to_numpy())
    estimator = standardised(LogisticRegression()) if kind == "logistic" else NearestCentroid()
    predicted, cell = cross_val_predict(estimator, values, truth, cv=split), result.sel(LAYER_1)
    assert cell["accuracy"] == pytest.approx(metrics.accuracy_score(truth, predicted))
    assert cell["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(truth, predicted))
    if kind == "logistic":
        chances = cross_val_predict(estimator, values, truth, cv=split, method="predict_proba")
        assert cell["auroc"] == pytest.approx(metrics.roc_auc_score(truth, chances, multi_class="ovr"), abs=1e-3)
    assert cell["auroc_low"] > 0.7 and result.attrs["n_rows"] == 240


def test_a_mass_mean_probe_is_the_difference_of_means(labelled, tmp_path):
    ss.fit_probe(labelled, **LAYER_1, kind="mass-mean", target="two", pool="mean", folds=3).save(tmp_path / "p.json")
    probe, values = ss.Probe.load(tmp_path / "p.json"), labelled["attn_out"].sel(layer=1).mean("step").to_numpy()
    is_second = labelled.table()["two"].to_numpy()
    apart = values[is_second].mean(axis=0) - values[~is_second].mean(axis=0)
    np.testing.assert_allclose(probe.direction().vector, apart, atol=1e-5)
    assert (
        probe.predict(labelled).to_numpy().tolist() == NearestCentroid().fit(values, is_second).predict(values).tolist()
    )
    single = ss.probe(labelled, kind="mass-mean", target="two", pool="mean").sel(LAYER_1).compute()
    tested = single["held_out"].any("step").to_numpy()
    apart = values[is_second & ~tested].mean(axis=0) - values[~is_second & ~tested].mean(axis=0)
    assert single["auroc"] == pytest.approx(metrics.roc_auc_score(is_second[tested], values[tested] @ apart))


@pytest.mark.parametrize("kind", ["logistic", "mass-mean"])
def test_random_labels_are_at_chance(labelled, kind):
    result = ss.probe(labelled, kind=kind, target="coin", folds=5).compute()
    for metric in ("balanced_accuracy", "auroc"):
        assert (result[f"{metric}_low"] < 0.5).all() and (abs(result[metric] - 0.5) < 0.1).all()


def test_a_sampled_probe_says_so(labelled, monkeypatch):
    monkeypatch.setattr(samples, "IN_MEMORY_BYTES", 4 * 6 * 500)
    with pytest.warns(UserWarning, match="using 500 at random"):
        options = ss.probe(labelled, kind="logistic", target="two").attrs
    assert (options["n_rows"], options["sampled_from"]) == (500, labelled["n_steps"].sum())
    assert "sampled_from" not in ss.probe(labelled, kind="mass-mean", target="two").attrs


def test_transfer_scores_every_layer_on_another_run(planted, tmp_path):
    other = planted_run(tmp_path / "m/other", seed=1, offset=50.5)
    with pytest.warns(UserWarning, match="trained on 56 of these 70 prompts"):
        result = ss.probe(planted, transfer=other, baseline="kind").compute()
    for layer in (0, 1):
        (values, prompt, step), (theirs, their_prompt, truth) = rows_of(planted, layer), rows_of(other, layer)
        cell, trained = result.sel(site="attn_out", layer=layer), ~result["held_out"].to_numpy()[prompt, step]
        fitted = standardised(Ridge(cell["alpha"].item())).fit(values[trained], step[trained])
        is_new = ~np.isin(their_prompt, prompt[trained])
        assert cell["r2_transfer"] == pytest.approx(fitted.score(theirs[is_new], truth[is_new]), abs=1e-5)
    of_all = ss.probe(planted, transfer=other, layers=[1], allow_trained=True)["r2_transfer"]
    assert of_all.compute().item() == pytest.approx(fitted.score(theirs, truth), abs=1e-5)
    with pytest.raises(ss.StepstoreError, match=r"trained on 70 of these 70 .* `allow_trained=True`"):
        ss.probe(planted, transfer=other, folds=3)
    assert result["r2_baseline_transfer"] < 0.02 and result["r2_position_transfer"] > 0.8
    assert ss.plot_probe(result).axes
    with pytest.raises(ss.StepstoreError, match=r"takes 12 units and .* has 14"):
        ss.probe(planted, transfer=planted_run(tmp_path / "n/wide", width=14))


def test_a_baseline_sees_only_its_columns(labelled):
    options = {"kind": "logistic", "target": "two", "pool": "last", "layers": [0], "folds": 3}
    assert ss.probe(labelled, baseline=["coin", "three"], **options)["accuracy_baseline"] == 1
    assert abs(ss.probe(labelled, baseline="coin", **options)["auroc_baseline"] - 0.5) < 0.12


def test_only_a_layer_that_knows_more_than_position_and_token_gains(tmp_path, monkeypatch):
    import synthetic

    # The token at each step tells whether the step is late, and the prompts' lengths blur the position.
    random, ending = np.random.default_rng(0), synthetic._ending
    n_steps = random.integers(6, 12, 400)
    monkeypatch.setattr(synthetic, "_ending", lambda p, n, v: ending(p, n, v) | {"token": 2 + (np.arange(n) >= 4)})

    def values(_, prompt, step):
        known = np.column_stack([prompt % 7 + step, step >= 5, step == 0])
        layers = np.stack([known, known + np.outer(step, [0, 0, 5])], axis=1)
        return layers + 0.01 * random.normal(size=layers.shape)

    run = write_run(tmp_path / "m/r", n_steps, values, width=3, layers=2)
    result = ss.probe(run, folds=5).sel(site="attn_out").compute()
    known, _, step = rows_of(run, 0)
    assert result["r2_position_token"] == pytest.approx(Ridge().fit(known, step).score(known, step), abs=0.02)
    assert result["r2_position_token"] > result["r2_position"] + 0.1 and abs(result["r2_gain"][0]) < 0.005
    assert result["r2_gain"][1] == pytest.approx(1 - result["r2_position_token"].item(), abs=0.005)
    assert 0.08 < result["r2_gain_low"][1] < result["r2_gain"][1] < result["r2_gain_high"][1]


def test_units_of_several_sites_and_layers_are_ranked_together(planted):
    run = planted.derive("pair", lambda x: x[:, [0, CLASS]] * [1, -1], **LAYER_1)
    ranking = ss.units(run, site=["attn_out", "pair"]).compute()
    alone = ss.units(planted, **LAYER_1).compute()
    np.testing.assert_allclose(ranking["r2"].sel(LAYER_1), alone["r2"][0])
    table = ss.to_table(ranking)
    assert table["rank"].tolist() == list(range(1, 27)) and table["r2"].is_monotonic_decreasing


@pytest.mark.parametrize("pool", [None, "mean"])
def test_pca_equals_scikit_learn(planted, pool, monkeypatch):
    monkeypatch.setattr("stepstore.reducing.loop.BATCH_BYTES", 2000)
    result, (values, prompt, step) = ss.pca(planted, **LAYER_1, components=3, pool=pool).compute(), rows_of(planted)
    values = planted["attn_out"].sel(layer=1).mean("step").to_numpy().astype(float) if pool else values
    fitted, found = PCA(3).fit(values), result["value"].to_numpy()
    np.testing.assert_allclose(result["explained"], fitted.explained_variance_ratio_, atol=1e-5)
    np.testing.assert_allclose(found if pool else found[prompt, step], fitted.transform(values), atol=1e-3)
    points = ss.plot_pca(result, planted, color="kind").axes[0].collections[0].get_offsets()
    np.testing.assert_allclose(np.sort(points[:, 0]), np.sort(fitted.transform(values)[:, 0]), atol=1e-3)


@pytest.mark.parametrize("suffix", ["csv", "zarr", "h5"])
@pytest.mark.slow
def test_the_commands_write_their_results(labelled, cli, tmp_path, suffix):
    place = labelled.path, "--site", "attn_out", "--layer", 1
    options = "--kind", "mass-mean", "--target", "three", "--folds", 3, "--pool", "max", "--baseline", "coin"
    assert "auroc" in cli("probe", labelled.path, *options).out
    cli("probe", labelled.path, *options, "--out", f"p.{suffix}")
    cli("pca", *place, "--plot", "pca.png", "--color", "three", "--out", f"c.{suffix}")
    cli("active", *place, "--out", "active.csv")
    if suffix == "csv":
        assert "balanced_accuracy_low" in (tmp_path / "p.csv").read_text().splitlines()[0]
        assert len((tmp_path / "c.csv").read_text().splitlines()) == 1 + 2 * labelled["n_steps"].sum()
    else:
        assert ss.plot_probe(ss.open_result(f"p.{suffix}"), metric="auroc").axes
        assert ss.plot_pca(ss.open_result(f"c.{suffix}"), labelled).axes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "give 2 to 70"),
        ({"folds": 71}, "give 2 to 70"),
        ({"pool": "sum"}, "last, mean, max"),
        ({"baseline": "knid"}, "kind"),
    ],
)
def test_wrong_options_are_refused(planted, options, message):
    with pytest.raises(ss.StepstoreError, match=message):
        ss.probe(planted, **options)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_layer_gains_at_least_what_it_scores_above_the_control(tmp_path, seed):
    random = np.random.default_rng(seed)

    def values(_, prompt, step):
        return random.normal(size=(len(step), 1, 64)) + np.outer(step, np.arange(64) < 2)[:, None]

    result = ss.probe(write_run(tmp_path / "m/r", [30] * 60, values, width=64), folds=5, seed=seed).compute()
    assert result["r2_gain"] > result["r2"] - result["r2_position_token"] - 0.001 > 0.02


def test_probes_that_would_mislead_are_refused_and_a_baseline_keeps_its_digits(tmp_path):
    columns = {"i": np.arange(20), "time": 1.7e9 + np.arange(20), "odd": np.arange(20) % 2}
    run = write_run(tmp_path / "m/r", [2] * 20, lambda _, p, s: np.c_[p, s][:, None], width=2, columns=columns)
    assert ss.probe(run, target="i", baseline="time")["r2_baseline"] > 0.99
    with pytest.raises(ss.StepstoreError, match="only one class"):
        ss.probe(run, target="odd", kind="logistic", folds=20)
    ours, theirs = (run.derive("f", fn, site="attn_out") for fn in (np.abs, np.negative))
    with pytest.raises(ss.StepstoreError, match="another function"):
        ss.probe(ours, sites=["f"], transfer=theirs, allow_trained=True)
    ss.fit_probe(ours, site="f").save(tmp_path / "probe.json")
    fitted = ss.Probe.load(tmp_path / "probe.json")
    assert fitted.predict(run.derive("f", np.abs, site="attn_out")).notnull().any()
    with pytest.raises(ss.StepstoreError, match="another function"):
        fitted.predict(theirs)
    with pytest.raises(ss.StepstoreError, match="another model"):
        run.derive("along", ss.Direction("attn_out", 0, [1, 0], "other"))


@pytest.mark.parametrize("folds", [None, 3])
def test_a_class_of_one_prompt_is_left_out(tmp_path, folds):
    columns = {"label": np.array([*"ab" * 12, "lone"], object), "is_lone": np.arange(25) == 24}
    columns["spelt"] = np.array([*"xy" * 12, "x"], object)
    run = write_run(tmp_path / "m/r", [2] * 25, lambda _, p, s: np.c_[p % 2, s][:, None], width=2, columns=columns)
    options = {"site": "attn_out", "kind": "mass-mean", "folds": folds}
    with pytest.warns(UserWarning, match="left out: 'lone'"):
        fitted = ss.fit_probe(run, target="label", **options)
    assert (fitted.classes, fitted.held_out_score) == (["a", "b"], 1)
    with pytest.raises(ss.StepstoreError, match="fewer than two classes"):
        ss.fit_probe(run, target="is_lone", **options)
    with pytest.raises(ss.StepstoreError, match="has only others"):
        replace(fitted, target="spelt").score(run, allow_trained=True)
