"""A new site needs only its record, and an analysis needs only a source of rows."""

from dataclasses import dataclass

import numpy as np
import pytest
import tiny
import torch
import xarray as xr
from helpers import QUIET, record, texts

import stepstore as ss
from stepstore.store.format.array_records import ARRAYS, record_of_site
from stepstore.store.format.sites import SITES, Site
from stepstore.store.reading.run_sources import RunSources


def add_site(monkeypatch, site):
    """Do what one more entry in `SITES` does when the package is imported."""
    monkeypatch.setitem(SITES, site.name, site)
    monkeypatch.setitem(ARRAYS, site.name, record_of_site(site))


@pytest.fixture
def with_new_site(tmp_path, monkeypatch, model_folder):
    """A run that records the input of each MLP, a site that stepstore does not have."""
    add_site(monkeypatch, Site("mlp_in", "mlp", "input", is_default=False))
    return record(tmp_path / "store", model_folder, sites=["mlp_in"])


def test_a_new_site_is_recorded(with_new_site):
    model, seen = tiny.build(), []
    model.model.layers[1].mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    stored = xr.open_zarr(with_new_site.path)["mlp_in"].sel(layer=1).to_numpy()
    for values, (ids, tokens) in zip(stored, texts(with_new_site), strict=True):
        model(torch.tensor([ids + tokens[:-1]]))
        np.testing.assert_allclose(values[: len(tokens)], seen[-1][len(ids) - 1 :], atol=1e-4)


def test_a_new_site_is_edited(with_new_site):
    # This MLP has no biases, so a zero input gives a zero output.
    by_input, by_output = (
        ss.intervene(with_new_site, ss.Zero(ss.Target(site, 1)), name=site, compute=QUIET)
        for site in ("mlp_in", "mlp_out")
    )
    assert texts(by_input) == texts(by_output) != texts(with_new_site)


def test_a_new_site_is_analysed_and_exported(with_new_site, tmp_path):
    values = with_new_site["mlp_in"].sel(layer=1)
    assert ss.probe(with_new_site)["site"].to_numpy().tolist() == ["mlp_in"]
    found = ss.most_active(with_new_site, site="mlp_in", layer=1, unit=3, k=1)
    assert abs(found["value"][0]) == abs(values[..., 3]).max()
    ss.export(with_new_site, tmp_path / "copy", layers=[1], progress=False)
    xr.testing.assert_equal(ss.open_run(tmp_path / "copy/tiny/main")["mlp_in"].sel(layer=1), values)


def test_dla_adds_up_after_an_edit_of_a_new_stream_site(own_run, monkeypatch):
    add_site(monkeypatch, Site("resid_pre", "module", "input", is_summed_stream=True))
    edits = [ss.Zero(ss.Target("resid_pre", layer, [1, 2]), steps="0:") for layer in (0, 1)]
    result = ss.dla(ss.intervene(own_run, edits, name="e", recording=ss.Recording(), compute=QUIET)).compute()
    assert abs(result["edit"]).max("step").min() > 0 and abs(result["remainder"]).max() < 1e-3


@dataclass(frozen=True)
class Doubled:
    stored: object

    @property
    def width(self):
        return self.stored.width

    def stored_reads(self, rows):
        return self.stored.stored_reads(rows)

    def read(self, rows, units=None):
        return 2 * self.stored.read(rows, units)


ANALYSES = {
    "dla": lambda run: ss.dla(run)["mlp"].to_numpy(),
    "dla by head": lambda run: ss.dla(run, heads=True)["attn"].to_numpy(),
    "most_active": lambda run: ss.most_active(run, site="mlp_out", layer=1, unit=3)["value"],
    "direction": lambda run: ss.difference_of_means(run, site="embed", layer=0, of="step>2", minus="step<=2").vector,
    "batches": lambda run: next(iter(ss.RowBatches(run, site="resid_mid", layer=1)))["values"],
    "probe": lambda run: 1 / ss.fit_probe(run, site="attn_out", layer=1).weights[0][0],
}


@pytest.mark.parametrize("name", ANALYSES)
def test_an_analysis_takes_its_values_from_the_source(run, monkeypatch, name):
    expected, source = 2 * ANALYSES[name](run), RunSources.of_site
    monkeypatch.setattr(RunSources, "of_site", lambda *args: Doubled(source(*args)))
    np.testing.assert_allclose(ANALYSES[name](run), expected, rtol=1e-5)
