"""What only the explorer does, and `show_tokens`. test_report.py has what it shares with a report."""

import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np
import pytest
import requests
import tiny
import torch
from browsing import MARKUP, opened, serve
from helpers import record, texts
from static_server import serving

import stepstore as ss
from stepstore.explorer import jobs, library
from stepstore.store.format import records


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    model = tiny.build(attn_implementation="eager")
    sites = ["attn_out", "mlp_out", "resid_post", "query", "key"]
    return model, record(tmp_path_factory.mktemp("keyed"), model, tiny.PROMPTS, sites=sites, prompt_steps="all")


def ask(explorer, question, **parameters):
    reply = {}
    while not reply.keys() & {"answer", "error"}:
        reply = requests.get(explorer.url.replace("/?", f"/api/{question}?"), parameters, timeout=30).json()
    return reply.get("answer", reply.get("error"))


def test_attention_and_the_lens_are_those_of_a_plain_pass(browser, keyed):
    model, run = keyed
    prompt = int(run.table().query("n_steps > 2 and n_input > 4").index[0])
    ids, tokens = texts(run)[prompt]
    with torch.inference_mode():
        plain = model(torch.tensor([ids + tokens[:2]]), output_attentions=True, output_hidden_states=True)
        early = model.lm_head(model.model.norm(plain.hidden_states[1][0, -1])).softmax(-1).numpy()
    with serve(run.path) as explorer, opened(browser, explorer.url, run="llama/main", prompt=prompt, step=2) as page:
        page.do("select_option", "#attention-layer", "1").do("click", "#attended a >> nth=3")
        weights = plain.attentions[1][0, :, -1].numpy()
        np.testing.assert_allclose(page.titles(), 100 * weights[3], atol=0.06)
        shown = [float(cell.partition("%")[0]) for cell in page.texts("#attended td:nth-child(2)")]
        np.testing.assert_allclose(shown, 100 * weights.max(axis=1), atol=0.06)
        lens = ask(explorer, "lens", run="llama/main", prompt=prompt, step=2)
        assert (lens["topP"][0], lens["p"][0]) == pytest.approx((early.max(), early[tokens[2]]), abs=2e-4)
        assert page.locator("#lens-tokens > span").count() == 2
        assert page.do("select_option", "#colour", "dla:MLP").step(-2).text_content("#token").startswith("Step -2:")
        expected = ss.dla(run.select([prompt]), steps="all", layers=[0, 1])["mlp"][0].sum("layer", min_count=1)
        np.testing.assert_allclose(page.titles(), expected.dropna("step"), atol=0.006)


def test_any_unit_direction_probe_or_derived_site_colours_the_text(browser, keyed, tmp_path):
    run = keyed[1].derive("size", np.abs, site="mlp_out", layer=0)
    probe, direction = ss.fit_probe(run, site="resid_post", layer=1), ss.Direction("attn_out", 0, np.arange(32.0))
    probe.save(tmp_path / "step (1).json")
    known = run.derive("p", probe).derive("d", direction).select([2])

    def expected(site, *at):
        values = np.concatenate([known.prefill[site][0, :, *at], known.dataset[site][0, :, *at]])
        return values[~np.isnan(values)]

    with serve(run, load=[tmp_path / "step (1).json", direction]) as explorer:
        with opened(browser, explorer.url, run="llama/main", prompt=2) as page:
            for site, name in (("p", "probe step _1_"), ("d", "direction 2"), ("size", "size")):
                page.do("select_option", "#colour", f"unit:{name}")
                np.testing.assert_allclose(page.titles(), expected(site, 0, 0), atol=0.006)
            page.do("select_option", "#colour", "unit:mlp_out").do("select_option", "#layer", "1")
            page.do("fill", "#unit", "7").do("press", "#unit", "Enter")
            np.testing.assert_allclose(page.titles(), expected("mlp_out", 1, 7), atol=0.006)
            assert page.do("click", "#to-examples a").locator("#examples tr").count() == len(run)
        assert "no unit 99" in ask(explorer, "unit", run="llama/main", prompt=0, site="mlp_out", layer=0, unit=99)
    with pytest.raises(ss.StepstoreError, match="no run here has recorded"):
        serve(run, load=ss.Direction("head_out", 0, [1.0]))


def test_a_legend_says_what_a_direction_or_probe_means_and_on_what_scale(browser, run):
    later = ss.difference_of_means(run, site="resid_post", layer=1, of="step>=3", minus="step<3")
    two, three = (ss.fit_probe(run, site="mlp_out", layer=1, target=name, kind="logistic") for name in ("group", "n"))
    expected = {
        "direction 1": "Higher is more like the steps with step>=3, and lower more like those with step<3.",
        "probe 2": "above 0 it says b, and below 0 a.",
        "probe 3:1:2": "probe 3, layer 1, 3",
    }
    with serve(run, load=[later, two, three]) as explorer, opened(browser, explorer.url) as page:
        for colour, said in expected.items():
            legend = page.do("select_option", "#colour", f"unit:{colour}").text_content("#legend")
            assert said in legend and "Each text has its own scale" in legend


def test_a_run_that_is_removed_leaves_a_message(browser, own_run, monkeypatch):
    monkeypatch.setattr(library, "_FEWEST_SECONDS", 0)
    other = ss.replay(own_run.select([0]), name="other")
    with serve(Path(own_run.path).parents[1]) as explorer, opened(browser, explorer.url, run="tiny/other") as page:
        shutil.rmtree(other.path)
        page.get_by_text("There is no run tiny/other").wait_for()
        assert "main #0" in page.do("click", "#absent a").text_content("#about")


def test_an_unfinished_run_is_watched_and_damage_is_a_message(browser, own_run, monkeypatch):
    monkeypatch.setattr(library, "_FEWEST_SECONDS", 0)
    folder = Path(own_run.path)
    hidden = [folder / key for key in (records.COMPLETE, records.commit_key(2))]
    for path in hidden:
        path.rename(path.with_suffix(".later"))
    with serve(folder.parents[1]) as explorer, opened(browser, explorer.url, run="tiny/main", prompt=9, step=0) as page:
        assert "no prompt 9 so far" in page.inner_text("#detail")
        assert "17 of 21 prompts" in page.text_content("#notes") and page.text_content("#matches") == "17 of 17"
        for path in hidden:
            path.with_suffix(".later").rename(path)
        page.get_by_text("21 of 21", exact=True).wait_for()
        assert not page.settled().text_content("#notes") and page.text_content("#token").startswith("Step 0:")
        assert page.do("select_option", "#colour", "probability").locator("#trace svg").bounding_box()["width"] > 300
        (folder / "mlp_out/c.0.0.0.0").unlink()
        assert "mlp_out/c.0.0.0.0 is missing" in page.do("click", "#list a >> nth=2").inner_text("#dla")
        assert page.is_hidden("#dla .map") and page.is_visible("#alternatives")
        assert page.do("click", "#list a >> nth=13").is_visible("#dla .map")


def test_it_serves_only_its_store_to_whoever_has_the_token(run, tmp_path):
    store = Path(run.path).parents[1]
    before = {path: path.stat().st_mtime_ns for path in store.rglob("*")}
    with serve(store) as explorer:
        (address, _, token), port = explorer.url.partition("?token="), int(re.search(r":(\d+)", explorer.url)[1])
        assert address.startswith("http://127.0.0.1:") and len(token) >= 32
        for url in (address, f"{address}api/runs", f"{address}?token=é{token}"):
            assert requests.get(url, timeout=5).status_code == 403
        hosts = {"elsewhere.invalid": 400, "127.0.0.1.elsewhere.invalid": 400, "localhost:9000": 200}
        assert {
            host: requests.get(explorer.url, headers={"Host": host}, timeout=5).status_code for host in hosts
        } == hosts
        assert requests.post(explorer.url, timeout=5).status_code == 405
        assert requests.get(f"{address}tiny/main/zarr.json?token={token}", timeout=5).status_code == 404
        assert "no run '../store/tiny/main'" in ask(explorer, "generation", run="../store/tiny/main", prompt=0)
        assert "no prompt -1" in ask(explorer, "generation", run="tiny/main", prompt=-1)
        assert "no usable 'prompt'" in ask(explorer, "generation", run="tiny/main", prompt="x")
        assert "no usable 'terms'" in ask(explorer, "search", run="", terms='[{"sign": "~"}]', page=0)
        assert "was not recorded" in ask(explorer, "lens", run="tiny/main", prompt=0, step=-1)
        with pytest.raises(ss.StepstoreError, match="is taken"):
            ss.view(store, port=port, open=False)
    ss.view(store, port=port, open=False, wait=False).close()
    assert before == {path: path.stat().st_mtime_ns for path in store.rglob("*")}


def test_each_selection_has_its_own_matches(run):
    for prompts in ([0, 1, 2], [0, 3, 4]):
        with serve(run.select(prompts)) as explorer:
            found = ask(explorer, "search", run="", terms='[{"column": "n", "text": "2", "number": 2}]', page=0)[
                "items"
            ]
            assert [each["prompt"] for each in found] == [each for each in prompts if each % 3 == 1]


def test_a_store_at_a_url_gives_the_same_answers(run, tmp_path):
    shutil.copytree(Path(run.path).parents[1], tmp_path / "store")
    with serving(tmp_path) as server, serve(f"{server.url}/store") as far, serve(run.path) as near:
        for question in ("generation", "map", "lens", "search"):
            parameters = {
                "run": "tiny/main",
                "prompt": 3,
                "step": 0,
                "kind": "dla",
                "terms": '[{"text": "cat"}]',
                "page": 0,
            }
            answer = ask(far, question, **parameters)
            assert answer == ask(near, question, **parameters) and not isinstance(answer, str)


def test_the_command_needs_no_torch_and_stops_at_ctrl_c(run, cli):
    # A test run that a shell put in the background ignores Ctrl-C, and so would its child.
    code = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); sys.modules['torch'] = None"
    code += "; from stepstore.cli import main; main(sys.argv[1:])"
    command = [sys.executable, "-c", code, "view", run.path, "--port", "0", "--no-open"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url, hint = process.stdout.readline().split()[-1], process.stdout.readline()
            assert "ssh -L" in hint and "<title>tiny · main" in requests.get(url, timeout=10).text
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()
    cli("view", "nowhere", fails="No stepstore data")
    cli("view", run.path, "--load", __file__, fails="is no saved direction or probe")
    cli("view", run.path, "--target", "nope", fails="no column 'nope'")


def test_long_work_reports_its_progress_and_ends_when_nobody_asks(monkeypatch):
    monkeypatch.setattr(jobs, "_WAIT_SECONDS", 0)
    halfway = threading.Event()

    def endless():
        while True:
            jobs.report_progress(0.5)
            halfway.set()
            time.sleep(0.001)

    running = jobs.Jobs()
    job = running.ask("key", endless)
    assert halfway.wait(10) and running.ask("key", endless) is job and job.progress == 0.5
    monkeypatch.setattr(jobs, "_LONG_SECONDS", 0)
    assert isinstance(job.answer.exception(10), CancelledError)


def numbers_in(html):
    return [float(each) for each in re.findall(r': (-?[\d.e-]+)" style', html)]


def test_a_notebook_shows_tokens_by_any_values(run, tmp_path):
    own = run.select([4]).derive("size", lambda x: abs(x).sum(axis=1), site="mlp_out", layer=1)
    values = own["size"][0, :, 0, 0].dropna("step").to_numpy()
    by_site = ss.show_tokens(own, 4, site="size")
    assert "token that was read" in by_site._repr_html_()
    for html in (by_site, ss.show_tokens(run, 4, own["size"]), ss.show_tokens(run, 4, values.tolist())):
        np.testing.assert_allclose(numbers_in(html), values, rtol=1e-3)
    for wrong, message in (
        (values[1:], "a number for each"),
        (run["mlp_out"], "select or sum"),
        (own["size"], "not of"),
    ):
        with pytest.raises(ss.StepstoreError, match=message):
            ss.show_tokens(run, 3 if message == "not of" else 4, wrong)
    marked = record(tmp_path, tiny.build(), [{"prompt": "a", "said": MARKUP[:40]}], replay="said", max_new_tokens=50)
    assert "<img" not in re.sub("</?span[^>]*>", "", ss.show_tokens(marked))
