"""Back, reload and a pasted address return to what was being read, in every view, at three widths and in two browsers.

To look at the page afterwards, name a folder for screenshots in STEPSTORE_SCREENSHOTS.
"""

import os
from pathlib import Path

import pytest
import tiny
from browsing import opened, serve, started
from helpers import QUIET, record

import stepstore as ss

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*cut off")]
WIDTHS = (390, 1024, 1280)
SCROLL = "target => target.scrollIntoView({block: 'start'})"
BACK = "() => new Promise(done => { addEventListener('popstate', () => done()); history.back(); })"
FITS = "[document.documentElement.scrollWidth, document.documentElement.scrollHeight, scrollY]"


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    with started(request.param) as each:
        yield each


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Enough prompts, steps, layers and runs for every pane to scroll."""
    folder = tmp_path_factory.mktemp("places")
    model = tiny.save(folder / "tiny", end_tokens=[tiny.END], num_hidden_layers=4, max_position_embeddings=1024)
    rows = [{"prompt": f"The dog {at}", "n": 1 + at % 2, "said": " the dog runs ." * (2 + at % 3)} for at in range(34)]
    rows[30]["said"] *= 60
    sites = ["attn_out", "head_out", "mlp_out", "resid_post", "query", "key"]
    main = record(folder / "store", model, rows, replay="said", max_new_tokens=1000, sites=sites, batch_size=16)
    for factor in (-2, 2, 3, 4, 5, 6, 7):
        edit, recording = (
            ss.Scale(ss.Target("mlp_out", 1), factor),
            ss.Recording(sites=["resid_post"] if factor == 3 else []),
        )
        ss.replay(main, name=f"scaled_x{factor}", edits=edit, recording=recording, compute=QUIET)
    return folder / "store"


@pytest.fixture(scope="module")
def urls(store):
    with serve(store) as explorer:
        yield {"explorer": explorer.url, "report": ss.write_report(store, store.with_name("page.html"), progress=False)}


def scrolled_to(page, selector):
    page.locator(selector).first.evaluate(SCROLL)
    page.wait_for_timeout(400)  # The address follows once the scrolling has paused.
    return selector


def in_the_list(page):
    return [scrolled_to(page, "#list a >> nth=30")], "#list a >> nth=30"


def deep_in_a_text(page):
    page.do("click", "#list a >> nth=30").do("click", "#columns summary").step(450)
    clicked = "#attended a >> nth=3" if page.is_visible("#attended") else '#dla button[title^="layer 0, head 3"]'
    page.do("click", clicked)
    return ['#tokens .current[data-step="450"]', clicked, "#legend b:has-text('layer 0, head 3')"], "#to-runs"


def among_examples(page):
    page.do("click", "#to-units").do("click", "#ranked a >> nth=5")
    assert page.is_in_sight("#examples tr")
    return ["#ranked .current", scrolled_to(page, "#examples a >> nth=6")], "#examples a >> nth=6"


def side_by_side(page):
    page.do("click", "#list a >> nth=30").do("click", "#to-pair").do("select_option", "#right", "tiny/scaled_x3")
    page.do("click", '#sides [data-step="450"]')
    assert page.is_in_sight("#distance-chart")
    return [scrolled_to(page, "#texts a >> nth=1"), "#pair-token:has-text('Step 450')"], "#texts a >> nth=1"


def among_figures(page):
    page.do("click", "#to-figures")
    return [scrolled_to(page, "figcaption:has-text('by layer and head')")], "#to-generations"


def among_runs(page):
    page.do("click", "#to-runs")
    return [scrolled_to(page, ".run:has(h2:text('scaled_x2')) a")], ".run:has(h2:text('scaled_x2')) a >> nth=0"


@pytest.mark.parametrize(("kind", "width"), [*(("explorer", width) for width in WIDTHS), ("report", 390)])
@pytest.mark.parametrize(
    "reach", [in_the_list, deep_in_a_text, among_examples, side_by_side, among_figures, among_runs]
)
def test_what_was_being_read_returns(browser, urls, kind, width, reach, request):
    """`reach` goes to a place, and returns what is read there and a link that leads away."""

    def check(page, size):
        assert [each for each in read if not page.is_in_sight(each)] == []
        assert page.evaluate(FITS) == [size, 800, 0] and not page.locator(".failed:visible").count()

    with opened(browser, urls[kind], width) as page:
        read, away = reach(page)
        check(page, width)
        address = page.evaluate("location.href")
        page.do("click", away)
        assert page.evaluate("location.href") != address
        check(page.do("evaluate", BACK), width)
        check(page.do("reload"), width)
        if folder := os.environ.get("STEPSTORE_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{request.node.callspec.id}.png"))
    other_width = WIDTHS[WIDTHS.index(width) - 1]  # A colleague's window is seldom as wide.
    with opened(browser, address, other_width) as page:
        check(page, other_width)
