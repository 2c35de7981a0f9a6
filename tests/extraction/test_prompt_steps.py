"""Prompt positions as negative steps: recording, storing, analysing and editing them."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import xarray as xr
from helpers import QUIET, assert_same_run, lists, record, texts

import stepstore as ss
from stepstore.extraction.decoding.memory import MemoryPlan
from stepstore.extraction.engines.packed import PackedEngine

SHARED = "Long ago, in a land where every prompt began in the same way, "
NAMES = ["Ann", "Bo", "Zoë", "Ann", "Maximilian", "Eve", "Bo", "Ann", "Io", "Kim", "Lu"]
ROWS = [
    {"prompt": f"{SHARED * (i % 3 > 0)}Anna met {name}{' by a dog' * (i % 4)}", "who": name, "n": i % 2}
    for i, name in enumerate(NAMES)
]
ROWS += [ROWS[1], {"prompt": "Io", "who": "Io", "n": 0}]


@pytest.fixture(scope="module")
def whole(tmp_path_factory, model_folder):
    return record(
        tmp_path_factory.mktemp("prompts") / "store", model_folder, ROWS, prompt_steps="all", max_new_tokens=5
    )


@torch.inference_mode()
def assert_prefill_matches(run, model, depth=10**6):
    """Compare what plain xarray finds with one plain pass over each prompt."""
    stored = xr.open_zarr(f"{run.path}/prefill").compute()
    prompts = lists(run["input_ids"])
    assert stored["step"].to_numpy().tolist() == list(range(-min(depth, max(map(len, prompts)) - 1), 0))
    for prompt, ids in enumerate(prompts):
        out, count = model(torch.tensor([ids]), output_hidden_states=True), min(depth, len(ids) - 1)
        own, kept = stored.isel(prompt=prompt), slice(len(ids) - 1 - count, len(ids) - 1)
        before, own = own.sel(step=slice(None, -count - 1)), own.sel(step=slice(-count, None))
        loss = out.logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        np.testing.assert_allclose(own["logits"], out.logits[0, kept], atol=1e-3)
        np.testing.assert_allclose(own["resid_post"].sel(layer=0), out.hidden_states[1][0, kept], atol=1e-3)
        np.testing.assert_allclose(own["token_logprob"], loss[kept], atol=1e-3)
        assert own["token"].to_numpy().tolist() == ids[1:][kept]
        assert before["mlp_out"].isnull().all() and before["end_prob"].isnull().all() and (before["token"] == -1).all()


def joined(run, name):
    return xr.concat([run.prefill[name], run[name]], "step").compute()


def test_all_positions_equal_a_plain_pass_and_change_no_text(whole, model_folder, tmp_path):
    assert_prefill_matches(whole, tiny.build())
    assert_same_run(whole, record(tmp_path, model_folder, ROWS, max_new_tokens=5), 1e-3)
    xr.testing.assert_equal(whole.prefill.compute(), xr.open_zarr(whole.path, group="prefill").compute())
    assert "main" in xr.open_datatree(Path(whole.path).parents[1], engine="zarr")["tiny"]


@pytest.mark.parametrize(
    ("family", "depth", "options"),
    [
        ("llama", 3, {}),
        ("mistral", 20, {"beams": 2}),
        ("gpt2", "all", {"max_new_tokens": 1, "batch_size": 64}),
        ("llama", "all", {"replay": "who"}),
        ("lfm2", "all", {}),
        ("bloom", 20, {"repetition_penalty": 1.5}),
    ],
)
@pytest.mark.slow
def test_every_engine_and_decoding_records_them(tmp_path, family, depth, options):
    model, options = tiny.build(family), {"max_new_tokens": 4, **options}
    with warnings.catch_warnings(action="ignore"):
        run = record(tmp_path, model, ROWS, prompt_steps=depth, **options)
        assert texts(run) == texts(record(tmp_path, model, ROWS, run="plain", sites=[], **options))
    assert_prefill_matches(run, model, *[depth] * (depth != "all"))


@pytest.mark.parametrize("seed", range(3))
def test_any_lengths_survive_small_passes_a_small_cache_and_a_lack_of_memory(tmp_path, monkeypatch, seed):
    random, calls, advance = np.random.default_rng(seed), [], PackedEngine.advance
    model = tiny.build(max_position_embeddings=1024)
    loaded = ss.load_model(model, tiny.tokenizer())
    lengths = [1, *random.integers(2, 40, 8), random.integers(270, 600)]
    prompts = [random.integers(0, 250, n).tolist() for n in random.permutation(lengths)]

    def failing_once(engine, counts):
        calls.append(counts)
        if len(calls) == 2:
            raise MemoryError
        return advance(engine, counts)

    monkeypatch.setattr(MemoryPlan, "replay_rows", lambda _: 32)
    monkeypatch.setattr(MemoryPlan, "cache_tokens", lambda *_: 900)
    monkeypatch.setattr(PackedEngine, "advance", failing_once)
    run = record(tmp_path, loaded, prompts, prompt_steps="all", max_new_tokens=3, batch_size=6)
    assert_prefill_matches(run, model)
    assert ss.verify(tmp_path, progress=False).damage == [] and max(map(sum, calls)) == 32


def test_the_estimate_counts_them(whole, model_folder):
    options = {"decoding": ss.Decoding(max_new_tokens=5), "compute": QUIET, "chat": False, "model": model_folder}
    estimate = ss.estimate(ROWS, recording=ss.Recording(prompt_steps="all"), **options)
    assert estimate.files == pytest.approx(len(list(Path(whole.path).rglob("*"))), abs=2)
    assert estimate.bytes > 5 * ss.estimate(ROWS, **options).bytes


def test_a_compact_run_derives_them(whole, model_folder, tmp_path):
    compact = record(tmp_path / "a", model_folder, ROWS, prompt_steps="all", max_new_tokens=5, compact=True)
    assert "logits" not in xr.open_zarr(f"{compact.path}/prefill")
    xr.testing.assert_allclose(compact.prefill.compute(), whole.prefill.compute(), atol=1e-4)
    ss.export(compact, tmp_path / "b", full=True, progress=False)
    assert_prefill_matches(ss.open_run(tmp_path / "b/tiny/main"), tiny.build())


def test_damage_is_found_and_the_same_call_mends_it(whole, model_folder, tmp_path):
    shutil.copytree(Path(whole.path).parents[1], store := tmp_path / "store")
    next(store.glob("tiny/main/prefill/mlp_out/c.1.*")).unlink()
    (store / "tiny/main/prefill/zarr.json").unlink()
    with pytest.raises(ss.DamagedStoreError, match="prefill/mlp_out"):
        ss.dla(store / "tiny/main", steps="all").compute()
    assert {damage.prompts for damage in ss.verify(store, repair=True, progress=False).damage} == {None, range(4, 8)}
    assert ss.open_run(store / "tiny/main", partial=True).prefill.sizes["prompt"] == len(ROWS) - 4
    with pytest.raises(ss.StepstoreError, match="prompt_steps 'all', not 3"):
        record(store, model_folder, ROWS, prompt_steps=3, max_new_tokens=5)
    assert_prefill_matches(record(store, model_folder, ROWS, prompt_steps="all", max_new_tokens=5), tiny.build())
    assert ss.verify(store, progress=False).damage == []


@pytest.mark.parametrize(
    ("name", "prompts", "layers"),
    [("a", None, None), ("a.zip", [0, 3, 6, 9, 12], [1]), ("a.h5", [1, 2, 3, 4, 12], None)],
)
def test_an_export_has_them(whole, tmp_path, name, prompts, layers):
    ss.export(whole, tmp_path / name, prompts=prompts, layers=layers, progress=False)
    if name.endswith(".h5"):
        copy = xr.open_dataset(tmp_path / name, group="tiny/main/prefill")
    else:
        copy = ss.open_run(tmp_path / name / "tiny/main").prefill
        assert ss.verify(tmp_path / name, progress=False).damage == []
    expected = whole.select(prompts or range(len(ROWS))).prefill.sel(layer=layers or [0, 1]).compute()
    expected = expected.isel(step=(expected["token"] >= 0).any("prompt").to_numpy())
    xr.testing.assert_equal(copy.compute().drop_vars("prompt"), expected.drop_vars("prompt"))


@pytest.mark.parametrize(
    ("steps", "first", "last"), [("all", None, None), ("-5:", -5, None), (-3, -3, -3), ("-70:2", -70, 1)]
)
def test_dla_and_the_lens_give_the_logits_there(whole, tmp_path, steps, first, last):
    expected = joined(whole, "token_logit").sel(step=slice(first, last)).reset_coords(drop=True)
    result = ss.dla(whole, heads=True, steps=steps)
    totals = ss.to_table(result).query("component != 'remainder'").groupby(["prompt", "step"])["value"].sum()
    assert totals.index.tolist() == expected.to_series().dropna().index.tolist()
    np.testing.assert_allclose(totals, expected.to_series().dropna(), atol=1e-3)
    lens = ss.logit_lens(whole, steps=steps, minus=7)["logit"].sel(layer=1)
    np.testing.assert_allclose(lens, expected - joined(whole, "logits")[..., 7], atol=1e-3)
    ss.save(result, tmp_path / "dla.zarr")
    xr.testing.assert_allclose(ss.open_result(tmp_path / "dla.zarr")["attn"], result["attn"], atol=1e-5)
    with pytest.raises(ss.StepstoreError, match="lost prompts or steps"):
        ss.cwa(result, target="n")


def test_runs_with_other_prompt_lengths_line_up_by_step(whole, tmp_path):
    ss.export(whole, tmp_path / "b", prompts=[0, 3], progress=False)
    short = ss.open_run(Path(tmp_path / "b/tiny/main").rename(tmp_path / "b/tiny/short"))
    both = ss.to_table(ss.logit_lens([whole, short], steps="all")).set_index(["run", "prompt", "step", "layer"])[
        "logit"
    ]
    assert len(both["short"]) == len(both["main"].loc[[0, 3]])
    np.testing.assert_allclose(both["short"], both["main"].loc[[0, 3]], atol=1e-5)


def test_rows_come_from_the_right_positions(whole):
    values = joined(whole, "mlp_out").sel(layer=1)
    batch = next(iter(ss.RowBatches(whole, site="mlp_out", layer=1, steps="all", batch_size=10**4)))
    assert len(batch["step"]) == values[..., 0].count()
    np.testing.assert_array_equal(
        batch["values"], values.sel({dim: xr.Variable("row", batch[dim]) for dim in ("prompt", "step")})
    )

    direction = ss.difference_of_means(whole, site="mlp_out", layer=1, of="step<0", minus="step>=0")
    early, late = (values.sel(step=part).mean(["prompt", "step"]) for part in (slice(None, -1), slice(0, None)))
    np.testing.assert_allclose(direction.vector, early - late, atol=1e-4)

    (best,) = ss.most_active(whole, site="mlp_out", layer=1, unit=3, k=1, steps="-9:-1").to_dict("records")
    assert abs(best["value"]) == abs(values.sel(step=slice(-9, -2))[..., 3]).max()
    assert best["text"] == tiny.tokenizer().decode(texts(whole)[best["prompt"]][0][: best["step"] + 1][-24:])

    fitted = ss.fit_probe(whole, site="mlp_out", layer=1, target="position", steps="prompt")
    expected = values.sel(step=slice(None, 0)).to_numpy() @ fitted.weights[0][0][:, 0] + fitted.weights[0][1]
    np.testing.assert_allclose(fitted.predict(whole, steps="prompt"), expected, atol=1e-2)
    scores = ss.probe(whole, sites=["mlp_out"], layers=[1], target="position", steps="prompt").compute()
    assert scores["r2"].item() == pytest.approx(fitted.held_out_score) and scores["held_out"].sel(step=-2).any()
    assert ss.units(whole, site="embed", steps="prompt").attrs["n_rows"] == whole["n_input"].sum()


def last_token_of_the_name(row):
    """Return the step of the name's last token. `Ann` must not be found in `Anna`."""
    return -len(tiny.tokenizer()(row["prompt"].rpartition(row["who"])[2], add_special_tokens=False)["input_ids"])


def test_a_column_names_a_position_in_each_prompt(whole):
    expected = [last_token_of_the_name(row) for row in ROWS]
    assert whole.tokens(steps="@who")["step"].tolist() == expected and len(set(expected)) == 4
    table = ss.to_table(ss.logit_lens(whole, steps="@Who", layers=[1]))
    assert table["step"].tolist() == expected
    np.testing.assert_allclose(table["logit"], whole.tokens(steps="@who")["token_logit"], atol=1e-3)
    with pytest.raises(ss.StepstoreError, match="Prompt 0 does not contain '0', its 'n'"):
        ss.dla(whole, steps="@n")


def test_a_text_that_occurs_twice_is_reported(tmp_path, model_folder):
    run = record(tmp_path, model_folder, [{"prompt": "Bo and Bo.", "who": " Bo"}], prompt_steps=1, chat=True)
    with pytest.raises(ss.StepstoreError, match="@who:first or @who:last"):
        run.tokens(steps="@who")
    with pytest.raises(ss.StepstoreError, match=r"step -4.*prompt_steps=4"):
        run.tokens(steps="@who:last")


def test_a_position_that_was_not_recorded_names_the_option(run, model_folder, tmp_path, cli):
    short = record(tmp_path / "s", model_folder, ROWS, prompt_steps=2, max_new_tokens=2)
    edit = ["--site", "mlp_out", "--layer", 0, "--run", "x", "--patch", short.path]
    for command in (["dla"], ["probe"], ["active", "--site", "embed", "--unit", 0], ["intervene", *edit]):
        cli(command[0], short.path, *command[1:], "--steps=-3:", fails="--prompt-steps 3")
    cli("lens", run.path, "--steps", "prompt", fails="--prompt-steps all")
    cli("lengths", short.path, "--target", "n", "--steps=-1:", fails="lie in the prompt")
    cli("extract", "p.txt", "s", "--model", model_folder, "--prompt-steps", "some", fails="all or a positive number")
    with pytest.warns(UserWarning, match="no step before -2"):
        assert ss.dla(short, steps="all")["step"][0] == -2


@torch.inference_mode()
def logits_with(ids, change):
    """Return the last logits of a plain pass in which `change` alters the (position, unit) output of the first MLP."""
    model = tiny.build()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: (change(output[0]), None)[1])
    return model(torch.tensor([ids])).logits[0, -1].numpy()


def edited_logits(run, edit, tmp_path, **recording):
    recording = ss.Recording(sites=[], **recording)
    options = {"store": tmp_path, "recording": recording, "decoding": ss.Decoding(max_new_tokens=1), "compute": QUIET}
    return ss.intervene(run, edit, name="e", **options)["logits"][:, 0].to_numpy()


@pytest.mark.parametrize("steps", ["-4:-1", ":0", "@who"])
@pytest.mark.parametrize("prompt_steps", [None, 2])
def test_an_edit_changes_only_its_positions(whole, tmp_path, steps, prompt_steps):
    found = edited_logits(
        whole, ss.Scale(ss.Target("mlp_out", 0), -3, steps=steps), tmp_path, prompt_steps=prompt_steps
    )
    for row, (ids, _), logits in zip(ROWS, texts(whole), found, strict=True):
        where = {"-4:-1": slice(-5, -2), ":0": slice(-1), "@who": last_token_of_the_name(row) - 1}[steps]
        np.testing.assert_allclose(logits, logits_with(ids, lambda x, where=where: x[where].mul_(-3)), atol=1e-3)


def test_a_donor_is_aligned_at_the_end_and_says_so(whole, tmp_path):
    pairs, donated = {0: 4, 1: 12, 2: 3}, joined(whole, "mlp_out").sel(layer=0, step=slice(None, 0))
    edit = ss.Patch(ss.Target("mlp_out", 0), whole.select(list(pairs.values())), steps="all")
    with pytest.warns(UserWarning, match="3 prompts .* aligned at the end"):
        found = edited_logits(whole.select(list(pairs)), edit, tmp_path)
    for (own, donor), logits in zip(pairs.items(), found, strict=True):
        ids = texts(whole)[own][0]
        values = torch.tensor(donated.sel(prompt=donor).dropna("step").to_numpy())[-len(ids) :]
        np.testing.assert_allclose(logits, logits_with(ids, lambda x, v=values: x[-len(v) :].copy_(v)), atol=1e-3)


def test_a_mean_counts_the_prompt_positions_that_it_replaces(whole, tmp_path):
    edit = ss.Mean(ss.Target("mlp_out", 0), steps="-3:")
    vector = ss.intervene(whole, edit, name="e", store=tmp_path, compute=QUIET).attrs["edits"][0]["vector"]
    expected = joined(whole, "mlp_out").sel(layer=0, step=slice(-3, None)).mean(["prompt", "step"])
    np.testing.assert_allclose(vector, expected, atol=1e-4)


def test_a_prompt_position_that_is_not_finite_ends_its_text(whole, tmp_path):
    edit = ss.Apply(ss.Target("resid_post", 1), lambda x: x * np.inf, steps=-20)
    run = ss.intervene(whole, edit, name="e", store=tmp_path, recording=ss.Recording(prompt_steps="all"), compute=QUIET)
    table = run.table()
    assert ((table["finish_reason"] == "nonfinite") == (table["n_input"] > 20)).all()
    assert np.isfinite(run.tokens(steps="all")["token_logprob"]).all()
