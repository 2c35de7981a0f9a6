"""Sites that are functions of other sites, and the top examples of all their features, against NumPy."""

import pickle
from pathlib import Path
from typing import NamedTuple

import dask
import numpy as np
import pytest
import tiny
import torch
from distributed import Client, LocalCluster
from helpers import record
from planted import U_SHAPED, planted_run

import stepstore as ss

LAYER_1 = {"site": "attn_out", "layer": 1}
WEIGHTS = np.random.default_rng(0).normal(size=(12, 40)).astype(np.float32) * (np.arange(40) != 4)


def encode(values):
    """Give sparse features, of which number 4 is never active."""
    return np.maximum(values @ WEIGHTS - 15, 0)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return planted_run(tmp_path_factory.mktemp("planted") / "m/r")


def test_a_derived_site_is_lazy_and_never_written(planted, reads):
    files = sorted(Path(planted.path).rglob("*"))
    run = planted.derive("sae", encode, site="attn_out").derive("total", lambda x: x.sum(axis=1), site="sae", layer=1)
    reads.clear()
    lazy = run.select([5, 30])["sae"]
    assert lazy.dims == ("prompt", "step", "layer", "feature") and not any("attn_out" in path for path, _ in reads)
    expected = encode(planted["attn_out"].to_numpy())
    np.testing.assert_allclose(lazy, expected[[5, 30]], atol=1e-4)
    np.testing.assert_allclose(run["total"].sel(layer=1, feature=0), expected[:, :, 1].sum(axis=-1), atol=1e-3)
    assert sorted(Path(planted.path).rglob("*")) == files and "sae" not in planted and "sae" in run.sites


def test_analyses_take_a_derived_site(planted):
    run = planted.derive("size", np.abs, **LAYER_1)
    linear = ss.probe(run, sites=["attn_out", "size"], layers=[1]).compute()["r2"][:, 0]
    assert linear[0] < 0.85 and linear[1] > 0.95  # Only the size of the U-shaped unit is linear in the step.
    ranking = ss.units(run, site="size").compute()
    assert ss.to_table(ranking)["unit"][0] == U_SHAPED and len(ss.plot_units(ranking, run, k=2).axes) == 2
    assert ss.fit_probe(run, site="size").held_out_score == pytest.approx(linear[1].item())
    assert ss.pca(run, site="size")["loading"][0].argmax("unit") == U_SHAPED
    batches = pickle.loads(pickle.dumps(ss.RowBatches(planted.derive("x", lambda x: x**2, **LAYER_1), site="x")))
    total = sum(batch["values"].sum() for batch in batches)
    assert total == pytest.approx(float((planted["attn_out"][:, :, 1] ** 2).sum()), rel=1e-5)
    with pytest.raises(ss.StepstoreError, match="with Add or Apply"):
        ss.top_units(ranking, 1)


def test_directions_and_probes_are_functions(planted):
    probe, vector = ss.fit_probe(planted, **LAYER_1), np.arange(12.0)
    run = planted.derive("guess", probe).derive("along", ss.Direction("attn_out", 1, vector))
    np.testing.assert_allclose(run["guess"][:, :, 0, 0], probe.predict(planted), atol=1e-4)
    expected = planted["attn_out"][:, :, 1].to_numpy() @ vector / np.linalg.norm(vector)
    np.testing.assert_allclose(run["along"][:, :, 0, 0], expected, atol=1e-4)


class TopK(NamedTuple):
    top_acts: torch.Tensor
    top_indices: torch.Tensor
    pre_acts: torch.Tensor


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.tensor(WEIGHTS, dtype=torch.float64))

    def forward(self, values):
        return (values @ self.weights - 15).relu()

    def top_k(self, values):
        return TopK(*self(values).topk(35), self(values))

    def sparse(self, values):
        return self(values).to_sparse()


@pytest.mark.parametrize("fn", [Encoder(), Encoder().top_k, Encoder().sparse, lambda x: Encoder()(x.double())])
def test_functions_of_tensors_get_tensors(planted, fn):
    found = planted.derive("sae", fn, **LAYER_1)["sae"]
    np.testing.assert_allclose(found, encode(planted["attn_out"][:, :, 1:].to_numpy()), atol=1e-4)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x.T, r"returned the shape \(12, 11\)"),
        (lambda x: x[:, :, None], "returned the shape"),
        (lambda x: x @ x.T, "depends on its rows"),
        (lambda x: x.sum(), "returned the shape"),
        (lambda x: (x, x), "returned a tuple"),
        (lambda x: None, "returned a NoneType"),
        (lambda x: x @ np.ones((5, 2)), "failed on .* mismatch"),
        (lambda x: np.where(abs(x) > 25, np.nan, x), r"returned nan for feature 7 at prompt \d+, step 2\d"),
        (lambda x: x.astype(float) * 1e300, "inf for feature"),
        ("sae.pt", "cannot be called"),
    ],
)
def test_a_wrong_function_gets_one_line(planted, fn, message):
    with pytest.raises(ss.StepstoreError, match=message) as raised:
        ss.units(planted.derive("wrong", fn, **LAYER_1), site="wrong").compute()
    assert "\n" not in str(raised.value)


def test_a_function_that_mixes_rows_gets_a_warning_and_taken_names_are_refused(planted):
    with pytest.raises(ss.StepstoreError, match="treat each row by itself"):
        planted.derive("centred", lambda x: x - x.mean(axis=0), **LAYER_1)
    for name in ("mlp_out", "token", "step"):
        with pytest.raises(ss.StepstoreError, match="cannot name"):
            planted.derive(name, np.abs, **LAYER_1)


@pytest.mark.parametrize("scale", [1, 0.3], ids=["dense", "sparse"])
@pytest.mark.parametrize("sign", ["positive", "negative", "both"])
def test_one_pass_finds_every_features_examples(planted, monkeypatch, sign, scale):
    monkeypatch.setattr("stepstore.reducing.loop.BATCH_BYTES", 1)
    monkeypatch.setattr("stepstore.reducing.tasks.FEWEST_TASK_VALUES", 1)
    run = planted.derive(
        "sae", lambda x: encode(scale * x) - encode(-scale * x)[:, ::-1] * (np.arange(40) != 4), **LAYER_1
    )
    table, values = ss.most_active(run, site="sae", k=5, sign=sign), run["sae"][:, :, 0].to_numpy()
    assert table["unit"].unique().tolist() == list(range(40))
    assert (0 < table.groupby("unit")["density"].first().mean() < 0.025) == (scale < 1)
    for unit, rows in table.groupby("unit"):
        own = values[..., unit][~np.isnan(values[..., unit])]
        strength = {"positive": own, "negative": -own, "both": abs(own)}[sign]
        listed = rows.dropna(subset="value")
        np.testing.assert_allclose(abs(listed["value"]), np.sort(strength[strength > 0])[::-1][:5], atol=1e-4)
        at = values[listed["prompt"].to_numpy(int), listed["step"].to_numpy(int), unit]
        np.testing.assert_allclose(listed["value"], at, atol=1e-4)
        np.testing.assert_allclose(rows[["density", "mean"]].iloc[0], [(own != 0).mean(), own.mean()], atol=1e-5)


def test_prompt_positions_are_derived_and_shown_in_context(tmp_path):
    run = record(tmp_path, tiny.build(), prompt_steps="all").derive("twice", lambda x: 2 * x, site="mlp_out", layer=0)
    np.testing.assert_array_equal(run.prefill["twice"][:, :, 0], 2 * run.prefill["mlp_out"][:, :, 0])
    for row in ss.most_active(run, site="twice", steps="all", k=1, context=2).itertuples():
        assert row.text == row.read_token + row.token or not row.text.isascii() or "<" in row.token + row.read_token


def test_a_derived_site_is_computed_on_workers(planted):
    run = planted.derive("size", lambda x: abs(x), **LAYER_1)
    lazy = ss.probe(run, sites=["size"], folds=3)["r2"], run["size"].mean()
    expected = dask.compute(*lazy), ss.most_active(run, site="size")
    options = {"n_workers": 1, "processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster):
        assert [each.item() for each in dask.compute(*lazy)] == pytest.approx([each.item() for each in expected[0]])
        assert ss.most_active(run, site="size").equals(expected[1])
