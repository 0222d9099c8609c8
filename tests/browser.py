"""A real headless Chromium, for the report's tests and its benchmark."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
# Chromium would otherwise call home by itself.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        yield browser
        browser.close()


@contextmanager
def opened(browser, path, view="overview", **options):
    """The report at `path`. Any console message, error or request for another address fails."""
    page = browser.new_page(viewport={"width": 1366, "height": 800}, **options)
    page.set_default_timeout(20_000)
    faults = []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("request", lambda r: r.url.startswith(path.as_uri()) or faults.append(r.url))
    page.goto(f"{path.as_uri()}#{view}")
    page.wait_for_selector("nav")
    yield page
    page.close()
    assert not faults
