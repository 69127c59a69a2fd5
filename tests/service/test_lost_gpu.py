"""A live service whose simulated cards are lost."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LIVE = ("/health", "/v2/health/live")
# Python runs it at the service's start. A card falls off the bus when it is asked for a negative.
_SITECUSTOMIZE = """
from shunter._backends.drivers import DRIVERS
from tests.simulated import Machine

machine = Machine()


def add_card():
    def fall_off(call):
        device.driver.lost |= call.op.name == "negative"

    device = machine.add(idle=fall_off)


add_card()
add_card()
DRIVERS.found, DRIVERS.might_have_gpu = machine.found, True
"""


@pytest.fixture
def with_two_cards(start_service, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    return lambda *flags: start_service(*flags, env=os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"})


def lose(service, card):
    assert not service.post(f"/tensor/negative?backend={card}", json={"x": [1.0]}).is_success


def statuses(service):
    return [service.get(path).status_code for path in (*LIVE, "/ready")]


def test_once_the_last_required_card_is_lost_liveness_fails_and_the_log_says_why(with_two_cards, refused):
    service = with_two_cards("--require-gpu")
    lose(service, "cuda:0")
    assert statuses(service) == [200, 200, 200]
    lose(service, "cuda:1")
    for path in (*LIVE, "/ready", "/v2/health/ready"):
        refused(service.get(path), 503, "busy", "was lost", "cuda:1", "fell off the bus")
    assert all("503" in service.get("/openapi.json").json()["paths"][path]["get"]["responses"] for path in LIVE)

    url = {"SHUNTER_HEALTH_URL": f"http://127.0.0.1:{service.port}/health"}
    done = subprocess.run([sys.executable, ROOT / "docker/health.py"], env=os.environ | url, capture_output=True)
    assert (done.returncode, b"fell off the bus" in done.stderr) == (1, True)

    service.process.terminate()
    service.process.wait(60)
    records = [json.loads(line) for line in service.log.read_text().splitlines() if line.startswith("{")]
    told = [record for record in records if "restart the service" in record["message"]]
    assert [record["level"] for record in told] == ["error"]


def test_a_service_that_requires_no_card_outlives_them(with_two_cards):
    service = with_two_cards()
    lose(service, "cuda:0")
    lose(service, "cuda:1")
    assert statuses(service) == [200, 200, 200]
