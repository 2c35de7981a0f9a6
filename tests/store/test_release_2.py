"""What release 2 saved. `release_2.zip` is a folder in which that release worked, and is never made again.

It has a model, its prompts, a store with a whole run, a run of a selection and a killed run, and saved probes,
directions, rankings and results. Some results are of `format_2.zip`. `expected.json` has what release 2 computed.
"""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import QUIET, assert_same_run, record

import stepstore as ss
from stepstore.store.writing import run_writer

pytestmark = pytest.mark.filterwarnings("ignore:.*(were cut off|lacks embed)")
HERE = Path(__file__).parents[1]
with zipfile.ZipFile(HERE / "release_2.zip") as archive:
    EXPECTED = json.loads(archive.read("expected.json"))
FILES = [(name, file) for name, files in EXPECTED["files"].items() for file in files]
SETTINGS = {"max_new_tokens": 4096, "temperature": 1.0, "batch_size": 8, "check_space": False}
SETTINGS |= {"sites": ["attn_out", "mlp_out", "resid_post"], "logits": "none"}
SHORT = {"decoding": ss.Decoding(max_new_tokens=6, temperature=0.0), "compute": QUIET}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of release 2. Tests must not change it."""
    folder = tmp_path_factory.mktemp("release_2")
    shutil.unpack_archive(HERE / "release_2.zip", folder)
    return folder


@pytest.fixture
def main(saved):
    return ss.open_run(saved / "store/tiny/main")


def assert_close(values, expected):
    np.testing.assert_allclose(np.ravel(values).astype(float), np.array(expected, float), rtol=1e-4, atol=1e-5)


def assert_is_table(table, expected):
    assert list(table) == list(expected)
    for name, values in expected.items():
        if any(isinstance(value, str) for value in values):
            assert [None if pd.isna(cell) else cell for cell in table[name]] == values, name
        else:
            assert_close(table[name].to_numpy(float, na_value=np.nan), values)


@pytest.mark.parametrize(("name", "file"), FILES)
def test_a_result_opens_whole_and_gives_the_same_table(saved, name, file):
    result = ss.open_result(saved / file)
    if isinstance(result, pd.DataFrame):
        assert_is_table(result, EXPECTED["tables"][name])
        return
    sums = {key: float(abs(values).sum()) for key, values in result.compute().items() if values.dtype.kind == "f"}
    assert sums == pytest.approx(EXPECTED["arrays"][name], rel=1e-4, abs=1e-5)
    assert_is_table(ss.to_table(result), EXPECTED["tables"][name])


@pytest.mark.parametrize(
    ("name", "file", "suffix"),
    [
        pytest.param(name, file, suffix, marks=[] if (name, suffix) == ("dla_high_limit", "h5") else pytest.mark.slow)
        for name, file in FILES
        for suffix in ("zarr", "h5", "parquet")
        if file.endswith((".zarr", ".h5"))
    ],
)
def test_a_result_can_be_saved_again(saved, tmp_path, name, file, suffix):
    ss.save(ss.open_result(saved / file), tmp_path / f"again.{suffix}")
    again = ss.open_result(tmp_path / f"again.{suffix}")
    assert_is_table(again if suffix == "parquet" else ss.to_table(again), EXPECTED["tables"][name])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plot", "file", "run", "options"),
    [
        *((ss.plot_dla, file, None, {}) for file in ("dla.zarr", "dla_high_limit.zarr", "dla_prompt_steps.h5")),
        (ss.plot_cwa, "cwa.h5", None, {}),
        (ss.plot_cwa_map, "cwa.h5", None, {}),
        (ss.plot_probe, "probe.h5", None, {}),
        (ss.plot_units, "units.zarr", "store/tiny/main", {}),
        (ss.plot_pca, "pca.h5", HERE / "format_2.zip/tiny/main", {}),
        (ss.plot_attention, "attention.zarr", HERE / "format_2.zip/gemma4/positions", {"prompt": 0}),
        (ss.plot_scan, "scan.h5", None, {}),
        (ss.plot_mae, "length_error.h5", None, {"across": "group"}),
    ],
)
def test_a_result_can_be_plotted(saved, plot, file, run, options):
    figure = plot(ss.open_result(saved / file), *([saved / run] if run else []), **options)
    assert any(axes.has_data() for axes in figure.axes)


@pytest.mark.parametrize("file", EXPECTED["cwa"])
def test_cwa_takes_a_saved_attribution(saved, file):
    assert_close(ss.cwa(saved / file, target="n", allow_cut_off=True)["mlp"], EXPECTED["cwa"][file])


@pytest.mark.parametrize("selected", ["dla_selected.h5", "store/tiny/selected"])
def test_what_was_made_from_a_selection_pairs_with_the_whole_run(saved, main, selected):
    assert_close(ss.cwa(saved / selected, target="n", baseline=main)["mlp"], EXPECTED["cwa_selected_against_main"])


def test_the_rankings_name_the_same_units_and_heads(saved):
    for file in EXPECTED["files"]["units"]:
        assert list(ss.top_units(saved / file, 3)[0].units) == EXPECTED["top_units"]
    for file in EXPECTED["files"]["cwa"]:
        found = [[each.site, each.layer, list(each.heads)] for each in ss.top_components(saved / file, 3)]
        assert found == EXPECTED["top_components"]


@pytest.mark.parametrize("name", EXPECTED["probes"])
def test_a_probe_predicts_the_same_and_can_be_saved_again(saved, main, tmp_path, name):
    run = main.derive("squares", lambda x: x[:, :3] ** 2, site="resid_post", layer=1)
    ss.Probe.load(saved / f"probe_{name}.json").save(tmp_path / "again.json")
    probe, expected = ss.Probe.load(tmp_path / "again.json"), EXPECTED["probes"][name]
    assert probe.score(run, allow_trained=True) == pytest.approx(expected["score"], abs=1e-4)
    assert_close(probe.predict(run.select([0, 1])).isel(step=slice(4), missing_dims="ignore"), expected["predictions"])


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED["directions"])
def test_a_direction_steers_the_same(saved, main, tmp_path, name):
    direction, expected = ss.Direction.load(saved / f"direction_{name}.json"), EXPECTED["directions"][name]
    assert_close(direction.vector, expected["vector"])
    edit = ss.Add(direction, 1 / float(np.linalg.norm(direction.vector)), steps="all")
    steered = ss.intervene(main.select([0, 1]), edit, name=name, model=saved / "tiny", store=tmp_path, **SHORT)
    assert steered.tokens()["token"].tolist() == expected["tokens"] != EXPECTED["unedited_tokens"]


@pytest.mark.slow
def test_a_controller_steers_the_same(saved, main, tmp_path):
    prompts = json.loads((saved / "prompts.json").read_text())[:2]
    options = {"controller": ss.Controller.load(saved / "controller.json"), "model": saved / "tiny", "store": tmp_path}
    steered = ss.control(main, prompts, target="n", name="steered", **options, **SHORT)
    assert steered.tokens()["token"].tolist() == EXPECTED["controlled_tokens"] != EXPECTED["unedited_tokens"]


def test_a_killed_run_resumes(saved, main, tmp_path):
    store = shutil.copytree(saved / "store", tmp_path / "store")
    assert ss.open_run(store / "tiny/killed", partial=True).table().index.tolist() == EXPECTED["killed_prompts"]
    first_commit = (store / "tiny/killed/n_steps/commits/0.json").read_bytes()
    assert_same_run(record(store, saved / "tiny", saved / "prompts.json", run="killed", **SETTINGS), main)
    assert (store / "tiny/killed/n_steps/commits/0.json").read_bytes() == first_commit
    assert not ss.verify(store, progress=False).damage


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["apply", "patch"])
def test_an_edit_that_was_recorded_only_by_its_name_is_kept_if_it_is_given_again(own_run, monkeypatch, kind):
    target = ss.Target("mlp_out", 0)
    edit = ss.Apply(target, np.tanh, name="squash")
    if kind == "patch":
        edit = ss.Patch(target, own_run.select([2, 1]), steps=0)
    create_run = run_writer.create_run

    def as_release_2(folder, attrs, *others):
        for stored in attrs["edits"]:
            stored.pop("function", None)
            stored.get("source", {}).pop("contents", None)
        return create_run(folder, attrs, *others)

    with monkeypatch.context() as patch:
        patch.setattr(run_writer, "create_run", as_release_2)
        old = ss.intervene(own_run.select([0, 1]), edit, name="old", compute=QUIET)
    assert "function" not in old.attrs["edits"][0] and "contents" not in old.attrs["edits"][0].get("source", {})
    with pytest.raises(ss.StepstoreError, match="does not record what its function or donor was"):
        ss.intervene(own_run.select([0, 1]), edit, name="old", compute=QUIET)
    with pytest.raises(ss.StepstoreError, match="pass the same edit again"):
        ss.intervene(old, [], name="again", compute=QUIET)
    again = ss.intervene(old, edit, name="again", compute=QUIET)
    assert len(again.attrs["edits"]) == 1
    np.testing.assert_allclose(again["token_logit"], old["token_logit"], atol=1e-4)
