"""The format as other readers see it, and what reading costs."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiny
import xarray as xr
import zarr
from helpers import record
from synthetic import write_run

import stepstore as ss
from stepstore.store.format.layout import Tile

FROZEN = Path(__file__).with_name("format_1.zip")


def test_plain_xarray_reads_the_same_without_stepstore(run):
    xr.testing.assert_equal(xr.open_zarr(run.path).compute(), run.dataset.compute())
    xr.testing.assert_equal(xr.open_zarr(Path(run.path).with_name("weights")).compute(), run.weights.compute())
    code = "import sys, xarray; sys.modules['stepstore'] = None\n"
    code += f"print(xarray.open_zarr({run.path!r}).mlp_out.max().values)"
    printed = subprocess.run([sys.executable, "-W", "error", "-c", code], capture_output=True, text=True, check=True)
    assert np.float32(printed.stdout) == run["mlp_out"].max()


@pytest.mark.parametrize(
    "pick",
    [
        {"prompt": 5, "layer": 1},
        {"prompt": [9, 0, 3], "unit": [7, 2]},
        {"step": slice(None, None, -3)},
        {"prompt": slice(0)},
    ],
)
def test_indexing(run, pick):
    xr.testing.assert_equal(run["mlp_out"].isel(pick).compute(), run["mlp_out"].compute().isel(pick))


def test_awkward_values_read_back_exactly(tmp_path):
    values = np.array([1, -2.5, 1e30, 0], np.float32)
    strings = np.array(["a", "long " * 500, "", "Grüße 🙂\0 "], object)

    def activations(_, prompt, __):
        return np.where(prompt[:, None, None] < 2, 0, values)

    run = write_run(tmp_path / "m/r", [1, 2, 5, 3], activations, width=4, columns={"s": strings}, tile=Tile(2, 2))
    for stored in (run.dataset, xr.open_zarr(run.path)):
        assert stored["attn_out"][2, 4, 0].to_numpy().tolist() == values.tolist()
        assert not stored["attn_out"][1, :2].any() and stored["attn_out"][1, 2:].isnull().all()
        assert stored["token"].dtype == np.int32 and stored["token"][0, 0] == 0
        assert stored["col_s"].to_numpy().tolist() == strings.tolist()
    assert sorted(path.name for path in (tmp_path / "m/r/attn_out/c/0").iterdir()) == ["0"]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_every_way_of_opening_shows_every_run(tmp_path):
    record(tmp_path, tiny.build())
    zarr.consolidate_metadata(tmp_path)
    jobs = [(tiny.build(), "a"), (tiny.build(), "b"), (tiny.build("gpt2"), "a")]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda job: record(tmp_path, job[0], run=job[1]), jobs))
    expected = {"llama/main", "llama/a", "llama/b", "gpt2/a"}
    for consolidated in (True, False):
        tree = xr.open_datatree(tmp_path, engine="zarr", consolidated=consolidated)
        assert {node.path[1:] for node in tree.leaves} == expected | {"llama/weights", "gpt2/weights"}
    assert {f"{row.model}/{row.run}" for row in ss.info(tmp_path).itertuples()} == expected


def test_twice_the_steps_write_twice_the_bytes(tmp_path, monkeypatch):
    written, replace = [], Path.replace
    monkeypatch.setattr(
        Path, "replace", lambda path, to: (written.append((to, path.stat().st_size)), replace(path, to))[1]
    )
    for steps in (64, 128):
        record(
            tmp_path,
            tiny.build(end_tokens=[]),
            run=f"steps{steps}",
            max_new_tokens=steps,
            batch_size=32,
            repeats=5,
            temperature=1,
        )
    shards = [(str(path), size) for path, size in written if "/c/" in str(path)]
    short, long = (sum(size for path, size in shards if f"steps{steps}/" in path) for steps in (64, 128))
    assert len(shards) == len(dict(shards)) and 1.8 < long / short < 2.2


def test_analyses_are_lazy_and_read_only_their_layer(run, reads):
    def activation_reads():
        return [(path, size) for path, size in reads if "/c/" in path and len(path.partition("/c/")[2].split("/")) > 2]

    opened = ss.open_run(run.path)
    (
        ss.dla(opened, heads=True),
        ss.cwa(opened, target="n", by="group"),
        ss.units(opened, site="mlp_out"),
        ss.logit_lens(opened),
    )
    one_layer = ss.probe(opened, sites=["mlp_out"], layers=[1])
    assert not activation_reads()
    one_layer.compute()
    assert all("/mlp_out/" in path for path, _ in activation_reads())
    on_disk = sum(path.stat().st_size for path in Path(run.path, "mlp_out/c").rglob("*") if path.is_file())
    assert 0.4 < sum(size for _, size in activation_reads()) / on_disk < 0.6


def test_no_analysis_reads_a_chunk_twice(run, reads):
    for result in (
        ss.dla(run),
        ss.cwa(run, target="n", by="group"),
        ss.probe(run),
        ss.units(run, site="mlp_out", kind="mlp"),
    ):
        reads.clear()
        result.compute()
        assert sum(path.endswith("mlp_out/c/0/0/0/0") for path, _ in reads) == 2 * 2  # two layers, each with the index


def test_a_million_chunks_open_from_a_few_reads(tmp_path, reads):
    """Only the metadata of the large run is real, which is all that opening may touch."""
    write_run(tmp_path / "m/r", np.full(64, 2), lambda _, p, s: np.zeros((len(p), 1, 576)), width=576, tile=Tile(32, 8))
    metadata = json.loads((tmp_path / "m/r/zarr.json").read_text())
    metadata["consolidated_metadata"]["metadata"]["attn_out"]["shape"][1] = 8 * 500_000
    del metadata["consolidated_metadata"]["metadata"]["step"]
    metadata["consolidated_metadata"]["metadata"]["attn_out"]["dimension_names"][1] = "long"
    (tmp_path / "m/r/zarr.json").write_text(json.dumps(metadata))
    reads.clear()
    assert ss.open_run(tmp_path / "m/r")["attn_out"].data.npartitions < 20_000 and len(reads) < 10


def test_selecting_prompts(run):
    table = run.table()
    chosen = run.where("N >= 2", "group=a")
    assert chosen.table().equals(table[(table["n"] >= 2) & (table["group"] == "a")])
    xr.testing.assert_allclose(ss.dla(chosen)["mlp"], ss.dla(run)["mlp"].sel(prompt=chosen.table().index.to_numpy()))
    with pytest.raises(ss.StepstoreError, match="where a number is needed"):
        run.where("group>=5")
    assert "<table" in run._repr_html_()
    with pytest.raises(ss.StepstoreError, match="No prompt"):
        run.where("group=__import__('os')")


def test_a_newer_format_is_refused(own_run, cli):
    path = Path(own_run.path, "zarr.json")
    path.write_text(path.read_text().replace('"format_version":1', '"format_version":2'))
    for command in ("info", "dla", "verify"):
        cli(command, own_run.path, fails="upgrade stepstore")


def test_the_frozen_store_of_format_1_opens_whole():
    assert not ss.verify(FROZEN, progress=False).damage
    run, edited = (ss.open_run(FROZEN / "tiny" / name) for name in ("main", "edited"))
    expected = json.loads(FROZEN.with_suffix(".json").read_text())
    assert run.table()["completion"].tolist() == expected["completion"]
    assert float(run["resid_post"].sum()) == pytest.approx(expected["resid_post_sum"])
    assert all(abs(ss.dla(each, heads=True)["remainder"]).max() < 1e-3 for each in (run, edited))
