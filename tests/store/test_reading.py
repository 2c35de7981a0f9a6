"""Indexing and selecting from a run, and how much analyses read."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from helpers import record
from synthetic import write_run

import stepstore as ss
from stepstore.store.format.layout import Tile


@pytest.mark.parametrize(
    "pick",
    [
        {"prompt": 5, "layer": 1},
        {"prompt": [9, 0, 3], "unit": [7, 2]},
        {"step": slice(None, None, -3)},
        {"prompt": slice(0)},
    ],
)
def test_lazy_indexing_equals_indexing_in_memory(run, pick):
    xr.testing.assert_equal(run["mlp_out"].isel(pick).compute(), run["mlp_out"].compute().isel(pick))


def test_where_selects_the_same_prompts_for_tables_and_analyses(run):
    table = run.table()
    chosen = run.where("N >= 2", "group=a")
    assert chosen.table().equals(table[(table["n"] >= 2) & (table["group"] == "a")])
    xr.testing.assert_allclose(ss.dla(chosen)["mlp"], ss.dla(run)["mlp"].sel(prompt=chosen.table().index.to_numpy()))


def test_an_order_comparison_on_text_is_refused(run):
    with pytest.raises(ss.StepstoreError, match="where a number is needed"):
        run.where("group>=5")


def test_a_condition_is_never_run_as_code(run):
    with pytest.raises(ss.StepstoreError, match="No prompt"):
        run.where("group=__import__('os')")


def test_a_run_shows_a_table_in_a_notebook(run):
    assert "<table" in run._repr_html_()


def activation_reads(reads):
    """Keep the reads of arrays with more than two dimensions."""
    return [(path, size) for path, size in reads if path.partition("/c.")[2].count(".") > 1]


def test_analyses_read_no_activations_until_they_are_computed(run, reads):
    opened = ss.open_run(run.path)
    ss.dla(opened, heads=True)
    ss.cwa(opened, target="n", by="group", allow_cut_off=True)
    ss.units(opened, site="mlp_out")
    ss.logit_lens(opened)
    ss.probe(opened, sites=["mlp_out"], layers=[1])
    assert not activation_reads(reads)


def test_a_probe_reads_only_its_site_and_layer(run, reads):
    ss.probe(ss.open_run(run.path), sites=["mlp_out"], layers=[1]).compute()
    assert all("/mlp_out/" in path for path, _ in activation_reads(reads))
    on_disk = sum(path.stat().st_size for path in Path(run.path, "mlp_out").glob("c.*"))
    assert 0.4 < sum(size for _, size in activation_reads(reads)) / on_disk < 0.6


def test_no_analysis_reads_a_chunk_twice(run, reads):
    run["mlp_out"].compute()  # This reads the shards' tables, which are then kept.
    for result in (
        ss.dla(run),
        ss.cwa(run, target="n", by="group", allow_cut_off=True),
        ss.probe(run),
        ss.units(run, site="mlp_out", kind="mlp"),
    ):
        reads.clear()
        result.compute()
        assert sum(path.endswith("mlp_out/c.0.0.0.0") for path, _ in reads) == 2  # The shard has 2 layers.


def test_a_million_chunks_open_from_a_few_reads(tmp_path, reads):
    """The texts end after two steps, so nearly all chunks are only declared."""
    sizes = {"width": 576, "tile": Tile(32, 8), "limit": 8 * 500_000}
    write_run(tmp_path / "m/r", np.full(64, 2), lambda _, p, s: np.zeros((len(p), 1, 576)), **sizes)
    reads.clear()
    assert ss.open_run(tmp_path / "m/r")["attn_out"].data.npartitions < 20_000 and len(reads) < 10


@pytest.mark.parametrize("layer", [1, None])
def test_a_derived_site_has_the_same_dimensions_in_the_prefill(tmp_path, model_folder, layer):
    run = record(tmp_path, model_folder, ["a b c"], prompt_steps=2, max_new_tokens=2, sites=["mlp_out"])
    run = run.derive("first", lambda x: x[:, :3], site="mlp_out", layer=layer)
    run = run.derive("sum", lambda x: x.sum(1), site="first")
    stored = xr.concat([run.prefill["mlp_out"], run["mlp_out"]], "step").sel(layer=[1] if layer else [0, 1])
    for generated in (run["first"], run.dataset["first"]):
        joined = xr.concat([run.prefill["first"], generated], "step")
        assert joined.dims == ("prompt", "step", "layer", "feature")
        np.testing.assert_array_equal(joined, stored[..., :3])
    assert run.prefill.compute()["sum"].dims == joined.dims
