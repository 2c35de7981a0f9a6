"""`--compile` through the real compiler, and the packed weights of a CPU."""

import pytest
import tiny
import torch
from helpers import (
    QUIET,
    assert_matches_plain_passes,
    assert_same_run,
    assert_stream_adds_up_in_bfloat16,
    record,
)

import stepstore as ss
from stepstore.extraction.model import onednn

EDITS = [ss.Scale(ss.Target("resid_post", 0, [1, 2]), 3, steps="2:"), ss.Zero(ss.Target("head_out", 1, heads=[0]))]


@pytest.fixture
def graphs():
    """A function that returns how many graphs have been compiled during the test."""
    counters = torch._dynamo.utils.counters
    counters.clear()
    return lambda: counters["stats"]["unique_graphs"]


@pytest.mark.slow
def test_one_graph_edits_and_records_with_packed_weights(tmp_path, graphs):
    model = ss.load_model(tiny.save(tmp_path / "tiny", end_tokens=[1, 2, 3]))
    # The texts outgrow their cache and leave the batch one by one, and neither may need another graph.
    run = record(tmp_path / "store", model, repeats=2, temperature=2.0, max_new_tokens=80)
    options = {"model": model, "recording": ss.Recording()}
    compiled = ss.intervene(run, EDITS, name="compiled", compute=ss.Compute(batch_size=4, compile=True), **options)
    assert_same_run(compiled, ss.intervene(run, EDITS, name="eager", compute=QUIET, **options))
    assert graphs() == 1 and compiled["n_steps"].min() < 65 < compiled["n_steps"].max()


@pytest.mark.slow
def test_compiled_bfloat16_stores_the_numbers_that_the_model_adds_up(tmp_path, graphs):
    run = record(tmp_path, tiny.build().bfloat16(), compile=True)
    assert graphs() == (torch.__version__ >= "2.13")
    assert_stream_adds_up_in_bfloat16(run)
    assert_matches_plain_passes(run, tiny.build().bfloat16().float(), 0.1)


@pytest.mark.parametrize("broken", [None, "_reorder_linear_weight", "_linear_pointwise"])
def test_weights_stay_plain_where_the_private_operators_fail(tmp_path, model_folder, monkeypatch, broken):
    def fail(*_):
        raise RuntimeError("no such operator")

    monkeypatch.setattr(onednn, "_packing_works", onednn._packing_works.__wrapped__)
    if broken:
        monkeypatch.setattr(torch.ops.mkldnn, broken, fail)
    model = ss.load_model(model_folder)
    weight = model._model.module.model.layers[0].mlp.up_proj.weight
    assert weight.isfinite().all() == bool(broken)  # A packed layer keeps only a placeholder.
    assert_matches_plain_passes(record(tmp_path, model), tiny.build())
