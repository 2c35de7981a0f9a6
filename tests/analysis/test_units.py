"""Rankings of single units, on planted data and against NumPy and pandas."""

import os
import subprocess
import sys

import numpy as np
import pytest
from planted import CONSTANT, LINEAR, U_SHAPED, planted_run
from synthetic import write_run

import stepstore as ss
from stepstore.analysis.probes import binned
from stepstore.analysis.probes.bins import Bins, quantile_bins
from stepstore.analysis.probes.tally import Tally
from stepstore.store.reading.sources import StoredSource


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return planted_run(tmp_path_factory.mktemp("planted") / "m/r")


@pytest.fixture(scope="module")
def ranking(planted):
    return ss.units(planted, site="attn_out", layer=1).compute()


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
    run = planted_run(tmp_path / "m/r", n_prompts=18)  # With so few prompts, each is a fold of its own.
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


@pytest.mark.parametrize(("n_rows", "width", "n_edges"), [(4203, 3, 31), (61, 1030, 3), (302, 5, 70)])
def test_merged_tallies_give_the_errors_of_plain_bin_means(n_rows, width, n_edges):
    random = np.random.default_rng(0)
    # Rounding makes many values equal to an edge.
    values = random.normal(size=(n_rows, width)).round(1).astype(np.float32)
    edges = np.sort(random.normal(size=(width, n_edges)).round(1).astype(np.float32))
    fold = random.integers(0, 3, n_rows)
    target = values[:, -1] + random.normal(size=n_rows)
    tallies = []
    for part in (slice(0, 10), slice(10, None)):
        tally = Tally(Bins(edges, np.zeros(width, bool)), 3, fold[part], target[part])
        tally.update(slice(0, 7), values[part][:7])
        tally.update(slice(7, None), values[part][7:])
        tallies.append(tally)
    tallies[0].merge(tallies[1])

    expected = np.zeros((width + 1, 3))
    bins = [np.searchsorted(edges[unit], values[:, unit]) for unit in range(width)]
    for unit, bin_of_row in enumerate([*bins, np.zeros(n_rows, int)]):
        for number in range(3):
            is_own = fold == number
            for each in np.unique(bin_of_row[is_own]):
                training = target[~is_own & (bin_of_row == each)]
                mean = training.mean() if len(training) else target[~is_own].mean()
                expected[unit, number] += np.square(target[is_own & (bin_of_row == each)] - mean).sum()
    np.testing.assert_allclose(tallies[0].finish(), expected, rtol=1e-9)


def test_bins_of_many_rows_are_even_for_a_periodic_unit_and_fine_for_a_sparse_one():
    random = np.random.default_rng(5)
    row = np.arange(12_288)
    periodic = row % 6 + random.random(len(row))
    sparse = np.where(row % 64 == 0, 1 + random.random(len(row)), 0)
    values = np.stack([periodic, sparse], axis=1).astype(np.float32)
    bins = quantile_bins(np.split(values, 3), 32)
    assert bins.is_tied.tolist() == [False, True]
    sizes = np.bincount(np.searchsorted(bins.edges[0], values[:, 0]))
    assert len(sizes) == 32 and sizes.min() > 0.6 * sizes.mean() and sizes.max() < 1.4 * sizes.mean()
    assert len(np.unique(np.searchsorted(bins.edges[1], values[sparse > 0, 1]))) == 31


def test_a_layer_that_is_divided_among_tasks_is_read_once_and_scores_the_same(planted, monkeypatch):
    monkeypatch.setattr(binned, "_EDGE_BYTES", 0)
    monkeypatch.setattr(binned, "_FEWEST_EDGE_ROWS", 1)
    whole = ss.units(planted, site="attn_out", layer=1).compute()
    monkeypatch.setattr(binned, "FEWEST_TASK_VALUES", 1)
    monkeypatch.setattr(binned, "usable_cores", lambda: 3)
    divided = ss.units(planted, site="attn_out", layer=1)
    reads = []
    read = StoredSource.read

    def noted_read(source, rows, units=None):
        reads.append(rows.keys())
        return read(source, rows, units)

    monkeypatch.setattr(StoredSource, "read", noted_read)
    np.testing.assert_allclose(divided["r2"], whole["r2"], atol=1e-12)
    assert len(reads) == 1 + 3
    assert sum(map(len, reads)) == len(np.unique(np.concatenate(reads))) == planted["n_steps"].sum()


@pytest.mark.slow
def test_numba_is_loaded_only_to_compute_a_ranking_and_needs_no_cache(planted, tmp_path):
    script = f"""
import sys
import stepstore as ss

ranking = ss.units({str(planted.path)!r}, site="attn_out", layer=1)
print("numba" in sys.modules, int(ranking["r2"].argmax("unit").compute().item()))
"""
    # Numba is told to keep its cache in only one place, where no folder can be made.
    (tmp_path / "file").touch()
    cache = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": str(tmp_path / "file/cache")}
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | cache, text=True)
    assert printed.split() == ["False", str(U_SHAPED)]


def test_a_unit_score_lies_in_its_interval(run):
    ranking = ss.to_table(ss.units(run, site="attn_out", layer=1))
    assert (ranking["r2_low"] < ranking["r2"]).all() and (ranking["r2"] < ranking["r2_high"]).all()


def test_top30_mean_averages_the_30_best_units_of_each_layer(tmp_path):
    random = np.random.default_rng(0)
    slopes = random.uniform(size=(3, 50)) * [[0.1], [0.6], [0.3]]

    def values(_, __, step):
        return step[:, None, None] * slopes + random.normal(size=(len(step), 3, 50))

    run = write_run(tmp_path / "m/r", np.full(30, 16), values, width=50, layers=3)
    result = ss.units(run, site="attn_out").compute()
    r2 = result["r2"].transpose("layer", "unit").to_numpy()
    expected = np.sort(r2, axis=1)[:, -30:].mean(axis=1)
    np.testing.assert_allclose(result["top30_mean"], expected, rtol=1e-6)
    assert (expected > r2.mean(axis=1) + 0.01).all()


def test_top30_mean_of_a_narrow_layer_averages_all_its_units(ranking):
    assert ranking["top30_mean"].item() == pytest.approx(ranking["r2"].mean().item())


@pytest.mark.parametrize("name", ["u.csv", "u.parquet", "u.zarr", "u.h5"])
def test_a_saved_ranking_gives_its_top_units(ranking, tmp_path, name):
    ss.save(ranking, tmp_path / name)
    assert ss.top_units(tmp_path / name, 2) == [ss.Target("attn_out", 1, (U_SHAPED, LINEAR), None, "synthetic")]


def test_the_smallest_pick_is_the_unit_of_lowest_score(ranking):
    assert ss.top_units(ranking, 1, pick="smallest")[0].units == (ranking["r2"].argmin("unit").item(),)


def test_a_random_pick_leaves_out_the_top_units(ranking):
    assert not {LINEAR, U_SHAPED} & set(ss.top_units(ranking, 6, pick="random")[0].units)


def test_runs_with_the_same_planted_units_overlap_fully(ranking, tmp_path):
    assert ss.overlap(ranking, ss.units(planted_run(tmp_path / "m/r", seed=1), site="attn_out"), 2) == 1


def test_most_active_finds_the_largest_magnitude(planted):
    top = ss.most_active(planted, site="attn_out", layer=1, unit=U_SHAPED, k=1, context=99).iloc[0]
    assert (
        abs(top["value"]) == abs(planted["attn_out"][..., 1, U_SHAPED]).max() and top["text"].count("w") >= top["step"]
    )
