"""Driving the page in headless Chromium."""

import os
import shutil
from contextlib import contextmanager
from urllib.parse import urlencode

from playwright.sync_api import sync_playwright

import stepstore as ss

MARKUP = '</script><!--<img src=x onerror="window.ran=1"><script>window.ran=1</script>{{ 7 * 7 }} &amp; $\\frac$'
FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
# The page's security policy forbids wait_for_function.
UNTIL_IDLE = """async () => {
    const end = Date.now() + 60000;
    while (!showing || typing || document.querySelector('[aria-busy=true]')) {
        if (Date.now() > end) throw new Error('The page stays busy.');
        await new Promise(done => setTimeout(done, 5));
    }
}"""


@contextmanager
def chromium():
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert program, "Chromium is missing; run: make browser"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*FLAGS.split(), "--disable-sync"])


def serve(source, **options):
    return ss.view(source, port=0, open=False, wait=False, **options)


class Page:
    """A browser's page, each of whose actions waits until all that follows from it is drawn."""

    def __init__(self, page):
        self.page = page

    def __getattr__(self, name):
        return getattr(self.page, name)

    def settled(self):
        self.page.evaluate(UNTIL_IDLE)
        return self

    def do(self, action, *args, **options):
        (getattr(self.page, action) if isinstance(action, str) else action)(*args, **options)
        return self.settled()

    def step(self, step):
        """Click the token that a step chose."""
        return self.do("click", f'#tokens [data-step="{step}"]')

    def titles(self, selector="#tokens span"):
        """Return the number that ends each element's tooltip, where there is one."""
        found = self.page.locator(selector).evaluate_all("all => all.map(each => each.title)")
        return [float(title.rpartition(": ")[2].replace("\u2212", "-")) for title in found if title[-1:].isdigit()]

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def top_of(self, selector):
        return self.page.locator(selector).bounding_box()["y"]


@contextmanager
def opened(browser, url, width=1280, **view):
    """Open a page at a view. Check afterwards that it raised no error, and asked for nothing from elsewhere."""
    url = url if isinstance(url, str) else url.as_uri()
    page, faults = browser.new_page(viewport={"width": width, "height": 800}), []
    own = ("data:", url.partition("?")[0])
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    try:
        yield Page(page).do("goto", f"{url}#{urlencode(view)}")
    finally:
        page.close()
    assert not faults
