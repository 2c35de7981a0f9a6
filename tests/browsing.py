"""Driving the page in headless Chromium and Firefox."""

import os
import re
import shutil
from contextlib import contextmanager
from urllib.parse import urlencode

from playwright.sync_api import sync_playwright

import stepstore as ss

MARKUP = '</script><!--<img src=x onerror="window.ran=1"><script>window.ran=1</script>{{ 7 * 7 }} &amp; $\\frac$'
FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
PROGRAMS = {"chromium": "chromium", "firefox": "firefox-esr"}
# The page's security policy forbids wait_for_function.
UNTIL_IDLE = """async () => {
    const end = Date.now() + 60000;
    while (typing || document.querySelector('[aria-busy=true]')) {
        if (Date.now() > end) throw new Error('The page stays busy.');
        await new Promise(done => setTimeout(done, 5));
    }
}"""
IN_SIGHT = """target => {
    const {left, top, width, height} = target.getClientRects()[0] ?? {};
    const found = width && document.elementFromPoint(left + width / 2, top + Math.min(height / 2, 12));
    return Boolean(found) && target.contains(found);
}"""


@contextmanager
def started(name="chromium"):
    """Start the system's own browser. Playwright drives an unpatched Firefox through WebDriver BiDi."""
    program = shutil.which(os.environ.get(name.upper(), PROGRAMS[name]))
    assert program, f"{PROGRAMS[name]} is missing; run: make browsers"
    with sync_playwright() as playwright:
        if name == "firefox":
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=program)
        else:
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

    def tooltips(self, selector="#tokens span"):
        return self.page.locator(selector).evaluate_all("all => all.map(each => each.title)")

    def titles(self, selector="#tokens span"):
        """Return the number that ends each element's tooltip, where there is one."""
        ends = (title.rstrip("%").rpartition(": ")[2] for title in self.tooltips(selector))
        return [float(end.replace("\u2212", "-")) for end in ends if end[-1:].isdigit()]

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def is_in_sight(self, selector):
        """Tell whether an element's first line is in the window, and neither cut off by a pane nor covered."""
        return self.page.locator(selector).first.evaluate(IN_SIGHT)


@contextmanager
def opened(browser, url, width=1280, **view):
    """Open a page at a view. Check afterwards that it raised no error, and asked for nothing from elsewhere."""
    url = url if isinstance(url, str) else url.as_uri()
    page, faults = browser.new_page(viewport={"width": width, "height": 800}), []
    own = ("data:", re.split("[?#]", url)[0])
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    try:
        yield Page(page).do("goto", f"{url}#{urlencode(view)}" if view else url)
    finally:
        page.close()
    assert not faults
