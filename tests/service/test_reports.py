import json
import re

import numpy as np

from tests.dispatch.test_explaining import figures_in, figures_of


def test_the_profile_leads_with_routes_and_has_every_row_on_request(service):
    service.delete("/profile")
    for size in range(1, 80):
        service.post("/tensor/relu", json={"x": [1.0] * size})
    short, whole = (service.get(f"/profile?format=text{more}").text for more in ("", "&all=true"))
    assert re.match(r"Requests: .*\nroute or pipeline .*\n(.*\n)?POST /tensor/relu +79 ", short)
    assert whole.count("\nrelu ") - short.count("\nrelu ") == 79
    assert len(short.splitlines()) < 20
    profile = service.get("/profile").json()
    assert {kernel["bound"] for kernel in profile["kernels"]} == {"memory"}
    assert profile["limits"]["cpu"]["basis"] == "measured"


def test_tuning_has_a_text_form(service):
    answer = service.get("/tuning?format=text")
    assert answer.headers["content-type"].startswith("text/plain")
    assert answer.text.startswith("Tuning is online")
    assert [service.get(f"/tuning?{query}").status_code for query in ("format=trace", "al=true")] == [422, 422]


def test_the_decision_has_one_set_of_figures_in_the_body_and_in_the_header(service):
    body = {"a": np.ones((20, 30)).tolist(), "b": np.ones((30, 9)).tolist()}
    in_body = service.post("/tensor/matmul?explain=true", json=body).json()["decision"]
    answer = service.post("/tensor/matmul?explain=true", json=body, headers={"accept": "application/x-npy"})
    for decision in (in_body, json.loads(answer.headers["shunter-decision"])):
        assert set() < figures_in(decision["reason"]) <= set(figures_of(decision["candidates"]))
