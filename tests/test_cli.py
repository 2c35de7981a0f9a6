"""Commands as users type them."""

import json
from pathlib import Path

import pandas as pd
import pytest
import tiny
from helpers import lists, record

import stepstore as ss

RUN = "store/tiny/main"


@pytest.mark.parametrize(
    ("command", "columns"),
    [
        ("dla", "prompt step component layer value"),
        ("dla --heads --norm none", "prompt step component layer head value"),
        ("dla --units --layers 1 --token end --minus id:5", "prompt step component layer unit value"),
        ("lens --top", "prompt step layer logit logprob top_token"),
        ("cwa --target n --heads", "prompt component layer head value cut_off fingerprint"),
        (
            "cwa --target N --by group,n --sign equation",
            "group n component layer value low high count cut_off fingerprint",
        ),
        ("lengths --target n --by group", "group count mean std min q25 median q75 max mae se mae_se cut_off"),
        ("probe --steps 1: --max-rows 99 --sites embed,mlp_out", "site layer r2 r2_shuffled alpha r2_position"),
        ("units --site attn_out --layer 1", "site layer unit r2 rank rank_low rank_high r2_low r2_high model"),
        ("evaluate --target n", "model run metric mean se count factor"),
    ],
)
def test_tables_and_summaries(run, cli, command, columns):
    name, *options = command.split()
    assert cli(name, run.path, *options).out.count("\n") >= 3
    for out in ("t.csv", "t.parquet", "t.h5", "t.zarr", "t.zarr"):
        cli(name, run.path, *options, "--out", out)
    assert list(pd.read_csv("t.csv")) == list(pd.read_parquet("t.parquet")) == columns.split()


def test_a_cluster_gives_the_same_tables(run, cli):
    for command in (["probe"], ["cwa", "--target", "n", "--heads", "--mean"]):
        cli(*command, run.path, "--out", "threads.csv")
        cli(*command, run.path, "--out", "cluster.csv", "--workers", "2")
        pd.testing.assert_frame_equal(pd.read_csv("threads.csv"), pd.read_csv("cluster.csv"))


def test_from_analysis_to_intervention(own_run, cli):
    cli("units", RUN, "--site", "attn_out", "--layer", "1", "--out", "u.csv")
    scaling = ["--site", "attn_out", "--layer", "-1", "--ranking", "u.csv", "--top", "2"]
    assert "0/21" in cli("intervene", RUN, "--run", "s", *scaling, "--scale", "-10,1").out
    scaled = ss.open_run("store/tiny/s_x-10")
    assert (
        scaled.attrs["edits"][0]["units"] == sorted(pd.read_csv("u.csv")["unit"][:2])
        and "attn_out" not in scaled.dataset
    )
    cli("cwa", RUN, "--target", "n", "--heads", "--mean", "--out", "c.csv")
    cli("direction", RUN, "--site", "resid_post", "--of", "step>3", "--minus", "step<2", "--out", "d.json")
    cli("probe", RUN, "--sites", "mlp_out", "--layers", "0", "--save", "p.json")
    cli(
        "intervene",
        RUN,
        "--run",
        "many",
        "--cwa",
        "c.csv",
        "--top",
        "1",
        "--zero",
        "--add",
        "d.json",
        "--project",
        "p.json",
    )
    project, zero, add = ss.open_run("store/tiny/many").attrs["edits"]
    best = pd.read_csv("c.csv").query("component == 'attn'").nlargest(1, "value").iloc[0]
    assert (zero["layer"], zero["heads"], project["site"], add["site"]) == (
        best["layer"],
        [best["head"]],
        "mlp_out",
        "resid_post",
    )
    assert (
        "w_random2_x5"
        in cli("sweep", RUN, "--run", "w", "--ranking", "u.csv", "--top", "2", "--scale", "0,5", "--where", "n=1").out
    )
    cli("evaluate", *Path("store/tiny").glob("w_*_x*"), "--baseline", "store/tiny/w_baseline", "--plot", "sweep.png")
    assert Path("sweep.png").stat().st_size > 10_000
    cli("intervene", RUN, "--run", "a", "--add", "d.json", "--layer", "1", fails="leave out --layer")
    cli("intervene", RUN, "--run", "a", "--add", "d.json", "--site", "embed", "--scale", "2,3")
    assert ss.evaluate("store/tiny/a_x3")["factor"] == 3
    assert "{+" in cli("diff", scaled.path, "--baseline", RUN).out
    assert "s_x1" in cli("info", "store").out and "factor=-10" in cli("info", scaled.path).out
    assert "value" in cli("active", RUN, "--site", "mlp_out", "--unit", "3").out


def test_show_and_tables_keep_text_as_text(cli):
    run = record("s", tiny.build(), [{"prompt": "[red]\x1b[2J", "n": 1, "tag": "=cmd()"}])
    shown = cli("show", run.path, "--prompt", "0").out
    assert "[red]\\x1b[2J" in shown and "\x1b" not in shown and str(lists(run["token"])[0][0]) in shown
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


def test_more_mistakes(own_run, cli, model_folder, prompt_rows):
    Path("p.json").write_text(json.dumps(prompt_rows))
    Path("long.txt").write_text("x" * 10**6)
    same = ["--model", model_folder, "--no-chat", "--max-new-tokens", "20"]
    assert "21 prompts" in cli("extract", "p.json", "store", *same).out
    assert "files" in cli("extract", "p.json", "other", *same, "--dry-run").out and not Path("other").exists()
    cli("extract", "p.json", "store", *same, "--top-k", "3", fails="exists with temperature 0.0, not 1.0")
    cli("extract", "p.json", "store", *same, "--limit", "3", fails="exists with other prompts")
    cli("extract", "absent.json", "store", *same, fails="No file at")
    cli("extract", "long.txt", "store", *same, fails="row 1, is too long")
    cli("extract", "p.json", RUN, *same, fails="is a run folder")
    cli("dla", "store/tiny", fails="use one of: ")
    cli("info", "nowhere", fails="No stepstore data")
    cli("dla", RUN, "--out", "t.txt", fails="Unknown kind of output")
    cli("dla", RUN, "--out", "s3://bucket/t.csv", fails="give a local path")
    cli("cwa", RUN, "--target", "nope", fails="no column 'nope'")
    cli("show", RUN, "--prompt", "21", fails="no prompt 21")
    cli("intervene", RUN, "--run", "main", "--site", "embed", "--zero", fails="exists with")
    cli("intervene", RUN, "--run", "x", "--site", "embed", fails="No edit is given")
