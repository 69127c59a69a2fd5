"""The dashboard's devices, form and plot, and what both pages share."""

import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.service.browser import MARKUP, browser, section, visit  # noqa: F401

# ruff: noqa: F811


def test_pages_carry_a_policy_and_can_be_cached(service):
    for path in ("/", "/docs", "/static/dashboard.js"):
        answer = service.get(path)
        policy = answer.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert not re.search(r"unsafe|http|\*", policy)
        assert service.get(path, headers={"if-none-match": answer.headers["etag"]}).status_code == 304
    assert service.get("/static/..%2Fsettings.py").status_code == 404


def test_the_dashboard_shows_devices_and_follows_the_service(service, visit, npy):
    report, page = service.get("/devices").json(), visit(service)
    devices = section(page, "Devices")
    for device in report["devices"]:
        expect(devices).to_contain_text(device["name"])
    for entry in report["unavailable"]:
        expect(devices).to_contain_text(entry["reason"])
        expect(devices).to_contain_text(entry["fix"])

    service.put("/tensors/shown", content=npy(np.ones((96, 32), np.float32)))
    for _ in range(3):
        service.post("/tensor/tanh?x=shown&backend=cpu/scalar")
    expect(page.get_by_role("row", name=re.compile(r"shown cpu 96.32 float32 12 KiB 1"))).to_be_visible()
    expect(page.get_by_role("row", name=re.compile(r"tanh cpu.scalar float32 96.32 3 "))).to_be_visible()

    table = page.get_by_role("region", name="Ops, by total time")
    table.focus()
    service.delete("/tensors/shown")
    expect(section(page, "Resident tensors")).not_to_contain_text("shown")
    expect(table).to_be_focused()


def test_the_form_works_by_keyboard_on_a_narrow_screen(service, visit):
    page = visit(service, width=320)
    expect(page.get_by_role("combobox", name="Backend")).to_contain_text("cpu/scalar")
    page.get_by_role("combobox", name="Op").focus()
    for choice in ("add", "cpu/scalar"):
        page.keyboard.type(choice)
        page.keyboard.press("Tab")
    page.keyboard.press("Control+a")
    page.keyboard.insert_text('{"a": [9007199254740993], "b": [2], "input_dtype": "int64"}')
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    outcome = page.locator("#outcome")
    expect(outcome).to_contain_text("Ran on cpu/scalar")
    expect(outcome).to_contain_text("[9007199254740995]")
    expect(outcome.get_by_role("row", name=re.compile("cpu.scalar .* (measured|scaled|estimated)"))).to_be_visible()
    assert page.evaluate("() => document.documentElement.scrollWidth") == 320

    page.get_by_label("Arguments").fill(json.dumps({"a": [1], "b": [2], MARKUP: 1}))
    page.get_by_role("button", name="Run").click()
    expect(outcome).to_contain_text(MARKUP)
    expect(outcome.locator("img")).to_have_count(0)


def test_a_kernel_that_is_set_aside_is_shown_with_its_device(service, visit):
    card = {"id": "cuda:0", "name": "A card", "kind": "discrete", "state": "ready", "backends": ["cuda:0/tiled"]}
    card |= {"memory_bytes": 9, "memory_used_bytes": 0, "set_aside": [{"kernel": "map add", "reason": MARKUP}]}
    page = visit(service, devices={"devices": [card], "unavailable": []})
    expect(page.locator("#devices")).to_contain_text(f"The kernel map add is set aside, because {MARKUP}")


def test_the_plot_compares_devices_by_work_done_and_leaves_out_wrong_answers(service, visit):
    def entry(side, *candidates):
        named = [dict(zip(("backend", "work", "seconds", "rejected"), each, strict=True)) for each in candidates]
        sizes = {"sizes_up_to": [side], "sizes": {"elements": side}}
        return {"op": "add", "dtypes": "float32", "layout": MARKUP, "candidates": named} | sizes

    entries = [
        entry(4096, ("cpu/scalar", 10, 1, False)),
        entry(4096, ("cuda:0/tiled", 80, 2, False), ("cuda:0/cublas", 80, 1, True)),
        entry(16, ("cpu/scalar", 1, 4, False), ("cpu/scalar", 1, 1, False)),
        entry(16, ("cuda:0/tiled", 1, 10, False)),
    ]
    page = visit(service, tuning={"mode": "online", "pending": 0, "entries": entries})
    expect(page.locator("#plot rect")).to_have_text(["cpu/scalar wins at 16", "cuda:0/tiled wins at 4096"])
    page.get_by_text("As a table").click()
    expect(page.locator("#plot-table th").first).to_have_text("Sizes up to elements")
    cells = ["16", "cpu/scalar", "100%", "10%", "4096", "cuda:0/tiled", "25%", "100%"]
    expect(page.locator("#plot-table td")).to_have_text(cells)
    heights = [float(dot.get_attribute("cy")) for dot in page.locator("#plot circle").all()]
    assert heights[0] == heights[3] < heights[1] < heights[2]
    expect(page.get_by_role("combobox", name="Calls")).to_contain_text(MARKUP)


def test_the_dashboard_says_what_has_failed(service, visit):
    report = service.get("/devices").json()
    report["devices"].append(report["devices"][0] | {"id": "cuda:0", "state": "failed", "reason": "it fell off"})
    report["workers"] = [{"address": "tcp://127.0.0.1:1", "state": "failed", "reason": MARKUP}]
    page = visit(service, devices=report, tensors={"tensors": [], "not_loaded": [{"name": "docs", "error": "torn"}]})
    expect(page.get_by_role("article").filter(has_text="failed")).to_contain_text(["it fell off", MARKUP])
    expect(section(page, "Resident tensors")).to_contain_text("docs is not loaded: torn")


@pytest.mark.slow
def test_measuring_fills_the_plot_with_the_tuners_winners(start_service, visit, tmp_path):
    service = start_service("--cache-dir", tmp_path / "cache")
    service.get("/devices")
    page = visit(service)
    expect(page.locator("#plot")).to_contain_text("Nothing has been measured")
    page.get_by_role("button", name="Measure matmul").click()
    expect(page.locator("#measuring")).to_contain_text("1024")
    expect(page.locator("#measuring")).to_be_empty()
    entries = [entry for entry in service.get("/tuning").json()["entries"] if entry["device"] == "cpu"]
    assert entries
    for entry in entries:
        sizes = ".".join(map(str, entry["sizes_up_to"]))
        expect(page.locator("#plot")).to_contain_text(re.compile(f"{entry['winner']} wins at {sizes}"))


def test_both_pages_ask_for_the_key_and_the_docs_run_an_op(start_service, visit):
    service = start_service("--api-key", "sesame")
    page = visit(service)
    expect(page.get_by_label("API key")).to_be_focused()
    expect(page.locator("main")).to_be_hidden()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("That key was refused.")
    page.keyboard.type("sesame\n")
    expect(section(page, "Profile")).to_contain_text("No op is in the profile.")
    page.reload()
    expect(section(page, "Resident tensors")).to_contain_text("There are none.")
    assert "sesame" not in page.url + page.content()
    page.close()

    page = visit(service, "/docs")  # A new tab does not know the key.
    page.get_by_label("API key").fill("sesame")
    page.keyboard.press("Enter")
    page.locator('[data-path="/tensor/matmul"]').click()
    page.locator(".try-out__btn").click()
    page.locator("button.execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text(re.compile(r'"result":\s*\[\s*\[\s*19,\s*22'))
    page.close()
