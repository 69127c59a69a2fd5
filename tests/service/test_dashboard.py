"""The dashboard while the service changes, fails or answers late."""

import json
import re
import signal

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.service.browser import MARKUP, browser, section, visit  # noqa: F401

# ruff: noqa: F811

SCORE = {
    "version": 2,
    "inputs": {MARKUP: {"dtype": "float32", "shape": ["batch", 8]}},
    "sizes": {"k": 3},
    "steps": [
        {"op": "matmul", "a": MARKUP, "b": {"ref": "table"}, "transpose_b": True, "out": "scores"},
        {"op": "add", "a": "scores", "b": {"ref": "bias"}, "out": "biased"},
        {"op": "topk", "x": "biased", "k": "k", "out": ["best", "index"]},
    ],
    "outputs": ["best", "index"],
}
OUTER = {
    "version": 2,
    "inputs": {"q": {"dtype": "float32", "shape": [-1, 8]}},
    "steps": [{"pipeline": "score", "inputs": {MARKUP: "q"}, "out": ["top", "rows"]}],
    "outputs": ["rows"],
}


def run_op(page, op, arguments=None):
    page.get_by_role("combobox", name="Op").select_option(op)
    if arguments:
        page.get_by_label("Arguments").fill(json.dumps(arguments))
    page.get_by_role("button", name="Run").click()


def test_pipelines_are_listed_with_their_state_and_plan(module_service, visit, npy):
    service = module_service
    for name, shape in (("table", (40, 8)), ("bias", (40,))):
        service.put(f"/tensors/{name}", content=npy(np.ones(shape, np.float32))).raise_for_status()
    for name, pipeline in (("score", SCORE), ("outer", OUTER)):
        service.put(f"/pipelines/{name}", json=pipeline).raise_for_status()
    service.post("/pipelines/score/run", json=[[1] * 8] * 5).raise_for_status()
    page = visit(service, width=360)
    card = page.get_by_role("article", name="score")
    expect(card.get_by_role("heading")).to_have_text("score ready")
    facts = [
        f"{MARKUP}: float32 [batch, 8]",
        "k = 3",
        "best: float32 [batch, k]",
        "index: int64 [batch, k]",
        "table",
        "bias",
    ]
    expect(card.get_by_role("definition")).to_have_text(facts)
    expect(page.get_by_role("article", name="outer").get_by_role("definition")).to_contain_text(["score"])
    (kernel,) = service.get("/pipelines/score/plan").json()["actions"]
    shape = ".".join(map(str, kernel["shape"]))
    times = r"[\d.]+ .?s (measured|scaled|estimated)"
    expect(card.get_by_role("row", name=re.compile(rf"matmul\+add\+topk cpu.\w+ {times} \w+ {shape}"))).to_be_visible()
    for other in {each["backend"] for each in kernel["alternatives"]} - {kernel["backend"]}:
        expect(card).to_contain_text(f"{other}: ")
    assert page.evaluate("() => document.documentElement.scrollWidth") == 360

    card.get_by_text("Plan", exact=True).click()
    service.patch("/tensors/bias", json=[1]).raise_for_status()
    expect(card.get_by_role("heading")).to_have_text("score unavailable")
    reason = next(x["reason"] for x in service.get("/pipelines").json()["pipelines"] if x["name"] == "score")
    assert "bias" in reason
    expect(card).to_contain_text(reason)
    expect(section(page, "Profile")).not_to_contain_text("GET /pipelines")


def test_a_pipeline_that_failed_to_load_is_listed(start_service, visit, tmp_path):
    first = start_service("--data-dir", tmp_path / "data")
    negate = {"version": 2, "inputs": {"x": {"shape": [1]}}, "outputs": ["y"]}
    first.put("/pipelines/torn", json=negate | {"steps": [{"op": "negative", "x": "x", "out": "y"}]}).raise_for_status()
    first.process.terminate()
    first.process.wait()
    (file,) = (tmp_path / "data" / "shunter-files").iterdir()
    file.write_bytes(file.read_bytes()[:20])
    service = start_service("--data-dir", tmp_path / "data")
    card = visit(service).get_by_role("article", name="torn")
    expect(card.get_by_role("heading")).to_have_text("torn not loaded")
    expect(card).to_contain_text(service.get("/pipelines").json()["not_loaded"][0]["error"])


def test_a_plan_is_asked_for_once_it_is_opened_and_shows_transfers(service, visit):
    entry = {"state": "ready", "reason": "", "inputs": {}, "output_types": {}, "refs": [], "pipelines": [], "bytes": 0}
    transfer = {"source": "cpu", "target": "cuda:0", "bytes": 2048, "predicted_seconds": 1e-5, "basis": "estimated"}
    kernel = {"backend": "cuda:0/tiled", "dtype": "int8", "shape": [], "notes": [MARKUP], "basis": "measured"}
    times = [("add", 3), ("exp", 1), ("matmul", 5), ("add", 4), ("sum", 2)]
    actions = [transfer, *(kernel | {"group": group, "predicted_seconds": seconds} for group, seconds in times)]
    plan = {"reason": "all on cuda:0", "predicted_seconds": 15, "basis": "scaled", "actions": actions}
    page = visit(service, pipelines={"pipelines": [entry | {"name": f"p{n}"} for n in range(6)]}, plan=plan)
    row = "transfer cpu to cuda:0 10 µs estimated 2 KiB"
    expect(page.get_by_role("row", name=row)).to_have_count(4)
    with page.expect_request("**/p5/plan"):
        page.get_by_role("article", name="p5").get_by_text("Plan", exact=True).click()
    expect(page.get_by_role("row", name=row)).to_have_count(5)
    summary = "15 s (scaled); all on cuda:0. The most time goes to add (7 s), matmul (5 s), sum (2 s)."
    notes = [f"{group}: {MARKUP}" for group in ("add", "exp", "matmul", "sum")]
    expect(page.get_by_role("article", name="p5").get_by_role("paragraph")).to_have_text([summary, *notes])


def test_the_profile_is_saved_as_a_trace_and_reset(service, visit):
    service.post("/tensor/cos", json=[1.0]).raise_for_status()
    page = visit(service)
    expect(section(page, "Profile")).to_contain_text("cos")
    expect(page.get_by_role("region", name="Kernels")).to_contain_text(re.compile(r"cos.*\d% of (FMA|memory)"))
    expect(page.get_by_text("Profiling is off")).to_be_hidden()
    with page.expect_download() as download:
        page.get_by_role("button", name="Save a trace").click()
    assert "cos" in [event["name"] for event in json.loads(download.value.path().read_bytes())["traceEvents"]]
    page.get_by_role("button", name="Reset").click()
    expect(section(page, "Profile")).to_contain_text("No op is in the profile.")
    assert service.get("/profile").json()["ops"] == []


def test_it_says_why_the_service_is_not_ready(start_service, visit):
    service = start_service("--require-gpu")
    if any(device["kind"] not in ("cpu", "software") for device in service.get("/devices").json()["devices"]):
        pytest.skip("this machine has a GPU")
    page = visit(service)
    expect(page.locator("#status")).to_have_text(f"Not ready: {service.get('/ready').json()['error']}.")


def test_it_says_that_profiling_is_off(start_service, visit):
    page = visit(start_service("--no-profiling"))
    expect(page.get_by_text("Profiling is off")).to_be_visible()
    expect(page.get_by_role("button", name="Save a trace")).to_be_disabled()


def test_a_service_that_is_suspended_or_stopped_gets_a_notice_that_stays_in_view(start_service, visit):
    service = start_service()
    page = visit(service, width=360)
    status, badge = page.locator("#status"), page.locator("#devices .badge.good").first
    expect(status).to_have_text("Ready")
    expect(section(page, "Pipelines")).to_contain_text("There are none.")
    expect(badge).to_be_visible()
    section(page, "Resident tensors").scroll_into_view_if_needed()
    service.process.send_signal(signal.SIGSTOP)
    try:
        expect(status).to_contain_text("The service does not answer. What is shown is from ")
        expect(status).to_be_in_viewport(ratio=1)
        expect(badge).to_be_hidden()
    finally:
        service.process.send_signal(signal.SIGCONT)
    expect(status).to_have_text("Ready")
    expect(badge).to_be_visible()

    page.get_by_label("Refresh").uncheck()
    expect(status).to_contain_text("Not refreshing.")
    page.get_by_label("Refresh").check()
    service.process.terminate()
    service.process.wait()
    run_op(page, "add")
    for notice in (page.locator("#outcome"), status):
        expect(notice).to_contain_text("The service does not answer.")


@pytest.mark.parametrize("stores", [False, True])
def test_a_late_answer_does_not_replace_a_newer_one(module_service, visit, stores):
    page, held = visit(module_service), []
    page.route("**/tensor/exp?*", lambda route: held.append(route))
    outcome = page.locator("#outcome")
    run_op(page, "exp", {"x": [0]} | ({"store": "late"} if stores else {}))
    expect(outcome).to_have_text("expRunning…")
    if stores:
        run_op(page, "add", {"a": [20], "b": [22]})
        expect(outcome).to_contain_text("42")
        held[0].continue_()
        expect(section(page, "Resident tensors")).to_contain_text("late")
    else:
        with page.expect_event("requestfailed", lambda sent: "/tensor/exp" in sent.url):
            run_op(page, "add", {"a": [20], "b": [22]})
    expect(outcome).to_contain_text("42")
    expect(outcome.get_by_role("heading")).to_have_text("add")


def test_every_tensor_is_reachable_and_a_write_keeps_the_place_and_the_focus(service, visit):
    def tensor(name, size):
        return {"name": name, "location": ["cpu"], "shape": [size], "dtype": "int8", "bytes": size, "version": 1}

    listed = [tensor(f"t{n:03}", 1) for n in range(450)]
    page = visit(service, tensors={"tensors": listed})
    tensors = section(page, "Resident tensors")
    table, watched = tensors.get_by_role("region"), tensors.get_by_role("cell", name="t440")
    tensors.get_by_role("button", name="Show all 450").click()
    expect(tensors.locator("tbody tr")).to_have_count(450)
    watched.scroll_into_view_if_needed()
    watched.select_text()
    height = watched.bounding_box()["y"] - table.bounding_box()["y"]

    listed[5:8] = [tensor("t005", 500), *(tensor(f"new{n}", 2) for n in range(30))]
    expect(tensors).to_contain_text("478 in all")
    expect(table).to_be_focused()
    assert watched.bounding_box()["y"] - table.bounding_box()["y"] == pytest.approx(height, abs=2)
    assert page.evaluate("() => getSelection().toString().trim()") == "t440"


def test_a_read_key_is_explained_and_can_be_changed(start_service, visit):
    page = visit(start_service("--api-key", "writer", "--read-key", "reader"))
    page.get_by_label("API key").fill("reader")
    page.keyboard.press("Enter")
    run_op(page, "add", {"a": [20], "b": [22], "store": "sum"})
    page.get_by_role("button", name="Reset").click()
    for place in (page.locator("#outcome"), section(page, "Profile")):
        expect(place).to_contain_text("This is a read key")
    page.get_by_role("button", name="Change key").click()
    page.keyboard.type("writer\n")
    page.get_by_role("button", name="Reset").click()
    expect(section(page, "Profile")).to_contain_text("The profile was reset.")
