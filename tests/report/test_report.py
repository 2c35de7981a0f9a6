"""The page in headless Chromium, both as a report and as the explorer serves it."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import tiny
from browsing import MARKUP, opened, serve
from helpers import QUIET, lists, record
from scipy.special import softmax

import stepstore as ss
from stepstore.report import page as report_page
from stepstore.store.format import records

pytestmark = pytest.mark.slow

EDITED = ("scaled_x-3", "scaled_x3")


@pytest.fixture(scope="module")
def store(run, tmp_path_factory):
    folder = shutil.copytree(run.path.removesuffix("/tiny/main"), tmp_path_factory.mktemp("report") / "store")
    conditions = {f"scaled_x{factor}": ss.Scale(ss.Target("attn_out", 1), factor) for factor in (-3, 3)}
    ss.sweep(folder / "tiny/main", conditions, compute=QUIET)
    return folder


@pytest.fixture(scope="module")
def report(store):
    return ss.write_report(store, store.with_name("report.html"), progress=False)


@pytest.fixture(scope="module", params=["report", "explorer"])
def url(request, store, report):
    with serve(store) as explorer:
        yield explorer.url if request.param == "explorer" else report


@pytest.fixture(scope="module")
def longest(run):
    """The longest generation that ended by itself, as a run of one prompt."""
    return run.select([int(run.table().query("finish_reason == 'eos'")["n_steps"].idxmax())])


@pytest.fixture(scope="module")
def attribution(longest):
    return ss.dla(longest, heads=True).isel(prompt=0, step=slice(len(lists(longest["token"])[0]))).compute()


@pytest.fixture
def page(browser, url, longest):
    """The page, with that generation open."""
    with opened(browser, url, run="tiny/main", prompt=longest.table().index[0]) as page:
        yield page


def test_a_generation_shows_its_text_and_the_signs_that_cwa_uses(page, longest, attribution):
    text = longest.table().iloc[0]
    assert page.text_content("#asked") == text["prompt_text"] and page.text_content("h1") == "tiny"
    spelled = re.sub(r"\\x..", "\ufffd", "".join(page.texts("#tokens span:not(.silent, .prompt)")))
    assert spelled.startswith(text["completion"]) and "\ufffd" not in page.text_content("#tokens")
    expected = ss.cwa(longest, target="n", allow_cut_off=True)["mlp"][0, 0].compute().item()
    signs = [1 if title.endswith("within the target") else -1 for title in page.tooltips() if "target" in title]
    assert np.mean(signs * attribution["mlp"][:, 0]) == pytest.approx(expected, abs=1e-5)
    assert "3 runs, 63 generations" in page.text_content("#summary") and not page.text_content("#notes")
    assert "factor=-3.0" in page.text_content("#runs")


def test_a_click_on_a_token_shows_its_attribution_alternatives_and_lens(page, longest, attribution):
    expected = np.vstack([attribution["attn"][2].T, attribution["mlp"][2]])
    np.testing.assert_allclose(page.step(2).titles("#dla button"), expected.ravel(), atol=0.006)
    shown = [float(cell.rstrip("%")) / 100 for cell in page.texts("#alternatives .n")]
    np.testing.assert_allclose(shown, np.sort(softmax(longest["logits"][0, 2].to_numpy()))[::-1][:5], atol=6e-4)
    assert page.locator("#alternatives tr").first.get_attribute("class") == "chosen"
    lens = page.evaluate("prompt => ask('lens', {run: 'tiny/main', prompt, step: 2})", int(longest.table().index[0]))
    np.testing.assert_allclose(lens["logit"], ss.logit_lens(longest)["logit"][0, 2], atol=0.006)
    assert page.locator("#lens-chart circle").count() == 2


def test_colours_move_nothing_and_the_keys_still_work(page, longest, attribution):
    head = page.step(1).locator('#dla button[title^="layer 1, head 2"]')
    head.scroll_into_view_if_needed()
    place = head.bounding_box()
    for _ in range(2):
        page.do(head.click)
        assert head.bounding_box() == place
    np.testing.assert_allclose(page.titles(), attribution["attn"][:, 1, 2], atol=0.006)
    assert page.text_content("#dla output") == head.get_attribute("title")
    assert page.do(page.keyboard.press, "ArrowRight").text_content("#token").startswith("Step 2:")
    probabilities = np.exp(longest["token_logprob"][0, : attribution.sizes["step"]])
    totals = {"dla:attention": attribution["attn"].sum(["layer", "head"]), "dla:MLP": attribution["mlp"].sum("layer")}
    for name, expected in (totals | {"probability": 100 * probabilities}).items():
        np.testing.assert_allclose(page.do("select_option", "#colour", name).titles(), expected, atol=0.06)
    assert page.do(page.keyboard.press, "ArrowLeft").text_content("#token").startswith("Step 1:")
    assert "token that its step chose" in page.text_content("#legend")


def test_search_matches_texts_and_whole_values_and_the_open_generation_follows(page, run):
    def found(query):
        return page.do("fill", "#search", query).text_content("#matches")

    assert found("BROWN cat") == "9 of 63" and found('"cat brown"') == "0 of 63"
    assert page.is_hidden("#detail") and page.text_content("#about") == "No generation matches."
    assert found("") == "63 of 63" and "target" in page.tooltips()[1]  # The same text opens again, in colour.
    assert found("repeat=0 n_input>0 group='b' n=1.0") == f"{3 * len(run.where('group=b', 'n=1'))} of 63"
    assert found("brown cat Group=b") == "3 of 63" and "main #9" in page.text_content("#about")
    assert "needs a run with" in page.do("click", "#list a >> nth=-1").text_content("#dla")
    assert "main #9" in page.do("select_option", "#run", "tiny/main").text_content("#about")
    assert found("#17") == "1 of 21" and "main #17" in page.text_content("#about") and page.is_hidden("#hint")
    for query, hint in {"nn=2": "no column nn", "n=1 or n=2": "All terms", "group=a b": ""}.items():
        assert found(query) and hint in page.text_content("#hint")
    assert "compared as a number" in page.do("fill", "#search", "n>many").inner_text("#found")
    steps = run.table()["n_steps"]
    assert (steps == 20).any() and found("n_steps=2") == f"{(steps == 2).sum()} of 21"
    assert found("n_steps>=9 n!=1") == f"{len(run.where('n_steps>=9', 'n!=1'))} of 21" and found("n=") == "21 of 21"
    page.do("fill", "#search", "").do("select_option", "#run", "")
    page.evaluate("byId('list').scrollTop = 900")
    assert page.do("click", "#next").locator("#list a").count() == 13
    assert page.evaluate("byId('list').scrollTop") == 0 and "scaled_x3 #8" in page.text_content("#about")


def test_a_condition_finds_the_same_prompts_in_a_report_as_in_the_explorer(browser, tmp_path):
    columns = {
        "private": [True, False, None, False],
        "version": ["1.1", "1.10", "", "2"],
        "share": ["0.50", "0.75", "0.50", "1.00"],
        "size": [1, 2.5, None, 10],
        "label": ["yes", "TRUE", "unknown", " a"],
        "bit": [1, 0, 0, 1],
        "marked": ["1", "NA", "2", "2"],
        "my topic": ["owls", "Snowy Owls", "Owls", "cats"],
    }
    rows = [{"prompt": f"P{at}", **{name: cells[at] for name, cells in columns.items()}} for at in range(4)]
    run = record(tmp_path / "store", tiny.build(), rows, max_new_tokens=2, sites=[])
    expected = {
        "private!=true": [1, 3], "private=no": [1, 3], "private=''": [2], "private!=''": [0, 1, 3],
        "version=1.1": [0], "version=1.10": [1], "version!=1.10": [0, 3], "version>1.5": [3],
        "share=0.5": [0, 2], "share>.6": [1, 3], "size=1.0": [0], "size!=1": [1, 3], "size<3": [0, 1],
        "label=true": [1], "label=a": [3], "label=Yes": [0], "bit=true": [0, 3], "bit!=1": [1, 2],
        "marked!=1": [2, 3], "marked=NA": [1], "size > 2": [1, 3], "size>.5": [0, 1, 3], "My_Topic=OWLS": [0, 2],
        "my_topic=owls and bit=1": [0], '"my topic" = "snowy owls"': [1], "my_topic='snowy owls'": [1], "#2": [2],
        "bit=1, size>5": [3], "owls p2": [2], "size<=1e0": [0], "role=user": [0, 1, 2, 3], "role=tool": [],
    }  # fmt: skip
    with serve(run) as explorer:
        for url in (ss.write_report(run, tmp_path / "report.html", progress=False), explorer.url):
            with opened(browser, url) as page:
                search = """async query => {
                    const found = await ask('search', {run: '', terms: parseQuery(query, store.runs).terms, page: 0});
                    return found.items.map(each => each.prompt);
                }"""
                assert {query: page.evaluate(search, query) for query in expected} == expected


def test_a_point_of_the_probes_leads_to_a_units_examples(page, run):
    page.do("click", "#to-units")
    best = ss.to_table(ss.probe(run, folds=5)).nlargest(1, "r2").iloc[0]
    assert f"{best['site']} in layer {best['layer']}: R² {best['r2']:.2f}" in page.text_content("#best")
    page.do(page.locator("#probe-chart circle", has_text="attn_out, layer 1").dispatch_event, "click")
    unit = ss.to_table(ss.units(run, site="attn_out", layer=1))["unit"][0]
    assert (
        page.do("click", "#ranked a >> nth=0").text_content("#unit-name").startswith(f"attn_out, layer 1, unit {unit}")
    )
    values = run["attn_out"][:, :, 1, unit].compute()
    shown = [float(cell.replace("\u2212", "-")) for cell in page.texts("#examples b")]
    np.testing.assert_allclose(shown, np.sort(values.max("step"))[::-1][:20], atol=0.006)
    page.do("click", "#signs :text('lowest')").do("click", "#examples a >> nth=0")
    prompt, step = (each.item() for each in values.argmin(...).values())
    assert f"main #{prompt} " in page.text_content("#about") and page.text_content("#token").startswith(f"Step {step}:")
    np.testing.assert_allclose(page.titles(), values[prompt].dropna("step"), atol=0.006)
    assert page.get_attribute('#tokens [data-step="-1"]', "title").startswith("step 0 read")
    assert "token that its step read" in page.text_content("#legend")


def test_texts_stand_side_by_side_from_where_they_part(page, store):
    runs = [ss.open_run(store / "tiny" / name) for name in ("main", *EDITED)]
    page.do("click", "#to-pair").do("select_option", "#right", "tiny/scaled_x3")
    for prompt in (4, 9):
        rows = [each.table().loc[prompt] for each in runs]
        page.do("click", f"#list a >> nth={prompt}")
        assert page.texts("#texts .text") == [row["completion"] for row in rows]
        before, after = (each["token"][prompt].to_numpy() for each in runs[::2])
        assert f"part at step {(before != after).argmax()}." in page.text_content("#parting")
        assert page.text_content("#texts").count("cut off") == sum(row["finish_reason"] == "length" for row in rows)
        assert page.text_content("#pair-asked") == rows[0]["prompt_text"]
    changes = page.evaluate("wordChanges('The old owl flew off, at night.', 'The owl flew away at night.')")
    assert ["".join(word for word, is_changed in side if is_changed) for side in changes] == [" old off,", " away"]
    assert [page.do("click", "#swap").input_value("#left"), page.input_value("#right")] == [
        "tiny/scaled_x3",
        "tiny/main",
    ]
    assert "scaled_x3 #9" in page.do("click", "#sides a >> nth=0").text_content("#about")


def test_every_figure_is_drawn_and_a_phone_can_read_it(browser, url):
    with opened(browser, url, width=390, view="figures") as page:
        captions = " ".join(page.texts("figcaption"))
        assert all(part in captions for part in ("Cumulative weighted attribution", "and head", "By factor"))
        sizes = "image => image.naturalWidth > 500 && image.getBoundingClientRect().width > 0.55 * image.naturalWidth"
        assert page.locator("img").evaluate_all(f"all => all.every({sizes})")
        assert "diff is the change from main" in page.text_content("#figures details")
        page.do("click", ".picture >> nth=0").do(page.keyboard.press, "ArrowRight").wait_for_timeout(300)
        assert page.locator(".picture").first.evaluate("box => box.scrollLeft") > 0 and "step=" not in page.url


@pytest.mark.filterwarnings("ignore:.*is a replay")
def test_stored_text_stays_as_it_is(browser, tmp_path):
    said = [MARKUP, "🙂 Grüße 你好\nok", "مرحبا بالعالم", "a"]
    rows = [{"text": f"{i} {MARKUP}", "said": text, "n": 1 + i} for i, text in enumerate(said)]
    options = {"template": "<b>{text}", "replay": "said", "max_new_tokens": 200, "logits": 5, "sites": ["mlp_out"]}
    run = record(tmp_path / "<i>", tiny.build(max_position_embeddings=512), rows, **options)
    run = ss.label(run, pd.DataFrame({"prompt": [0], "step": [1], "kind": [MARKUP]}))
    model = {"model": tiny.build(), "tokenizer": tiny.tokenizer()}
    ss.intervene(run, ss.Zero(ss.Target("mlp_out", 0)), name="zero", note=MARKUP, **model)
    with serve(tmp_path / "<i>") as explorer:
        for url in (explorer.url, ss.write_report(tmp_path / "<i>", tmp_path / "report.html")):
            with opened(browser, url, view="pair", colour="label:kind") as page:
                assert page.text_content("#pair-asked") == f"<b>0 {MARKUP}" and MARKUP in page.text_content("#sides")
                assert page.do("click", "#to-figures").do("click", "#to-generations").texts("#legend .key") == [MARKUP]
                assert page.text_content("h1") == "llama · <i>" and 'template="<b>{text}"' in page.text_content("#runs")
                assert all(MARKUP in page.text_content(part) for part in ("#asked", "#columns", "#runs", "#list"))
                for number, text in enumerate(said[:3]):
                    page.do("click", f"#list a >> nth={number}")
                    assert "".join(page.texts("#tokens span:not(.prompt)")).replace("↵", "") == f"{text}</s>"
                    assert "\ufffd" not in page.text_content("#detail")
                assert 'chose "\\xd9"' in page.text_content("#token")
                first, second = (page.locator(f'#tokens [data-step="{step}"]').bounding_box() for step in (1, 3))
                assert first["x"] > second["x"]  # Arabic runs from right to left.
                assert page.do("click", "#nearby button >> nth=2").text_content("#token").startswith("Step 2:")
                assert page.evaluate("window.ran") is None and page.locator("img[src=x], i").count() == 0


def test_a_page_that_would_be_too_large_samples_and_says_so(browser, store, tmp_path, monkeypatch):
    monkeypatch.setattr(report_page, "MAX_BYTES", 170_000)
    monkeypatch.setattr(report_page, "_SECTIONS_FRACTION", 0.2)
    path = ss.write_report(store, tmp_path / "small.html", progress=False)
    assert 160_000 < path.stat().st_size <= 170_000
    with opened(browser, path) as page:
        count = int(page.text_content("#matches").split()[0])
        assert 3 <= count < 63 and f"random sample of {count} of the 63" in page.text_content("#notes")
        assert page.do("click", "#to-pair").is_visible("#sides") and "Left out for size" in page.text_content("main")
        absent = min(set(range(21)) - set(page.evaluate("embedded.runs[0].generations.map(each => each.prompt)")))
    with opened(browser, path, run="tiny/main", prompt=absent) as page:
        assert "is not in this page" in page.inner_text("#detail")


def test_a_sweep_of_many_factors_fits_a_phone(browser, run, tmp_path):
    factors = {f"s_x{factor}": ss.Scale(ss.Target("mlp_out", 0), factor) for factor in range(-12, 13)}
    ss.sweep(run.select([0, 3]), {"plain": [], **factors}, store=tmp_path / "store", compute=QUIET)
    path = ss.write_report(tmp_path / "store", tmp_path / "r.html")
    with opened(browser, path, width=390, view="pair", run="tiny/s_x1") as page:
        assert (
            page.locator("#texts tr").count() == 26 and page.text_content("#parting") == "The two texts are the same."
        )
        assert page.evaluate("document.documentElement.scrollWidth") == 390 and page.is_hidden("#to-units")


def test_the_page_explains_what_short_empty_and_unfinished_runs_lack(browser, tmp_path, model_folder):
    run = record(tmp_path / "store", model_folder, ["Hi"], sites=["attn_out", "mlp_out"], layers=[1], max_new_tokens=3)
    ss.intervene(run, ss.Scale(ss.Target("embed"), 3e38, steps="0:"), name="overflow", compute=QUIET)
    record(tmp_path / "store", model_folder, ["Hi"], run="killed")
    shutil.rmtree(tmp_path / "store/tiny/killed" / records.COMMITS)
    with opened(browser, ss.write_report(tmp_path / "store", tmp_path / "report.html")) as page:
        assert "left out: tiny/killed" in page.text_content("#notes") and page.locator("#dla button").count() == 2
        assert "DLA of the MLPs of layer 1" in page.do("select_option", "#colour", "dla:MLP").text_content("#legend")
        assert "a probe needs at least 10" in page.do("click", "#to-units").inner_text("#analysis")
        assert "the report's target" in page.do("click", "#to-figures").inner_text("#figures")
        page.do("click", "#to-generations")
        page.do("click", "#list a >> nth=-1")
        assert page.text_content("#token") == "This generation has no steps."


def test_a_selection_is_named(browser, store, tmp_path):
    path = ss.write_report(store, tmp_path / "some.html", where=["n=1", "words>=0"], progress=False)
    with opened(browser, path) as page:
        assert "Only prompts with n=1 and words>=0" in page.inner_text("#notes")
        assert page.locator("#list a").count() == 3 * 7


def test_mistakes_get_one_line(own_run, cli):
    cli("report", "nowhere", fails="No stepstore data")
    cli("report", "store", "--out", "report.pdf", fails="Unknown kind of output")
    cli("report", "store", "--where", "n=9", fails="loosen the condition")
    cli("report", "store", "--target", "nope", fails="no column 'nope'")
    cli("report", "store", "--target", "group", fails="where a number is needed")


def test_a_damaged_store_gets_no_report(own_run, cli, tmp_path):
    (tmp_path / "store/tiny/main/resid_mid/c.0.0.0.0").unlink()
    assert "is missing" in cli("report", "store", status=1).err and not (tmp_path / "report.html").exists()
