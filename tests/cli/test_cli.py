"""Commands as users type them."""

import json
from pathlib import Path

import pandas as pd
import pytest
import tiny
from helpers import lists, record
from processes import forking_workers

import stepstore as ss

RUN = "store/tiny/main"


@pytest.mark.parametrize(
    ("command", "columns"),
    [
        ("dla", "prompt step component layer value"),
        ("dla --heads --norm none", "prompt step component layer head value"),
        ("dla --units --layers 1 --token id:257 --minus id:5", "prompt step component layer unit value"),
        ("lens --top", "prompt step layer logit logprob top_token"),
        ("cwa --target n --allow-cut-off --heads", "prompt component layer head value cut_off fingerprint"),
        (
            "cwa --target N --allow-cut-off --by group,n --sign equation",
            "group n component layer value low high count cut_off fingerprint",
        ),
        (
            "lengths --target n --allow-cut-off --by group",
            "group count mean std min q25 median q75 max mae se mae_se mae_low mae_high cut_off",
        ),
        ("probe --steps 1: --max-rows 99 --sites embed,mlp_out", "site layer r2 r2_shuffled alpha r2_position"),
        ("units --site attn_out --layer 1", "site layer unit r2 rank rank_low rank_high r2_low r2_high model"),
        ("evaluate --target n --allow-cut-off", "model run metric mean se count factor"),
    ],
)
def test_an_analysis_prints_a_summary_or_writes_a_table(run, cli, command, columns):
    name, *options = command.split()
    assert cli(name, run.path, *options).out.count("\n") >= 3
    for out in ("t.csv", "t.parquet", "t.h5", "t.zarr", "t.zarr"):
        cli(name, run.path, *options, "--out", out)
    written = list(pd.read_csv("t.csv"))
    assert written == list(pd.read_parquet("t.parquet"))
    assert written[: 6 if name == "probe" else None] == columns.split()  # Its further scores have tests of their own.


@pytest.mark.slow
def test_a_cluster_gives_the_same_tables(run, cli):
    for command in (["probe"], ["cwa", "--target", "n", "--heads", "--mean", "--allow-cut-off"]):
        cli(*command, run.path, "--out", "threads.csv")
        with forking_workers():
            cli(*command, run.path, "--out", "cluster.csv", "--workers", "2")
        pd.testing.assert_frame_equal(pd.read_csv("threads.csv"), pd.read_csv("cluster.csv"))


@pytest.fixture
def ranking(own_run, cli):
    cli("units", RUN, "--site", "attn_out", "--layer", "1", "--out", "u.csv")
    return "u.csv"


@pytest.fixture
def direction(own_run, cli):
    cli("direction", RUN, "--site", "resid_post", "--of", "step>3", "--minus", "step<2", "--out", "d.json")
    return "d.json"


@pytest.fixture(scope="module")
def scaled(run, tmp_path_factory):
    """A store with the runs `s_x-10` and `s_x1`, which scale one layer's attention."""
    store = tmp_path_factory.mktemp("scaled")
    ss.sweep(run, {f"s_x{factor}": ss.Scale(ss.Target("attn_out", 1), factor) for factor in (-10, 1)}, store=store)
    return store


def test_intervene_scales_the_top_units_of_a_saved_ranking(ranking, cli):
    scaling = ["--site", "attn_out", "--layer", "-1", "--ranking", ranking, "--top", "2"]
    assert "0/21" in cli("intervene", RUN, "--run", "s", *scaling, "--scale", "-10,1").out
    edited = ss.open_run("store/tiny/s_x-10")
    assert (
        edited.attrs["edits"][0]["units"] == sorted(pd.read_csv(ranking)["unit"][:2])
        and "attn_out" not in edited.dataset
    )


def test_intervene_combines_a_saved_cwa_direction_and_probe(direction, cli):
    cli("cwa", RUN, "--target", "n", "--heads", "--mean", "--allow-cut-off", "--out", "c.csv")
    cli("probe", RUN, "--sites", "mlp_out", "--layers", "0", "--save", "p.json")
    edits = ["--cwa", "c.csv", "--top", "1", "--zero", "--add", direction, "--project", "p.json"]
    cli("intervene", RUN, "--run", "many", *edits)
    project, zero, add = ss.open_run("store/tiny/many").attrs["edits"]
    best = pd.read_csv("c.csv").query("component == 'attn'").nlargest(1, "value").iloc[0]
    assert (zero["layer"], zero["heads"]) == (best["layer"], [best["head"]])
    assert (project["site"], add["site"]) == ("mlp_out", "resid_post")


def test_evaluate_plots_the_runs_of_a_sweep(ranking, cli):
    swept = cli("sweep", RUN, "--run", "w", "--ranking", ranking, "--top", "2", "--scale", "0,5", "--where", "n=1")
    assert "w_random2_x5" in swept.out
    cli("evaluate", *Path("store/tiny").glob("w_*_x*"), "--baseline", "store/tiny/w_baseline", "--plot", "sweep.png")
    assert Path("sweep.png").stat().st_size > 10_000


def test_a_direction_takes_no_other_layer(direction, cli):
    cli("intervene", RUN, "--run", "a", "--add", direction, "--layer", "1", fails="leave out --layer")


def test_a_run_with_a_direction_and_a_scale_has_the_scales_factor(direction, cli):
    cli("intervene", RUN, "--run", "a", "--add", direction, "--site", "embed", "--scale", "2,3")
    assert ss.evaluate("store/tiny/a_x3")["factor"] == 3


def test_diff_marks_added_words(scaled, run, cli):
    assert "{+" in cli("diff", scaled / "tiny/s_x-10", "--baseline", run.path).out


def test_info_lists_a_stores_runs_and_a_runs_edits(scaled, cli):
    assert "s_x1" in cli("info", scaled).out and "factor=-10" in cli("info", scaled / "tiny/s_x-10").out


def test_active_prints_a_units_values(run, cli):
    largest = abs(run["mlp_out"].sel(layer=0).isel(unit=3)).max().to_numpy()
    printed = cli("active", run.path, "--site", "mlp_out", "--unit", "3").out
    assert "value" in printed and f"{largest:.3f}" in printed and printed.count("Unit ") == 1


def test_active_prints_only_the_first_of_all_units(run, cli):
    printed = cli("active", run.path, "--site", "mlp_out").out
    assert printed.count("Unit ") == 4 and "280 more rows" in printed


def test_show_prints_markup_and_control_characters_as_text(cli):
    run = record("s", tiny.build(), [{"prompt": "[red]\x1b[2J"}])
    shown = cli("show", run.path, "--prompt", "0").out
    assert "[red]\\x1b[2J" in shown and "\x1b" not in shown and str(lists(run["token"])[0][0]) in shown


def test_a_csv_table_defuses_spreadsheet_formulas(cli):
    run = record("s", tiny.build(), [{"prompt": "Hi", "n": 1, "tag": "=cmd()"}])
    cli("cwa", run.path, "--target", "n", "--by", "tag", "--out", "t.csv")
    assert set(pd.read_csv("t.csv")["tag"]) == {"'=cmd()"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--template {text}{nope}", "no column 'nope'"),
        ("--model ./absent", "Cannot load the model"),
        ("--sites attn", "Unknown site 'attn'"),
        ("--layers 2", "no layer 2"),
        ("--layers one", "not a list"),
        ("--logits 0", "--logits is 0"),
        ("--max-new-tokens 300", "too long"),
        ("--top-p 2", "--top-p"),
        ("--beams 2 --temperature 1", "--beams"),
        ("--run weights", "cannot name a run"),
        ("--run ../up", "cannot name a run"),
        ("--device cuda:99", "No device"),
        ("--replay nope", "no column 'nope'"),
        ("--batch-size 0", "1 or more"),
        ("--frobnicate", "No such option"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(cli, model_folder, options, message):
    Path("p.txt").write_text("Hi\n")
    cli("extract", "p.txt", "store", "--model", model_folder, *options.split(), fails=message)
    assert not Path("store").exists()


@pytest.fixture
def same(cli, model_folder, prompt_rows):
    """Write the prompts of the shared run to `p.json`, and return the options that gave that run."""
    Path("p.json").write_text(json.dumps(prompt_rows))
    return ["--model", model_folder, "--no-chat", "--max-new-tokens", "20"]


def test_extracting_a_finished_run_again_succeeds(own_run, cli, same):
    assert "21 prompts" in cli("extract", "p.json", "store", *same).out


def test_a_dry_run_writes_nothing(cli, same):
    assert "files" in cli("extract", "p.json", "other", *same, "--dry-run").out and not Path("other").exists()


def test_a_run_refuses_other_settings_prompts_and_edits(own_run, cli, same):
    cli("extract", "p.json", "store", *same, "--top-k", "3", fails="exists with temperature 0.0, not 1.0")
    cli("extract", "p.json", "store", *same, "--limit", "3", fails="exists with other prompts")
    cli("intervene", RUN, "--run", "main", "--site", "embed", "--zero", fails="exists with")


def test_an_unusable_prompt_file_is_refused(own_run, cli, same):
    Path("long.txt").write_text("x" * 10**6)
    cli("extract", "absent.json", "store", *same, fails="No file at")
    cli("extract", "long.txt", "store", *same, fails="row 1, is too long")


def test_a_path_of_the_wrong_kind_is_refused(own_run, cli, same):
    cli("extract", "p.json", RUN, *same, fails="is a run folder")
    cli("dla", "store/tiny", fails="use one of: ")
    cli("info", "nowhere", fails="No stepstore data")


def test_an_unusable_output_is_refused(run, cli):
    cli("dla", run.path, "--out", "t.txt", fails="Unknown kind of output")
    cli("dla", run.path, "--out", "s3://bucket/t.csv", fails="give a local path")


def test_a_column_or_prompt_that_the_run_lacks_is_named(run, cli):
    cli("cwa", run.path, "--target", "nope", fails="no column 'nope'")
    cli("show", run.path, "--prompt", "21", fails="no prompt 21")


def test_intervene_needs_an_edit(own_run, cli):
    cli("intervene", RUN, "--run", "x", "--site", "embed", fails="No edit is given")
