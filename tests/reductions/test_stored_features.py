"""Functions of a site that are stored in its place, against NumPy and against the same functions derived later."""

from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import xarray as xr
from helpers import QUIET, record

import stepstore as ss
from stepstore.analysis.probes import estimators, samples
from stepstore.store.reading.reduced_sources import SparseSource

PLACE = {"site": "resid_post", "layer": 1}


class Sae(torch.nn.Module):
    def __init__(self, n_active=6):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.n_active = torch.nn.Linear(32, 300), n_active

    def encode(self, x):
        features = self.up(x).relu()
        return features * (features >= features.topk(self.n_active).values[:, -1:])


def replayed(run, store, name="reduced", **options):
    return ss.replay(run, store=store, name=name, recording=ss.Recording(**options), compute=QUIET)


@pytest.fixture(scope="module")
def sparse(run, tmp_path_factory):
    return replayed(run, tmp_path_factory.mktemp("sae"), derive={"sae": ss.Derived(Sae().encode, **PLACE, top=8)})


@pytest.fixture(scope="module")
def derived(run):
    return run.derive("sae", Sae().encode, **PLACE)


def test_functions_of_every_kind_equal_numpy(run, tmp_path):
    direction, probe = ss.Direction("mlp_out", 0, np.arange(32)), ss.fit_probe(run, **PLACE, kind="mlp")
    derive = {
        "along": direction,
        "score": probe,
        "norm": ss.Derived(lambda x: x.norm(dim=1), site="attn_out"),
        "sorted": ss.Derived(lambda x: np.sort(x.astype(float))[:, :3], site="embed"),
        "spread": ss.Derived(lambda x: x.std(axis=1) + x.max(axis=1), **PLACE),
        "deviation": ss.Derived(lambda x: x.std(axis=1), **PLACE),
        "doubled": ss.Derived(lambda x: x.mul_(2), **PLACE),
    }
    stored = replayed(run, tmp_path, derive=derive, sites=["resid_post"], layers=[1])
    unit = direction.vector / np.linalg.norm(direction.vector)
    expected = {
        "along": run["mlp_out"].sel(layer=0).to_numpy() @ unit,
        "score": probe(run["resid_post"].sel(layer=1).to_numpy()),
        "norm": np.linalg.norm(run["attn_out"].sel(layer=1), axis=-1),
        "sorted": np.sort(run["embed"])[..., :3],
        "spread": (stream := run["resid_post"].sel(layer=1).to_numpy()).std(-1) + stream.max(-1),
        "deviation": stream.std(-1),
        "doubled": 2 * run["resid_post"].sel(layer=1),
        "resid_post": run["resid_post"].sel(layer=1),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(xr.open_zarr(stored.path)[name].squeeze(), np.squeeze(values), atol=1e-3)
    assert stored["along"].dims == ("prompt", "step", "layer", "feature") and stored["along"]["layer"] == [0]
    assert ss.probe(stored, sites=["along"])["r2"]["layer"] == [0]
    assert "arange" not in Path(stored.path, "zarr.json").read_text()


def test_a_sparse_site_has_each_rows_largest_features(sparse, derived):
    expected, plain = derived["sae"].compute(), xr.open_zarr(sparse.path).compute()
    np.testing.assert_allclose(sparse["sae"], expected, atol=1e-4)
    index, value = (plain[name].sel(prompt=2, step=0, sae_layer=1).to_numpy() for name in ("sae_index", "sae_value"))
    row = expected.sel(prompt=2, step=0, layer=1).to_numpy()
    assert index.tolist() == [*np.argsort(-row)[:6], -1, -1]
    np.testing.assert_allclose(value, np.sort(row)[::-1][:8], atol=1e-4)


def test_analyses_equal_those_of_the_derived_site(sparse, derived):
    found, expected = (ss.most_active(run, site="sae", k=3) for run in (sparse, derived))
    assert found[["unit", "token"]].equals(expected[["unit", "token"]])
    np.testing.assert_allclose(found[["value", "density", "mean"]], expected[["value", "density", "mean"]], atol=1e-4)
    assert ss.most_active(sparse, site="sae", unit=[250, 7], k=3)["unit"].unique().tolist() == [7, 250]
    for analyse in (lambda run: ss.units(run, site="sae"), lambda run: ss.probe(run, sites=["sae"], alpha=10)):
        np.testing.assert_allclose(analyse(sparse)["r2"], analyse(derived)["r2"], atol=2e-3)
    assert ss.fit_probe(derived, site="sae", alpha=10).predict(sparse).notnull().any()
    for batch in ss.RowBatches(sparse, site="sae", batch_size=50):
        rows = {name: xr.DataArray(batch[name]) for name in ("prompt", "step")}
        np.testing.assert_allclose(batch["values"], derived["sae"].sel(layer=1).compute().sel(rows), atol=1e-4)


def test_units_and_examples_never_fill_in_most_zeros(sparse, monkeypatch):
    monkeypatch.setattr("stepstore.analysis.probes.binned._EDGE_BYTES", 0)
    monkeypatch.setattr("stepstore.analysis.probes.binned._FEWEST_EDGE_ROWS", 40)
    dense = ss.units(sparse.derive("copy", np.copy, site="sae"), site="copy")["r2"].compute()
    filled, read = [], SparseSource.read
    monkeypatch.setattr(
        SparseSource, "read", lambda source, *args: (filled.append(len(args[0])), read(source, *args))[1]
    )
    np.testing.assert_allclose(ss.units(sparse, site="sae")["r2"], dense, atol=1e-9)
    ss.most_active(sparse, site="sae")
    assert sum(filled) < sparse["n_steps"].sum() * 0.8


@pytest.mark.parametrize(("kind", "target"), [("ridge", "step"), ("logistic", "group")])
def test_probes_keep_all_rows_that_would_not_fit_with_their_zeros(sparse, monkeypatch, kind, target):
    monkeypatch.setattr("stepstore.analysis.probes.ridge._WIDEST", 100)
    options = {"site": "sae", "kind": kind, "target": target, "alpha": 10 if kind == "ridge" else None}
    expected = ss.fit_probe(sparse, **options)
    for module in (samples, estimators):
        monkeypatch.setattr(module, "IN_MEMORY_BYTES", 20_000)
    values = sparse["sae"].sel(layer=1, step=0).to_numpy()
    np.testing.assert_allclose(ss.fit_probe(sparse, **options)(values), expected(values), atol=0.05)


def test_a_top_that_cuts_off_features_says_how_often(run, tmp_path):
    n_active = (run["resid_post"].sel(layer=1) > 0).sum("unit").to_numpy()
    counts = f"at {(n_active > 16).sum()} of the {int(run['n_steps'].sum())} steps .* takes `top={n_active.max()}`"
    with pytest.warns(UserWarning, match=counts):
        replayed(run, tmp_path, derive={"relu": ss.Derived(torch.relu, **PLACE, top=16)})


def test_a_changed_function_is_refused_and_the_same_one_resumes(sparse, run):
    store = Path(sparse.path).parents[1]
    replayed(run, store, derive={"sae": ss.Derived(Sae().encode, **PLACE, top=8)})
    for other in (ss.Derived(Sae(7).encode, **PLACE, top=8), ss.Derived(Sae().encode, **PLACE, top=9)):
        with pytest.raises(ss.StepstoreError, match=r"exists with other functions in `Recording\.derive`"):
            replayed(run, store, derive={"sae": other})


@pytest.mark.parametrize(
    ("name", "derived", "message"),
    [
        ("f", ss.Derived(lambda x: x[:, :, None], **PLACE), "returned the shape"),
        ("f", ss.Derived(lambda x: x - x.mean(0), **PLACE), "treat each row by itself"),
        ("f", ss.Derived(torch.log, **PLACE), "not finite at prompt 0, step 0"),
        ("f", ss.Derived(torch.abs, **PLACE, top=33), "has 32 features"),
        ("f", ss.Derived(torch.abs), "needs a site"),
        ("f", ss.Direction("resid_post", 1, np.ones(32), "another"), "any_model"),
        ("f", ss.Direction("resid_post", 1, np.ones(3)), "has 3 units"),
        *((name, ss.Derived(torch.abs, **PLACE), "cannot name") for name in ("../f", "Token", "col_x", "edit", "unit")),
    ],
)
def test_a_faulty_function_leaves_no_run(tmp_path, model_folder, name, derived, message):
    with pytest.raises(ss.StepstoreError, match=message):
        record(tmp_path, model_folder, derive={name: derived})
    assert not (tmp_path / "tiny/main").exists()


def test_a_later_fault_is_never_committed(tmp_path, run):
    values = run["resid_post"].sel(layer=1, unit=0).compute()
    prompt = int(values.max("step").argmax("prompt"))
    limit = float(values.max()) - 1e-3
    with pytest.raises(ss.StepstoreError, match=f"not finite at prompt {prompt}, step"):
        replayed(run, tmp_path, derive={"f": ss.Derived(lambda x: (limit - x[:, 0]).log(), **PLACE)})
    assert prompt not in ss.open_run(tmp_path / "tiny/reduced", partial=True).prompts


def test_the_command_line_stores_saved_functions(run, model_folder, cli):
    ss.fit_probe(run, **PLACE).save("my probe.json")
    Path("p.txt").write_text("\n".join(tiny.PROMPTS), "utf-8")
    command = ["extract", "p.txt", "store", "--model", model_folder, "--derive", "my probe.json", "--dla"]
    assert "about" in cli(*command, "--dry-run").out
    cli(*command, "--max-new-tokens", 5, "--pool", "max", "--sites", "embed")
    shown = cli("info", "store/tiny/main").out
    assert "Derived: my_probe, 1 features of resid_post" in shown and "Pooled: embed, max of each text" in shown
    assert "value" in cli("active", "store/tiny/main", "--site", "my_probe", "--unit", 0).out
    cli("probe", "store/tiny/main", "--pool", "mean", fails="with --pool max; ask for just that")


def test_a_probe_of_a_function_of_stored_features_refuses_other_features(sparse, run, tmp_path):
    other = replayed(run, tmp_path, derive={"sae": ss.Derived(Sae(7).encode, **PLACE, top=8)})
    with pytest.raises(ss.StepstoreError, match="derives 'sae' with another function"):
        ss.probe(sparse.derive("log", np.log1p, site="sae"), sites=["log"], transfer=other, allow_trained=True)


@pytest.mark.filterwarnings("ignore:.*cuts off active")
def test_a_probe_takes_another_top_only_where_none_cuts_anything_off(run, derived, sparse, tmp_path):
    cut, also_cut = (
        replayed(run, tmp_path, f"top{top}", derive={"sae": ss.Derived(Sae().encode, **PLACE, top=top)})
        for top in (2, 3)
    )
    features = Sae().encode(torch.tensor(run["resid_post"].sel(layer=1, step=0).to_numpy())).detach().numpy()
    largest_two = np.where(features >= np.sort(features)[:, -2:-1], features, 0)

    def applied(probe, values):
        ((matrix, bias),) = probe.weights
        return (values @ matrix + bias)[:, 0]

    for fitted_on, applied_to, values in [
        (derived, sparse, features),
        (sparse, derived, features),
        (cut, cut, largest_two),
    ]:
        probe = ss.fit_probe(fitted_on, site="sae", alpha=10)
        np.testing.assert_allclose(probe.predict(applied_to).sel(step=0), applied(probe, values), atol=1e-3)
        assert not np.allclose(applied(probe, features), applied(probe, largest_two), atol=0.1)

    for fitted_on, applied_to in [(derived, cut), (sparse, cut), (cut, derived), (cut, also_cut)]:
        ss.fit_probe(fitted_on, site="sae", alpha=10).save(tmp_path / "probe.json")
        probe = ss.Probe.load(tmp_path / "probe.json")
        with pytest.raises(ss.StepstoreError, match=r"2 largest features.*the same `top=`"):
            probe.predict(applied_to)
        with pytest.raises(ss.StepstoreError, match="the same `top=`"):
            applied_to.derive("score", probe)
        with pytest.raises(ss.StepstoreError, match="the same `top=`"):
            ss.probe(fitted_on, sites="sae", transfer=applied_to, allow_trained=True)
    with pytest.raises(ss.StepstoreError, match="the same `top=`"):
        ss.probe(sparse.derive("log", np.log1p, site="sae"), sites="log", transfer=cut, allow_trained=True)


def test_a_function_of_features_is_transferred_to_a_run_that_holds_them_in_another_form(sparse, derived):
    with_log = sparse.derive("log", np.log1p, site="sae")
    options = {"sites": "log", "alpha": 10, "allow_trained": True}
    found, expected = (ss.probe(with_log, transfer=other, **options)["r2_transfer"] for other in (derived, sparse))
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_probe_as_a_function_refuses_other_features(run, derived):
    other = run.derive("sae", Sae(7).encode, **PLACE)
    with pytest.raises(ss.StepstoreError, match="derives 'sae' with another function"):
        other.derive("score", ss.fit_probe(derived, site="sae", alpha=10))


def test_no_name_of_a_function_disturbs_a_compact_run(run, tmp_path):
    options = {"sites": run.sites, "logits": "full", "compact": True}
    stored = replayed(run, tmp_path, derive={"final": ss.Derived(torch.abs, **PLACE)}, **options)
    np.testing.assert_allclose(stored["logits"], run["logits"], atol=1e-3)
