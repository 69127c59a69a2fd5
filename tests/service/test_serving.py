"""The reports, the key, and starting and stopping."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest


def test_the_profile_counts_ops_and_requests(service):
    service.delete("/profile")
    cycles = [service.post("/tensor/matmul", json={"a": [[1, 2]], "b": [[3], [4]]}).json()["cycles"] for _ in range(3)]
    for number in range(3):
        service.post(f"/tensor/unknown{number}")
    profile = service.get("/profile").json()
    assert sum(row["cycles"] for row in profile["ops"]) == sum(cycles)
    matmul, unknown = profile["requests"]
    assert (matmul["route"], matmul["calls"], matmul["errors"]) == ("POST /tensor/matmul", 3, 0)
    assert all(matmul[f"{phase}_seconds"] > 0 for phase in ("queue", "decode", "compute", "encode"))
    assert (unknown["route"], unknown["errors"]) == ("POST /tensor/{op}", 3)
    assert re.search(r"POST /tensor/matmul +3(.|\n)*matmul .*1x2, 2x1", service.get("/profile?format=text").text)
    assert service.get("/profile?format=xml").status_code == 422
    service.delete("/profile")
    profile = service.get("/profile").json()
    assert profile["ops"] == profile["requests"] == []


def test_devices_tuning_and_readiness(service):
    assert service.get("/devices").json()["devices"][0]["id"] == "cpu"
    assert service.get("/tuning").json()["mode"] == "online"
    assert service.get("/ready").status_code == service.head("/health").status_code == 200


def test_a_key_guards_all_but_health_and_readiness(start_service, refused):
    service = start_service(env=os.environ | {"SHUNTER_API_KEY": "sesame"})
    for authorization in (b"", b"Bearer", b"Bearer sesam", b"Basic sesame", b"Bearer \xff"):
        refused(service.post("/tensor/abs", json=[1], headers={"authorization": authorization}), 401, "unauthorized")
    for path in ("/profile", "/tensors", "/openapi.json", "/nothing"):
        assert service.get(path).headers["www-authenticate"] == "Bearer"
    assert service.get("/health").status_code == service.get("/ready").status_code == 200
    assert service.post("/tensor/abs", json=[-1], headers={"authorization": "bearer sesame"}).json()["result"] == [1]
    assert "sesame" not in service.log.read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_runtime_flags_apply_and_a_signal_stops_the_service(start_service, number):
    service = start_service("--backend", "cpu/scalar", "--no-profiling")
    assert service.post("/tensor/abs", json=[1]).json()["backend"] == "cpu/scalar"
    assert service.get("/profile").json()["ops"] == []
    service.process.send_signal(number)
    assert service.process.wait(10) == 0


def test_a_port_in_use(service, shunter):
    assert "in use" in shunter("serve", "--port", str(service.port), status=1).stderr


def test_the_search_example():
    example = Path(__file__).parents[2] / "examples" / "word_search.py"
    done = subprocess.run([sys.executable, example, "king", "paris"], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    _, auto, pinned = done.stdout.split("\nbackend=")
    for section in (auto, pinned):
        assert re.search(r"king: .*queen", section)
        assert re.search(r"/profile: matmul .* [1-9][\d,]+ cycles", section)
    assert f"/profile: matmul {pinned.split()[0]} " in pinned
    assert "agrees with float64 NumPy" in pinned
