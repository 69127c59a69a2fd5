"""A Chromium that can reach only loopback. Test modules import its fixtures."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.drivers import missing

MARKUP = "<img src=x onerror=alert(1)>"
# No name resolves, and no address but this one.
ONLY_LOOPBACK = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        missing("chromium", "the browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*ONLY_LOOPBACK, "--disable-gpu"])


@pytest.fixture
def visit(browser):
    """Opens a page. It must then ask no other origin for anything, break no policy and throw no error."""
    context, faults = browser.new_context(), []
    context.set_default_timeout(60_000)

    def open_page(service, path="/", width=1280, **reports):
        page, origin = context.new_page(), f"http://127.0.0.1:{service.port}"
        own = (f"{origin}/", f"blob:{origin}/", "data:")
        page.set_viewport_size({"width": width, "height": 900})
        page.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda said: said.type != "error" or is_refusal(said.text) or faults.append(said.text))
        for name in reports:  # These stand in for what only other hardware would report.
            page.route(f"**/{name}", lambda route, _, name=name: route.fulfill(json=reports[name]))
        page.goto(origin + path)
        return page

    def is_refusal(text):
        return re.search(
            "Failed to load resource: (.* status of (401|403|409|422|503)|net::ERR_(CONNECTION|EMPTY))", text
        )

    yield open_page
    context.close()
    assert not faults


def section(page, title):
    return page.get_by_role("region", name=title, exact=True)
