"""What Chromium really sends from another origin's page, and from a name that has been pointed at the service."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.drivers import missing

ONLY_LOOPBACK = "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
STORE = "url => fetch(url, {method: 'POST', body: '[1]', mode: 'no-cors'}).then(answer => answer.status)"


@pytest.mark.slow
def test_only_the_services_own_page_can_write(module_service, small_service):
    if not (program := shutil.which("chromium")):
        missing("chromium", "the browser")
    own, rebound = (f"http://{host}:{module_service.port}" for host in ("127.0.0.1", "rebound.test"))
    other = f"http://127.0.0.1:{small_service.port}"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program, args=[ONLY_LOOPBACK, "--no-proxy-server"]).new_page()
        # /health is a document of that origin which no policy restrains.
        for name, origin, target, status in (
            ("a", other, own, 403),
            ("b", rebound, rebound, 403),
            ("c", own, own, 200),
        ):
            page.goto(f"{origin}/health")
            with page.expect_response(f"{target}/tensor/abs?store={name}") as answer:
                page.evaluate(STORE, f"{target}/tensor/abs?store={name}")
            assert answer.value.status == status
        page.goto(f"{rebound}/health")
        assert page.evaluate("fetch('/tensors').then(answer => answer.status)") == 403
    assert [tensor["name"] for tensor in module_service.get("/tensors").json()["tensors"]] == ["c"]
