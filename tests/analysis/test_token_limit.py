"""The cost and the values of an analysis follow the generated steps, however high the token limit is."""

import tracemalloc
from collections import Counter
from functools import partial

import numpy as np
import pytest
import xarray as xr
from synthetic import write_run
from zarr.storage import LocalStore

import stepstore as ss
from stepstore.analysis.results import array_files
from stepstore.analysis.results.saved_arrays import open_arrays
from stepstore.store.format.layout import Tile

SITES = ("embed", "attn_out", "mlp_out", "head_out", "resid_post")
pytestmark = pytest.mark.filterwarnings("ignore:.*lacks embed")


def ragged_run(path, n_steps, limit=None):
    def values(site, prompt, step):
        found = np.sin(len(site) * (1 + prompt[:, None, None]) + np.outer(1 + step, range(16)).reshape(-1, 2, 8))
        return found[:, 0] if site == "embed" else found

    columns = {"n": 1 + np.arange(len(n_steps)) % 9}
    return write_run(
        path, n_steps, values, width=8, layers=2, sites=SITES, columns=columns, limit=limit, tile=Tile(8, 8)
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    n_steps = np.random.default_rng(0).integers(2, 17, 80)
    return [ragged_run(tmp_path_factory.mktemp("limit") / "m/r", n_steps, limit) for limit in (64, 32_768)]


def peak_bytes(function, *args):
    tracemalloc.start()
    try:
        function(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "command",
    [
        "dla --heads --out x.zarr",
        "dla --out x.h5",
        "dla --out x.csv",
        "lens --out x.zarr",
        "cwa --target n --by n --allow-cut-off",
        "lengths --target n",
        "probe --sites mlp_out",
        "report --out x.html",
        "export x.zip",
    ],
)
@pytest.mark.slow
def test_a_high_limit_takes_no_more_memory(runs, cli, command, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)  # Drawing is slow when it is traced.
    name, *options = command.split()
    low, high = (
        peak_bytes(cli, name, run.path, *(option.replace("x.", f"{number}.") for option in options))
        for number, run in enumerate(runs)
    )
    assert high < low + 2 * 80 * 32_768  # One padded (prompt, step) array of floats would take twice that.


@pytest.mark.parametrize("name", ["dla.zarr", "dla.h5"])
def test_ragged_results_are_saved_whole_in_pieces(tmp_path, monkeypatch, name):
    monkeypatch.setattr("stepstore.analysis.common.graphs._ONE_LAYER_BYTES", 10_000)
    monkeypatch.setattr(array_files, "_PIECE_BYTES", 60_000)
    monkeypatch.setattr(array_files, "CHUNK_PROMPTS", 6)
    n_steps = np.array([3] * 20 + [300, 2, 70] + [5] * 17)
    run = ragged_run(tmp_path / "m/r", n_steps, limit=400)
    result = ss.dla(run, norm="none")
    vectors = run.weights["unembed"].to_numpy()[run["token"].to_numpy()]
    expected = np.einsum("pslu,psu->psl", run["mlp_out"].to_numpy(), vectors)[:, :300]
    ss.save(result, tmp_path / name)
    for saved in (result, open_arrays(tmp_path / name), xr.open_dataset(tmp_path / name)):
        np.testing.assert_allclose(saved["mlp"], expected, atol=1e-4)
        np.testing.assert_array_equal(saved["token"], run["token"][:, :300])
    signs = {"target": "n", "norm": "none", "sign": lambda lengths, *_: np.ones(len(lengths))}
    for source in (run, tmp_path / name):
        np.testing.assert_allclose(ss.cwa(source, **signs)["mlp"], np.nanmean(expected, axis=1), atol=1e-4)


def test_a_result_ends_with_its_longest_text_and_knows_each_prompts_steps(runs):
    n_steps = runs[1]["n_steps"].to_numpy()
    fitted = ss.fit_probe(runs[1], site="mlp_out", layer=1)
    projected = ss.pca(runs[1], site="mlp_out", layer=1)
    for result in (ss.dla(runs[1]), ss.logit_lens(runs[1]), fitted.predict(runs[1]), projected, ss.probe(runs[1])):
        assert result["step"].to_numpy().tolist() == [*range(n_steps.max())]
        assert (result["step_start"] == 0).all() and (result["step_stop"] == n_steps).all()
    assert ss.dla(runs[1]).compute().nbytes < 100_000


@pytest.fixture(scope="module")
def one_long(tmp_path_factory):
    """Many short texts beside one long one."""
    return ragged_run(tmp_path_factory.mktemp("long") / "m/r", [3, 9, 5] * 15 + [300] + [4] * 18, limit=400)


@pytest.fixture
def uneven(one_long, monkeypatch):
    monkeypatch.setattr("stepstore.analysis.common.graphs._ONE_LAYER_BYTES", 10_000)
    monkeypatch.setattr("stepstore.analysis.common.step_bounds._SMALL_PADDING_BYTES", 0)
    monkeypatch.setattr(array_files, "CHUNK_STEPS", 32)
    monkeypatch.setattr(array_files, "CHUNK_PROMPTS", 16)
    return ss.dla(one_long, norm="none", layers=[1])[["mlp"]]


def overwrite_in_place(result):
    result["token"][:, 40] = 7
    return result


@pytest.mark.parametrize(
    "change",
    [
        lambda result: result.fillna(7),
        partial(xr.Dataset.shift, step=1),
        partial(xr.Dataset.shift, step=100),
        partial(xr.Dataset.roll, step=-2),
        partial(xr.Dataset.roll, prompt=20),
        lambda result: result.assign_coords(step=result["step"] + 1),
        lambda result: result.isel(step=slice(None, None, -1)),
        lambda result: result.assign_coords(end_prob=result["end_prob"].fillna(0)),
        lambda result: result.compute().fillna(7),
        overwrite_in_place,
    ],
)
def test_a_result_that_the_user_changed_loses_no_value(uneven, tmp_path, change):
    changed = change(uneven)
    ss.save(changed, tmp_path / "changed.h5")
    for saved in (xr.open_dataset(tmp_path / "changed.h5"), open_arrays(tmp_path / "changed.h5")):
        for name in ("mlp", "token", "end_prob"):
            np.testing.assert_array_equal(saved[name], changed[name])
    table = ss.to_table(changed).query("component == 'mlp'").set_index(["prompt", "step"])["value"]
    assert table.to_dict() == changed["mlp"].squeeze().to_series().dropna().to_dict()


@pytest.mark.parametrize(
    "change",
    [
        lambda result: result.assign_coords(step=result["step"] - 3),
        lambda result: result.shift(step=10),
        lambda result: result.isel(prompt=slice(9)).fillna(0),
    ],
)
def test_a_changed_attribution_is_plotted_with_the_mean_of_its_values(one_long, monkeypatch, change):
    monkeypatch.setattr("stepstore.analysis.common.step_bounds._SMALL_PADDING_BYTES", 0)
    changed = change(ss.dla(one_long, norm="none", steps="3:"))
    attention, mlp, *_ = ss.plot_dla(changed).axes[0].lines
    for line, name in ((attention, "attn"), (mlp, "mlp")):
        np.testing.assert_allclose(line.get_ydata(), np.nanmean(changed[name], axis=(0, 1)), rtol=1e-4, atol=1e-6)


def test_values_that_are_set_far_from_every_text_are_kept(one_long):
    result = ss.dla(one_long, norm="none", layers=[1])[["mlp"]].isel(prompt=slice(3))
    changed = result.where(result["step"] != 200, 7)
    assert ss.to_table(changed).query("step == 200")["value"].tolist() == [7, 7, 7]


@pytest.mark.parametrize("name", ["joined.zarr", "joined.h5"])
def test_results_that_were_joined_along_their_steps_are_saved_whole(one_long, tmp_path, name):
    parts = [ss.logit_lens(one_long.select([0, 1]), steps=steps) for steps in ("0:2", "2:")]
    joined = xr.concat(parts, "step", data_vars="all", coords="different", compat="equals")
    ss.save(joined, tmp_path / name)
    saved = open_arrays(tmp_path / name)
    for each in joined.variables:
        np.testing.assert_array_equal(saved[each], joined[each])


@pytest.mark.parametrize(
    "change",
    [lambda result: result, lambda result: 2 * result, lambda result: result.isel(prompt=slice(None, None, -2))],
)
def test_one_long_text_pads_only_its_neighbours(uneven, tmp_path, monkeypatch, change):
    cells, compute = [], xr.Dataset.compute

    def counting(result):
        cells.append(result["mlp"].size if "mlp" in result and result["mlp"].chunks else 0)
        return compute(result)

    monkeypatch.setattr(xr.Dataset, "compute", counting)
    changed = change(uneven)
    for write in (ss.to_table, partial(ss.save, path=tmp_path / "dla.h5")):
        cells.clear()
        write(changed)
        assert 0 < sum(cells) < 0.6 * changed["mlp"].size


@pytest.mark.parametrize("command", ["dla", "dla --out x.zarr", "probe --sites mlp_out --out x.zarr"])
@pytest.mark.slow
def test_a_high_limit_takes_no_more_memory_for_runs_that_differ(runs, tmp_path, cli, command):
    name, *options = command.split()
    other = ragged_run(tmp_path / "m/other", [5] * 70, limit=32)
    low, high = (
        peak_bytes(cli, name, run.path, other.path, *(option.replace("x.", f"{number}.") for option in options))
        for number, run in enumerate(runs)
    )
    assert high < low + 3 * 80 * 32_768  # That is still less than one run's padded array of floats.


def test_runs_that_differ_are_joined_with_the_padding_of_each_type(runs, tmp_path):
    other = ragged_run(tmp_path / "m/other", [5] * 70, limit=32)
    ss.save(ss.dla([runs[0], other]), tmp_path / "both.zarr")
    saved = xr.open_zarr(tmp_path / "both.zarr").sel(model="m", run="other")
    tokens = np.pad(other["token"][:, :16], [(0, 10), (0, 0)], constant_values=-1)
    np.testing.assert_array_equal(saved["token"], tokens)
    np.testing.assert_array_equal(saved["embed"].isnull(), tokens < 0)


@pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning", "ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize("limit", [100, 1100])
def test_xarray_itself_can_write_a_result(tmp_path, limit):
    run = ragged_run(tmp_path / "m/r", [3, 70, 9, 20] * 3, limit)
    probe = ss.fit_probe(run, site="mlp_out", layer=1)
    results = [ss.dla(run)["mlp"], ss.logit_lens(run)["logit"], probe.predict(run).rename("predicted")]
    for number, result in enumerate([*results, *[2 * results[0]] * (limit == 100)]):
        result.to_zarr(tmp_path / f"{number}.zarr")
        np.testing.assert_array_equal(xr.open_zarr(tmp_path / f"{number}.zarr")[result.name], result)


def test_an_attribution_without_prompts_is_still_a_table(runs):
    result = ss.dla(runs[0])
    whole = ss.to_table(result)
    np.testing.assert_array_equal(ss.to_table(result.isel(prompt=3))["value"], whole[whole["prompt"] == 3]["value"])
    assert ss.to_table(result.isel(prompt=slice(0))).empty


def test_each_chunk_of_a_result_is_written_once(tmp_path, monkeypatch):
    written, write = Counter(), LocalStore.set
    monkeypatch.setattr(
        LocalStore,
        "set",
        lambda store, key, value: (written.update([f"{store.root}/{key}"]), write(store, key, value))[1],
    )
    monkeypatch.setattr("stepstore.analysis.common.graphs._ALL_LAYERS_BYTES", 10_000)
    monkeypatch.setattr(array_files, "_PIECE_BYTES", 100_000)
    monkeypatch.setattr(array_files, "_CHUNK_BYTES", 30_000)
    ss.save(ss.dla(ragged_run(tmp_path / "m/r", [100, 20] * 15), units=True), tmp_path / "units.zarr")
    counts = [count for key, count in written.items() if "/mlp/c/" in key]
    assert len(counts) > 5 and set(counts) == {1}
