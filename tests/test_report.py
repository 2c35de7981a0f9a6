"""The report, in headless Chromium."""

import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import tiny
from helpers import QUIET, lists, record
from playwright.sync_api import sync_playwright
from scipy.special import softmax

import stepstore as ss
from stepstore.report import page as report_page
from stepstore.store.format import records

MARKUP = '</script><!--<img src=x onerror="window.ran=1"><script>window.ran=1</script>{{ 7 * 7 }} &amp; $\\frac$'
FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert chromium, "Chromium is missing; run: make browser"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*FLAGS.split(), "--disable-sync"])


@contextmanager
def opened(browser, path):
    """Open the page, and check afterwards that it raised no error and asked for no other file."""
    page, faults = browser.new_page(offline=True), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(("data:", path.as_uri())) or faults.append(request.url))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert not faults


def titles(page, selector):
    """Return the number that ends each element's tooltip."""
    found = page.locator(selector).evaluate_all("all => all.map(each => each.title)")
    return [float(title.rpartition(": ")[2].replace("\u2212", "-")) for title in found]


@pytest.fixture(scope="module")
def store(run, tmp_path_factory):
    folder = shutil.copytree(run.path.removesuffix("/tiny/main"), tmp_path_factory.mktemp("report") / "store")
    conditions = {f"scaled_x{factor}": ss.Scale(ss.Target("attn_out", 1), factor) for factor in (-3, 3)}
    ss.sweep(folder / "tiny/main", conditions, compute=QUIET)
    return folder


@pytest.fixture(scope="module")
def report(store):
    return ss.write_report(store, store.with_name("report.html"), progress=False)


@pytest.fixture
def page(browser, report):
    with opened(browser, report) as page:
        yield page


@pytest.fixture(scope="module")
def longest(run):
    """The longest generation that ended by itself, as a run of one prompt."""
    return run.select([int(run.table().query("finish_reason == 'eos'")["n_steps"].idxmax())])


@pytest.fixture(scope="module")
def attribution(longest):
    return ss.dla(longest, heads=True).isel(prompt=0, step=slice(len(lists(longest["token"])[0]))).compute()


@pytest.fixture
def viewer(page, longest):
    """The page, with that generation selected."""
    page.select_option("#run", label="tiny/main")
    page.locator("#list button").nth(int(longest.table().index[0])).click()
    return page


def test_a_generation_shows_its_prompt_and_its_text(viewer, longest):
    text = longest.table().iloc[0]
    assert viewer.text_content("#asked") == text["prompt_text"]
    tokens = viewer.locator("#tokens button:not(.silent)").all_text_contents()
    assert "".join(tokens) == text["completion"].replace("\n", "↵")


def test_the_tokens_first_show_the_signs_that_cwa_uses(viewer, longest, attribution):
    signs = titles(viewer, "#tokens button")
    assert np.mean(signs * attribution["mlp"][:, 0]) == pytest.approx(
        ss.cwa(longest, target="n")["mlp"][0, 0].compute().item(), abs=1e-5
    )


def test_a_click_on_a_token_shows_its_attribution(viewer, attribution):
    viewer.locator("#tokens button").nth(2).click()
    expected = np.vstack([attribution["attn"][2].T, attribution["mlp"][2]])
    np.testing.assert_allclose(titles(viewer, "#map button"), expected.ravel(), atol=0.006)


def test_a_click_on_a_token_shows_its_alternatives(viewer, longest):
    viewer.locator("#tokens button").nth(2).click()
    probabilities = softmax(longest["logits"][0, 2].to_numpy())
    shown = [float(cell.rstrip("%")) / 100 for cell in viewer.locator("#alternatives .n").all_text_contents()]
    np.testing.assert_allclose(shown, np.sort(probabilities)[::-1][:5], atol=6e-4)
    assert viewer.locator("#alternatives tr").first.get_attribute("class") == "chosen"


def test_the_left_arrow_goes_one_step_back(viewer):
    viewer.locator("#tokens button").nth(2).click()
    viewer.keyboard.press("ArrowLeft")
    assert viewer.text_content("#token").startswith("Step 1:")


def test_the_tokens_can_be_coloured_by_a_head_or_by_probability(viewer, longest, attribution):
    viewer.locator("#tokens button").nth(1).click()
    viewer.locator('#map button[title^="layer 1, head 2"]').click()
    np.testing.assert_allclose(titles(viewer, "#tokens button"), attribution["attn"][:, 1, 2], atol=0.006)
    viewer.get_by_role("button", name="probability").click()
    probabilities = np.exp(longest["token_logprob"][0, : attribution.sizes["step"]])
    np.testing.assert_allclose(titles(viewer, "#tokens button"), probabilities, atol=0.006)


def test_the_page_counts_the_runs_and_lists_their_edits(page):
    assert "3 runs, 63 generations" in page.text_content("#summary") and "sample" not in page.inner_text("header")
    assert "factor=-3.0" in page.text_content("#runs")


def test_search_matches_words_in_any_case_and_columns(page):
    page.fill("#search", "BROWN cat")
    assert page.locator("#list button").count() == 9
    page.fill("#search", "brown cat group=b")
    page.locator("#list button").last.click()
    assert "scaled_x3 #9" in page.text_content("#about") and "needs a run with" in page.text_content("#map-note")


def test_every_figure_is_drawn(page):
    captions = " ".join(page.locator("figcaption").all_text_contents())
    assert all(part in captions for part in ("tells the step", "units of attn_out", "and head", "By factor"))
    assert page.locator("img").evaluate_all("all => all.every(image => image.naturalWidth > 500)")


def test_a_prompts_texts_stand_side_by_side(page, store):
    page.select_option("#case", "4")
    for row, name in zip(page.locator("#texts tr").all(), ("main", "scaled_x-3", "scaled_x3"), strict=True):
        words = " ".join(row.locator("span, ins").all_text_contents()).split()
        assert words == ss.open_run(store / "tiny" / name).table()["completion"][4].split()


def test_markup_stays_text(browser, tmp_path):
    rows = [{"text": f"{i} {MARKUP}", "said": MARKUP, "n": 1 + i} for i in range(4)]
    run = record(
        tmp_path / "<i>",
        tiny.build(max_position_embeddings=512),
        rows,
        template="<b>{text}",
        replay="said",
        max_new_tokens=200,
        logits=2,
    )
    ss.intervene(run, ss.Zero(ss.Target("mlp_out", 0)), name="zero", model=tiny.build(), tokenizer=tiny.tokenizer())
    with opened(browser, ss.write_report(tmp_path / "<i>", tmp_path / "report.html")) as page:
        page.locator("#tokens button").nth(9).click()
        assert page.text_content("#asked") == page.text_content("#case-asked") == f"<b>0 {MARKUP}"
        assert page.text_content("#tokens") == f"{MARKUP}</s>" and page.text_content("h1") == "<i>"
        assert MARKUP in page.text_content("#columns") and MARKUP in page.text_content("#texts")
        assert 'template="<b>{text}"' in page.text_content("#runs") and page.locator("#alternatives tr").count() == 2
        assert page.evaluate("window.ran") is None and page.locator("img[src=x], i").count() == 0


def test_a_page_that_would_be_too_large_samples_and_says_so(browser, store, tmp_path, monkeypatch):
    monkeypatch.setattr(report_page, "MAX_BYTES", 60_000)
    path = ss.write_report(store, tmp_path / "small.html", progress=False)
    assert 55_000 < path.stat().st_size <= 60_000
    with opened(browser, path) as page:
        count = page.locator("#list button").count()
        assert 3 <= count < 63 and f"random sample of {count} of them" in page.text_content("#summary")
        assert page.locator("#texts tr").count() in (1, 2, 3) and "Left out for size" in page.text_content("main")


def test_the_page_explains_what_short_empty_and_unfinished_runs_lack(browser, tmp_path, model_folder):
    run = record(tmp_path / "store", model_folder, ["Hi"], sites=["attn_out", "mlp_out"], layers=[1], max_new_tokens=3)
    ss.intervene(run, ss.Scale(ss.Target("embed"), 3e38, steps="0:"), name="overflow", compute=QUIET)
    record(tmp_path / "store", model_folder, ["Hi"], run="killed")
    shutil.rmtree(tmp_path / "store/tiny/killed" / records.COMMITS)
    with opened(browser, ss.write_report(tmp_path / "store", tmp_path / "report.html")) as page:
        text = page.text_content("main")
        assert "left out: tiny/killed" in text and "a probe needs at least 10" in text and "--target" in text
        assert page.locator("#map button").count() == 2
        page.locator("#list button").last.click()
        assert page.text_content("#token") == "This generation has no steps."


def test_a_selection_is_named(browser, store, tmp_path):
    path = ss.write_report(store, tmp_path / "some.html", where=["n=1", "words>=0"], progress=False)
    with opened(browser, path) as page:
        assert "Only prompts with n=1 and words>=0" in page.inner_text("header")
        assert page.locator("#list button").count() == 3 * 7


def test_mistakes_get_one_line(own_run, cli):
    cli("report", "nowhere", fails="No stepstore data")
    cli("report", "store", "--out", "report.pdf", fails="Unknown kind of output")
    cli("report", "store", "--where", "n=9", fails="loosen the condition")
    cli("report", "store", "--target", "nope", fails="no column 'nope'")
    cli("report", "store", "--target", "group", fails="where a number is needed")


def test_a_damaged_store_gets_no_report(own_run, cli, tmp_path):
    (tmp_path / "store/tiny/main/resid_mid/c.0.0.0.0").unlink()
    assert "is missing" in cli("report", "store", status=1).err and not (tmp_path / "report.html").exists()
