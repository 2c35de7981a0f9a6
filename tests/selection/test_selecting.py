"""Every form of `steps` means the same rows in every analysis. The answers come from pandas and plain passes."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import xarray as xr
from helpers import QUIET, record, texts

import stepstore as ss

pytestmark = pytest.mark.filterwarnings("ignore:.*first position")
PLACE = {"site": "mlp_out", "layer": 1}


@pytest.fixture(scope="module")
def ragged(tmp_path_factory, model_folder):
    """Prompts and texts of many lengths, with all their positions recorded."""
    rows = [{"prompt": f"{'ab ' * (i % 4)}{i}?", "text": " cd" * (1 + i % 5), "n": i % 3} for i in range(14)]
    sites = ["embed", "attn_out", "mlp_out", "resid_post", "query", "key"]
    options = {"replay": "text", "prompt_steps": "all", "sites": sites, "max_new_tokens": 20}
    return record(tmp_path_factory.mktemp("ragged"), model_folder, rows, **options)


@pytest.fixture(scope="module")
def every_row(ragged):
    """A table of all rows, with their columns and the activations of `PLACE`."""
    values = xr.concat([ragged.prefill["mlp_out"], ragged["mlp_out"]], "step").sel(layer=1).compute()
    rows = [
        {"prompt": prompt, "step": step, "position": len(ids) - 1 + step, "remaining": len(tokens) - 1 - step}
        for prompt, (ids, tokens) in enumerate(texts(ragged))
        for step in range(1 - len(ids), len(tokens))
    ]
    table = pd.DataFrame(rows).assign(n=lambda table: table["prompt"] % 3)
    at = {dim: xr.DataArray(table[dim].to_numpy()) for dim in ("prompt", "step")}
    return table.assign(values=list(values.sel(at).to_numpy()))


def last(rows):
    return rows.groupby("prompt").tail(1)


def scattered(rows):
    return rows.sample(frac=0.3, random_state=0)


CHOICES = {
    "last": ("last", last),
    "a condition": ("position>=5", lambda rows: rows.query("position >= 5")),
    "a gap": (["-2:", "step!=1", "n<2"], lambda rows: rows.query("step >= -2 and step != 1 and n < 2")),
    "last of those left": (["last", "remaining>3"], lambda rows: last(rows.query("remaining > 3"))),
    "numbers": ([5, -1, 2], lambda rows: rows.query("step in (5, -1, 2)")),
    "a table": (scattered, scattered),
}


@pytest.fixture(params=CHOICES)
def chosen(request, every_row):
    """A value of `steps`, and the rows that it means."""
    steps, expected = CHOICES[request.param]
    return steps(every_row) if callable(steps) else steps, expected(every_row).sort_values(["prompt", "step"])


def pairs(table):
    return sorted(set(zip(table["prompt"], table["step"], strict=True)))


def test_lists_and_results_have_just_those_rows(ragged, chosen):
    steps, rows = chosen
    assert pairs(ragged.tokens(steps=steps)) == pairs(rows)
    (batch,) = ss.RowBatches(ragged, steps=steps, **PLACE)
    assert pairs(batch) == pairs(rows)
    for result in (ss.logit_lens(ragged, steps=steps, layers=[1]), ss.attention(ragged, steps=steps, layers=[1])):
        assert pairs(ss.to_table(result)) == pairs(rows)
    attribution = ss.dla(ragged, steps=steps)
    totals = ss.to_table(attribution).query("component != 'remainder'").groupby(["prompt", "step"])["value"].sum()
    np.testing.assert_allclose(totals, ragged.tokens(steps=steps)["token_logit"], atol=1e-3)
    assert pairs(ragged.tokens(steps=attribution.attrs["steps"])) == pairs(rows)


def test_reductions_and_pools_are_of_just_those_rows(ragged, chosen):
    steps, rows = chosen
    values = np.stack(rows["values"])
    found = ss.most_active(ragged, steps=steps, k=1, **PLACE)
    np.testing.assert_allclose(found["mean"], values.mean(axis=0), atol=1e-4)
    np.testing.assert_array_equal(found["value"].abs(), np.abs(values).max(axis=0))
    for pool in ("mean", "max", "last"):
        pooled = pd.DataFrame(values).groupby(rows["prompt"].to_numpy()).agg(pool)
        result = ss.pca(ragged, steps=steps, pool=pool, **PLACE)
        expected = (pooled - pooled.mean()) @ result["loading"].to_numpy().T
        np.testing.assert_allclose(result["value"].dropna("prompt"), expected, atol=1e-3)


def test_a_probe_of_the_last_step_is_that_of_the_pool_last(ragged):
    options = {"target": "n", "folds": 3, **PLACE}
    by_steps, by_pool = ss.fit_probe(ragged, steps="last", **options), ss.fit_probe(ragged, pool="last", **options)
    np.testing.assert_allclose(by_steps.weights[0][0], by_pool.weights[0][0], atol=1e-8)


def test_a_result_with_gaps_is_saved_whole(ragged, every_row, tmp_path):
    result = ss.dla(ragged, steps=scattered(every_row)).compute()
    ss.save(result, tmp_path / "dla.h5")
    pd.testing.assert_frame_equal(ss.to_table(ss.open_result(tmp_path / "dla.h5")), ss.to_table(result))


def test_a_text_is_measured_within_consecutive_steps(ragged, every_row):
    n_tokens = every_row.query("step >= 0 and remaining > 3").groupby("prompt").size().reindex(range(14), fill_value=0)
    errors = ss.length_error(ragged, target="n", unit="tokens", steps="remaining>3")
    assert errors["mean"] == pytest.approx((n_tokens - np.arange(14) % 3).mean())
    at_the_end = ss.cwa(ragged, target="n", steps="last", sign="equation")["mlp"]
    np.testing.assert_allclose(at_the_end, ss.dla(ragged, steps="last")["mlp"].sum("step"), atol=1e-5)
    with pytest.raises(ss.StepstoreError, match="gaps"):
        ss.length_error(ragged, target="n", steps="step!=1")


def test_a_changed_attribution_is_weighed_rightly_or_refused(ragged):
    attribution = ss.dla(ragged)
    reordered = attribution.isel(prompt=[2, 0, 1])
    expected = ss.cwa(ragged, target="n", steps="last")["mlp"][[2, 0, 1]]
    np.testing.assert_allclose(ss.cwa(reordered, target="n", steps="last")["mlp"], expected, atol=1e-5)
    with pytest.raises(ss.StepstoreError, match="out of order"):
        ss.cwa(reordered, target="n", steps="remaining<3")
    with pytest.raises(ss.StepstoreError, match="lost prompts or steps"):
        ss.cwa(attribution.mean("prompt", keep_attrs=True), target="n")
    with pytest.raises(ss.StepstoreError, match="lost the coordinates"):
        ss.cwa(attribution.drop_vars("n_steps"), target="n")


def test_conditions_choose_among_recorded_steps_and_named_steps_must_be_recorded(run):
    assert set(run.tokens(steps="step<2")["step"]) == {0, 1}
    for steps in ([-1, 2], pd.DataFrame({"prompt": [0], "step": [-1]})):
        with pytest.raises(ss.StepstoreError, match="did not record step -1"):
            run.tokens(steps=steps)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([], "empty"),
        (["0:2", "5:7"], "several ranges"),
        ([True, False], "no range of steps"),
        (pd.Series([1, 2]), "one for each"),
        (1.5, "no range of steps"),
        ("Last one", "no range of steps"),
        ("colour=red", "no column 'colour'"),
        ("position>999", "No text"),
        (pd.DataFrame({"step": [1]}), "columns prompt and step"),
        (pd.DataFrame({"prompt": [0], "step": [0.5]}), "whole numbers"),
        (pd.DataFrame({"prompt": [0], "step": [99]}), "Prompt 0 .* has no step 99"),
    ],
)
def test_steps_that_mean_nothing_get_one_line(ragged, steps, cause):
    with pytest.raises(ss.StepstoreError, match=cause) as error:
        ss.dla(ragged, steps=steps)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(("steps", "n_edited"), [("last", 1), ("remaining<3", 3)])
def test_a_replay_and_a_scan_edit_the_steps_at_each_texts_end(ragged, model_folder, tmp_path, steps, n_edited):
    model, some = tiny.build(), ragged.select([1, 2, 4])
    options = {"model": model_folder, "compute": QUIET}
    edited = ss.replay(some, edits=ss.Zero(ss.Target(**PLACE), steps=steps), store=tmp_path, **options)
    again = ss.replay(edited, name="again", **options)
    scanned = ss.scan(some, site="mlp_out", layers=[1], zero=True, steps=steps, at="last", **options)

    def zero_the_end(module, inputs, output):
        output[:, -n_edited:] = 0

    with model.model.layers[1].mlp.register_forward_hook(zero_the_end), torch.inference_mode():
        for place, (ids, tokens) in enumerate(texts(some)):
            logits = model(torch.tensor([ids + tokens[:-1]])).logits[0, len(ids) - 1 :]
            for each in (edited, again):
                np.testing.assert_allclose(each["logits"][place, : len(tokens)], logits, atol=1e-3)
            expected = logits[-1].log_softmax(-1)[tokens[-1]].item()
            assert scanned["value"][place, 0] == pytest.approx(expected, abs=1e-3)


def test_a_patch_of_the_last_step_takes_the_donors_last(ragged, model_folder, tmp_path):
    patch = ss.Patch(ss.Target("resid_post", 1), ragged.select([3, 0]), steps="last")
    patched = ss.replay(ragged.select([1, 2]), edits=patch, model=model_folder, store=tmp_path, compute=QUIET)
    for own, donor in enumerate((3, 0)):
        ours, theirs = (run["logits"][prompt].dropna("step")[-1] for run, prompt in ((patched, own), (ragged, donor)))
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_an_edit_cannot_know_the_last_step_while_generating(own_run):
    with pytest.raises(ss.StepstoreError, match="use replay or scan"):
        ss.intervene(own_run, ss.Zero(ss.Target(**PLACE), steps="last"), name="edited")
