"""Compact runs, against full ones of the same job."""

from functools import partial

import numpy as np
import pytest
import tiny
import torch
import xarray as xr
from helpers import QUIET, assert_matches_plain_passes, assert_same_run, record
from pretend_cuda import pretend_gpu

import stepstore as ss
from stepstore.store.format.attributes import Summation


def pair(store, model, prompts=tiny.PROMPTS, **options):
    loaded = ss.load_model(model, tiny.tokenizer())
    both = {"full": False, "compact": True}.items()
    return [record(store, loaded, prompts, run=name, compact=flag, temperature=1.0, **options) for name, flag in both]


def assert_same_bits(compact, full, logit_tolerance=1e-5):
    """Everything is the same bit for bit, except for the logits, which may differ by a share of the largest."""
    ours, expected = compact.dataset.compute(), full.dataset.compute()
    xr.testing.assert_equal(*(each.drop_vars("logits", errors="ignore") for each in (ours, expected)))
    if "logits" in expected:
        largest = float(abs(expected["logits"]).max())
        np.testing.assert_allclose(ours["logits"], expected["logits"], rtol=0, atol=logit_tolerance * largest)


def stored_arrays(run):
    return set(xr.open_zarr(run.path).data_vars)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(
    ("dtype", "rounding"), [pytest.param(torch.float32, 1e-5, marks=pytest.mark.slow), (torch.bfloat16, 2**-6)]
)
@pytest.mark.slow
def test_the_stream_is_bit_exact_in_every_family(tmp_path, family, dtype, rounding):
    full, compact = pair(tmp_path, tiny.build(family).to(dtype), tiny.PROMPTS[:3], max_new_tokens=6)
    assert_same_bits(compact, full, rounding)
    assert not {"resid_mid", "resid_post", "logits"} & stored_arrays(compact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.slow
def test_a_deep_model_keeps_every_sixth_layer(tmp_path, dtype):
    full, compact = pair(tmp_path, tiny.build(num_hidden_layers=14).to(dtype))
    assert_same_bits(compact, full, 4 * torch.finfo(dtype).eps + 1e-5)
    kept = xr.open_zarr(compact.path)["kept_resid_post"]
    assert kept["kept_resid_post_layer"].to_numpy().tolist() == [7, 13]
    np.testing.assert_array_equal(kept, full["resid_post"].sel(layer=[7, 13]))


def test_a_compact_run_is_made_on_a_gpu(tmp_path):
    with pretend_gpu():
        run = record(tmp_path, tiny.build().to("cuda"), compact=True)
    assert_matches_plain_passes(run, tiny.build())


@pytest.mark.parametrize(
    "options",
    [
        {"layers": [1, 2, 4]},
        {"layers": [0], "sites": ["mlp_out"]},
        {"sites": ["resid_mid", "attn_out", "mlp_out", "embed"]},
        {"sites": ["resid_post", "attn_out", "mlp_out"], "logits": 3},
        {"sites": [], "logits": "full"},
        {"beams": 2, "temperature": 0.0},
    ],
    ids=str,
)
@pytest.mark.slow
def test_what_cannot_be_derived_is_stored(tmp_path, options):
    make = partial(record, tmp_path, tiny.build(num_hidden_layers=6), **options)
    assert_same_bits(make(run="compact", compact=True), make(run="full"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory, prompt_rows):
    folder = tmp_path_factory.mktemp("compact")
    make = partial(record, folder / "store", tiny.save(folder / "tiny", num_hidden_layers=4), prompt_rows)
    return make(run="full", temperature=1.0), make(run="compact", temperature=1.0, compact=True)


@pytest.mark.parametrize("site", ["resid_mid", "resid_post", "attn_out", "mlp_out", "head_out", "embed"])
@pytest.mark.slow
def test_an_edited_stream_is_bit_exact(runs, site):
    edit = ss.Scale(ss.Target(site, 0 if site == "embed" else 1, [1, 2]), 3.3, steps="1:")
    full, compact = (
        ss.intervene(
            runs[0].select(range(6)), edit, name=f"{site}_{flag}", recording=ss.Recording(compact=flag), compute=QUIET
        )
        for flag in (False, True)
    )
    assert_same_bits(compact, full)


@pytest.mark.parametrize(
    "analysis",
    [
        partial(ss.dla, heads=True, token=tiny.END),
        partial(ss.cwa, target="n", allow_cut_off=True),
        partial(ss.logit_lens),
        partial(ss.probe),
        partial(ss.units, site="resid_mid"),
        lambda run: run["logits"][[5, 1], 1:3, [7, 2]].to_dataset(),
        lambda run: xr.Dataset({"v": ("unit", ss.fit_probe(run, site="resid_post", layer=2).direction().vector)}),
    ],
)
@pytest.mark.slow
def test_an_analysis_gives_the_same(runs, analysis):
    xr.testing.assert_allclose(*(analysis(run).drop_vars("run", errors="ignore") for run in runs), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "stays_compact"),
    [([], True), (["--prompts", "3:9"], True), (["--full"], False), (["--layers", "1,2"], False)],
)
@pytest.mark.slow
def test_an_export_stays_compact_unless_it_must_not(runs, cli, options, stays_compact):
    for run in runs:
        cli("export", run.path, run.name, *options)
    full, compact = (ss.open_run(f"{run.name}/tiny/{run.name}") for run in runs)
    assert_same_bits(compact, full)
    assert (stored_arrays(compact) != stored_arrays(full)) == stays_compact and not ss.verify("compact").damage


def test_without_weights_only_the_logits_are_out_of_reach(runs, tmp_path):
    ss.export(runs[1], tmp_path / "bare", weights=False)
    bare = ss.open_run(tmp_path / "bare/tiny/compact")
    np.testing.assert_array_equal(bare["resid_post"], runs[0]["resid_post"])
    with pytest.raises(ss.StepstoreError, match="exported with `weights=False`"):
        bare["logits"].compute()


@pytest.mark.slow
def test_a_compact_run_gives_patches_and_a_report(runs, cli):
    patches = [ss.Patch(ss.Target("resid_mid", 2), donor) for donor in runs]
    assert_same_run(*(ss.intervene(runs[0], each, name=f"p{n}", compute=QUIET) for n, each in enumerate(patches)), 0)
    cli("report", runs[1].path, "--out", "report.html")


def test_a_run_is_not_resumed_in_the_other_form(runs, prompt_rows):
    store, model = runs[0].path.removesuffix("/tiny/full"), runs[0].attrs["model"]["id"]
    with pytest.raises(ss.StepstoreError, match="compact False, not True"):
        record(store, model, prompt_rows, run="full", temperature=1.0, compact=True)


def test_a_model_that_sums_in_an_unknown_way_has_its_stream_stored(tmp_path, monkeypatch):
    monkeypatch.setattr("stepstore.extraction.engines.runner.find_summation", lambda *_: Summation("float32"))
    full, compact = pair(tmp_path, tiny.build())
    assert stored_arrays(full) - stored_arrays(compact) == {"logits"}
    assert_same_bits(compact, full)


def test_a_sum_that_turns_out_inexact_is_never_committed(tmp_path, monkeypatch):
    wrong_order = Summation("float32", "terms_first")
    monkeypatch.setattr("stepstore.extraction.engines.runner.find_summation", lambda *_: wrong_order)
    with pytest.raises(ss.StepstoreError, match=r"leave out `Recording\(compact=True\)`"):
        record(tmp_path, tiny.build(), compact=True)
    assert not len(ss.open_run(tmp_path / "llama/main", partial=True))
