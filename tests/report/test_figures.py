"""Figures draw the numbers of their results, and runs and figures show themselves in a notebook."""

import numpy as np
import pandas as pd
import pytest
import tiny
import xarray as xr
from helpers import QUIET, record
from matplotlib.cbook import boxplot_stats
from planted import LINEAR, U_SHAPED, planted_run

import stepstore as ss

WORDS = [1, 2, 2, 3, 3, 4, 30]


@pytest.fixture(scope="module")
def lengths(tmp_path_factory):
    rows = [
        {"prompt": f"<b>Hi {i}", "said": " a" * (count + n), "n": n, "kind": "x"}
        for n in (2, 5)
        for i, count in enumerate(WORDS)
    ]
    return record(tmp_path_factory.mktemp("lengths"), tiny.build(), rows, replay="said", max_new_tokens=40)


def test_plot_mae_draws_the_mean_and_interval_without_a_box_plots_outliers(lengths):
    kept = [count for count in WORDS if count not in boxplot_stats(np.array(WORDS))[0]["fliers"]]
    result = ss.length_error(lengths, target="n", by=["kind", "n"], outliers=False)
    margin = 2.570582 * np.std(kept, ddof=1) / len(kept) ** 0.5
    assert len(kept) == 6 and result["count"].to_numpy().tolist() == [[6, 6]]
    (ax,) = ss.plot_mae(result, across="n", lines="kind").axes
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[2, np.mean(kept)], [5, np.mean(kept)]])
    top = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx(float(result["mae_high"].max())) and top >= np.mean(kept) + margin  # That is Student's.


def test_plot_length_errors_draws_the_quartiles(lengths):
    (ax,) = ss.plot_length_errors({"all": lengths, "long": lengths.where("n=5")}, target="n").axes
    boxes = [box.get_path().vertices[:, 1] for box in ax.patches]
    drawn = [(box.min(), box.max()) for box in boxes if np.isfinite(box).all()]
    assert drawn == [tuple(np.percentile(WORDS, [25, 75]))] * 3 and ax.get_xlabel() and ax.get_ylabel()


def test_plot_changes_draws_the_change_inside_its_interval(own_run):
    edited = ss.intervene(own_run, ss.Zero(ss.Target("attn_out", 0)), name="zero", compute=QUIET)
    (ax,) = ss.plot_changes(ss.evaluate([edited], baseline=own_run)).axes
    change = edited.table()["words"].mean() - own_run.table()["words"].mean()
    low, high = ax.collections[0].get_segments()[0][:, 0]
    assert low < change < high and ax.lines[0].get_xdata() == pytest.approx(change)


def test_plot_changes_needs_a_baseline(run):
    with pytest.raises(ss.StepstoreError, match="baseline"):
        ss.plot_changes(ss.evaluate(run))


def assert_line(line, x, y):
    np.testing.assert_allclose(line.get_xydata(), np.column_stack([x, y]), atol=1e-5)


def assert_band(band, x, low, high):
    corners = pd.DataFrame(band.get_paths()[0].vertices, columns=["x", "y"])
    edges = corners.groupby("x")["y"].agg(["min", "max"]).reset_index()
    np.testing.assert_allclose(edges, np.column_stack([x, low, high]), atol=1e-5)


def lines_by_label(ax):
    return {line.get_label(): line for line in ax.lines}


@pytest.mark.parametrize("metric", ["r2", "accuracy"])
def test_plot_probe_draws_each_sites_scores_and_both_baselines_for_each_run(metric):
    random, layers, sites = np.random.default_rng(0), [0, 2, 5], ["attn_out", "mlp_out"]
    scores, shuffled, errors = random.uniform(size=(3, 2, 2, 3))
    position, dims = random.uniform(size=2), ("run", "site", "layer")
    result = xr.Dataset(
        {metric: (dims, scores), f"{metric}_shuffled": (dims, shuffled), f"{metric}_position": ("run", position)},
        {"run": ["a", "b"], "site": sites, "layer": layers},
        {"kind": "mlp", "target": "step", "split": "prompt"},
    )
    if metric == "r2":
        result["r2_se"] = (dims, errors)
    axes = ss.plot_probe(result).axes
    assert [ax.get_title() for ax in axes] == ["a", "b"]
    for panel, ax in enumerate(axes):
        lines = lines_by_label(ax)
        for row, site in enumerate(sites):
            score, error = scores[panel, row], errors[panel, row] * (metric == "r2")
            assert_line(lines[site], layers, score)
            assert_band(ax.collections[row], layers, score - error, score + error)
        assert_line(lines["shuffled labels"], layers, shuffled[panel].max(axis=0))
        np.testing.assert_allclose(lines["position alone"].get_ydata(), position[panel])


@pytest.fixture(scope="module")
def each_prompt(run):
    """The CWA of every prompt: by layer and head for attention, and by layer for the MLP."""
    return ss.cwa(run, target="n", heads=True, allow_cut_off=True).compute()


def test_plot_cwa_averages_the_prompts_and_sums_the_heads(each_prompt):
    attention, mlp = ss.plot_cwa(each_prompt).axes
    assert (attention.get_title(), mlp.get_title()) == ("attention", "MLP")
    assert_line(attention.lines[0], [0, 1], each_prompt["attn"].to_numpy().sum(axis=2).mean(axis=0))
    assert_line(mlp.lines[0], [0, 1], each_prompt["mlp"].to_numpy().mean(axis=0))


def test_plot_cwa_draws_a_line_and_an_interval_for_each_category(run, each_prompt):
    result, n = ss.cwa(run, target="n", by="n", allow_cut_off=True).compute(), run.table()["n"].to_numpy()
    by_layer = {"attn": each_prompt["attn"].to_numpy().sum(axis=2), "mlp": each_prompt["mlp"].to_numpy()}
    for ax, (name, values) in zip(ss.plot_cwa(result).axes, by_layer.items(), strict=True):
        for band, category in zip(ax.collections, (1, 2, 3), strict=True):
            assert_line(lines_by_label(ax)[f"n {category}"], [0, 1], values[n == category].mean(axis=0))
            assert_band(band, [0, 1], *(result[f"{name}_{end}"].sel(n=category) for end in ("low", "high")))


def assert_map(ax, expected, columns):
    """The map has a row for each layer from the bottom up, and its colours are centred on zero."""
    (image,), expected = ax.images, np.asarray(expected)
    np.testing.assert_allclose(image.get_array(), expected, atol=1e-5)
    np.testing.assert_allclose(image.get_clim(), np.abs(expected).max() * np.array([-1, 1]), atol=1e-5)
    assert [label.get_text() for label in ax.get_xticklabels()] == list(map(str, columns))
    assert [label.get_text() for label in ax.get_yticklabels()] == ["0", "1"] and image.origin == "lower"


def test_plot_cwa_map_draws_the_mean_of_each_layer_and_head(each_prompt):
    ax, _colour_bar = ss.plot_cwa_map(each_prompt).axes
    assert_map(ax, each_prompt["attn"].to_numpy().mean(axis=0), range(4))


def test_plot_cwa_map_draws_the_mean_of_each_layer_and_category(run, each_prompt):
    result = ss.cwa(run, target="n", by="n", allow_cut_off=True)
    panels = {ax.get_title(): ax for ax in ss.plot_cwa_map(result, across="n").axes}
    by_layer = {"attention": each_prompt["attn"].to_numpy().sum(axis=2), "MLP": each_prompt["mlp"].to_numpy()}
    for title, values in by_layer.items():
        assert_map(panels[title], pd.DataFrame(values).groupby(run.table()["n"].to_numpy()).mean().T, [1, 2, 3])


def test_plot_units_draws_the_best_units_means_and_middle_80_percent_by_step(tmp_path):
    run = planted_run(tmp_path / "m/r")
    ranking = ss.units(run, site="attn_out").compute()
    for ax, unit in zip(ss.plot_units(ranking, run, k=2).axes, (U_SHAPED, LINEAR), strict=True):
        values = run["attn_out"].to_numpy()[:, :, 1, unit]
        steps = np.arange(values.shape[1])
        assert ax.get_title().startswith(f"layer 1, unit {unit}\nR² {ranking['r2'].to_numpy()[1, unit]:.2f}")
        assert_line(ax.lines[0], steps, np.nanmean(values, axis=0))
        assert_band(ax.collections[0], steps, *np.nanquantile(values, [0.1, 0.9], axis=0))


@pytest.fixture(scope="module")
def swept(run, tmp_path_factory):
    """The figure of a sweep, and the mean and standard error of each run's words and length errors."""
    # The factors are out of order, because a line must join them in order all the same.
    series = {"attn": ("attn_out", (3, -4, 0)), "mlp": ("mlp_out", (5, -5))}
    conditions = {
        f"{name}_x{factor}": ss.Scale(ss.Target(site, 1), factor)
        for name, (site, factors) in series.items()
        for factor in factors
    }
    runs = ss.sweep(run, {"baseline": [], **conditions}, store=tmp_path_factory.mktemp("swept"))
    table = pd.concat(each.table().assign(run=name) for name, each in runs.items())
    table["mae"] = (table["words"] - table["n"]).abs()
    figure = ss.plot_sweep(ss.evaluate(list(runs.values()), target="n", allow_cut_off=True), metrics=["words", "mae"])
    return figure, table.groupby("run")[["words", "mae"]].agg(["mean", "sem"])


def test_plot_sweep_draws_means_and_standard_errors_by_factor(swept):
    figure, expected = swept
    for ax, metric in zip(figure.axes, ("words", "mae"), strict=True):
        drawn = {container.get_label(): container for container in ax.containers}
        for name, factors in (("attn", [-4, 0, 3]), ("mlp", [-5, 5])):
            mean, error = expected[metric].loc[[f"{name}_x{factor}" for factor in factors]].to_numpy().T
            line, _, (bars,) = drawn[name]
            points = line.get_xydata().astype(float)
            np.testing.assert_allclose(points[~np.isnan(points[:, 0])], np.column_stack([factors, mean]))
            ends = [bar[:, 1] for bar in bars.get_segments() if len(bar)]
            np.testing.assert_allclose(ends, np.column_stack([mean - error, mean + error]))
            assert len(set(mean)) > 1 and error.any()


def test_plot_sweep_draws_the_baseline_as_a_level_line_in_a_band(swept):
    figure, expected = swept
    for ax, metric in zip(figure.axes, ("words", "mae"), strict=True):
        (mean, error), (band,) = expected[metric].loc["baseline"], ax.patches
        np.testing.assert_allclose(lines_by_label(ax)["baseline"].get_ydata(), mean)
        assert (band.get_y(), band.get_height()) == pytest.approx((mean - error, 2 * error)) and error > 0


def test_plot_sweep_breaks_a_line_that_would_pass_over_the_factors_0_and_1(swept):
    drawn = {container.get_label(): container[0].get_xdata() for container in swept[0].axes[0].containers}
    np.testing.assert_equal(
        {name: x.astype(float) for name, x in drawn.items()}, {"attn": [-4, 0, 3], "mlp": [-5, np.nan, 5]}
    )


def test_a_run_shows_itself_in_a_notebook_with_its_text_escaped(lengths):
    html = lengths._repr_html_()
    assert "&lt;b&gt;Hi" in html and "<b>Hi" not in html and "resid_post" in html


def test_a_figure_shows_itself_in_a_notebook(lengths):
    assert ss.plot_cwa(ss.cwa(lengths, target="n", by=[]))._repr_png_().startswith(b"\x89PNG")
