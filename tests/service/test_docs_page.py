"""/docs sends what curl would send, and gives what curl would get."""

import io
import json
import re
import tarfile

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.service.browser import browser, visit  # noqa: F401

# ruff: noqa: F811

X = np.array([[0.1, -2.5, 3], [4, 200.75, -6]], np.float32)


def try_out(page, spec, path, method="post"):
    """The route's block, ready to be filled in."""
    block = page.locator(f".opblock-{method}").filter(has=page.locator(f'[data-path="{path}"]'))
    tag = page.locator(f'[data-tag="{spec["paths"][path][method]["tags"][0]}"]')
    page.locator(".opblock").first.wait_for()
    if tag.get_attribute("data-is-open") != "true":
        tag.click()
    block.locator(".opblock-summary-control").click()
    block.locator(".try-out__btn").click()
    return block


def execute(page, block):
    with page.expect_response(lambda answer: answer.request.resource_type == "fetch") as answer:
        block.locator("button.execute").click()
    return answer.value


def downloaded(page, block, extension):
    link = block.locator(f'a[download$=".{extension}"]')
    with page.expect_download() as download:
        link.click()
    return download.value.path().read_bytes()


@pytest.fixture(scope="module")
def spec(module_service):
    return module_service.get("/openapi.json").json()


def test_files_are_downloaded_intact(module_service, spec, visit):
    page = visit(module_service, "/docs")
    block, body = try_out(page, spec, "/tensor/matmul"), {"a": X.tolist(), "b": X.T.tolist()}
    block.locator("textarea").fill(json.dumps(body))
    for extension in ("npy", "npz", "safetensors"):
        accept = f"application/x-{extension}"
        block.locator(".response-control-media-type--accept-controller select").select_option(accept)
        execute(page, block)
        wanted = module_service.post("/tensor/matmul", json=body, headers={"accept": accept}).content
        assert downloaded(page, block, extension) == wanted

    block = try_out(page, spec, "/snapshot", "get")
    execute(page, block)
    with tarfile.open(fileobj=io.BytesIO(downloaded(page, block, "tar"))) as snapshot:
        assert snapshot.extractfile("shunter.sqlite").read().startswith(b"SQLite format 3\0")


def test_a_large_integer_is_shown_as_it_was_sent(module_service, spec, visit):
    page = visit(module_service, "/docs")
    block = try_out(page, spec, "/tensor/add")
    block.locator("textarea").fill('{"a": [9007199254740991], "b": [2], "input_dtype": "int64"}')
    execute(page, block)
    expect(block.locator(".live-responses-table")).to_contain_text("9007199254740993")


def test_a_file_form_sends_only_what_was_filled_in(module_service, spec, visit, npy):
    page = visit(module_service, "/docs")
    for op, files, fields, name, wanted in (
        ("matmul", (X, X.T), {}, "result", X @ X.T),
        ("sum", (X,), {}, "result", X.sum()),
        ("topk", (X,), {"k": "2"}, "indices", [[2, 0], [1, 0]]),
    ):
        block = try_out(page, spec, f"/tensor/{op}")
        block.get_by_label("Request content type").select_option("multipart/form-data")
        for position, array in enumerate(files):
            file = {"name": "x.npy", "mimeType": "application/octet-stream", "buffer": npy(array)}
            block.locator("input[type=file]").nth(position).set_input_files(file)
        for field, value in fields.items():
            box = block.locator(f'[data-property-name="{field}"] input')
            expect(box).not_to_have_value("0")  # It is required, and has no default to offer.
            box.fill(value)
        answer = execute(page, block)
        assert answer.status == 200, answer.text()
        assert np.shape(answer.json()[name]) == np.shape(wanted)
        np.testing.assert_allclose(answer.json()[name], wanted, rtol=1e-6)
        sent = re.findall(r"-F '(\w+)=", block.locator(".curl").inner_text())
        assert len(sent) == len(files) + len(fields), sent


def test_a_file_as_the_whole_body(module_service, spec, visit, npy):
    page = visit(module_service, "/docs")
    block = try_out(page, spec, "/tensors/{name}", "put")
    block.get_by_label("Request content type").select_option("application/x-npy")
    block.locator("input[type=file]").set_input_files({"name": "x.npy", "mimeType": "", "buffer": npy(X)})
    answer = execute(page, block)
    assert answer.status == 200, answer.text()
    assert module_service.get(answer.url, headers={"accept": "application/x-npy"}).content == npy(X)


def test_a_key_that_is_not_ascii(start_service, spec, visit):
    key = "clé-鍵"
    page = visit(start_service("--api-key", key, "--api-key", "naïve"), "/docs")
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    block = try_out(page, spec, "/tensor/matmul")
    assert execute(page, block).status == 200
    expect(block.locator(".curl")).to_contain_text(f"Bearer {key}")

    page.locator("button.authorize").first.click()  # Swagger UI's own dialog
    dialog = page.locator(".modal-ux")
    dialog.get_by_text("Logout").click()
    dialog.locator("input").fill("naïve")
    dialog.locator("button.authorize").click()
    dialog.get_by_text("Close").click()
    assert execute(page, block).status == 200
    expect(block.locator(".curl")).to_contain_text("Bearer naïve")
