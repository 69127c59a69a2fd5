"""Several keys, and the one that the service makes for itself."""

import os
import pty
import stat
import subprocess

import pytest

from tests.service.conftest import SHUNTER

OPEN = ("--host", "0.0.0.0")


def status_with(service, key):
    return service.get("/tensors", headers={"authorization": f"Bearer {key}"}).status_code


def stop(service):
    """Gives its whole log."""
    service.process.terminate()
    service.process.wait(30)
    return service.log.read_text()


def test_every_key_works_and_none_is_logged(start_service):
    keys = ["open", "open-sesame", "swordfish"]
    service = start_service(*(f"--api-key={key}" for key in keys), env=os.environ | {"SHUNTER_API_KEY": "overridden"})
    assert [status_with(service, key) for key in keys] == [200] * 3
    assert [status_with(service, key) for key in ("open-", "open,swordfish", "overridden")] == [401] * 3
    for key in keys:
        service.get(f"/{key}", headers={"x-request-id": key})
    log = stop(service)
    assert log.count('"path": "/[key]"') == 3
    assert "sesame" not in log
    assert "swordfish" not in log


def test_the_variable_is_one_key(start_service):
    service = start_service(env=os.environ | {"SHUNTER_API_KEY": "open sesame"})
    assert [status_with(service, key) for key in ("open sesame", "open")] == [200, 401]


def test_a_generated_key_is_private_reused_and_rotated(start_service, tmp_path):
    file = tmp_path / "data" / "shunter-api-key"

    def serve():
        service = start_service(*OPEN, "--data-dir", file.parent, "--log-level", "debug")
        key = file.read_text().strip()
        assert len(key) >= 32
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert [status_with(service, each) for each in (key, key[:-1])] == [200, 401]
        service.get(f"/{key}", headers={"x-request-id": key})
        log = stop(service)
        assert str(file) in log
        assert key not in log
        return key

    first = serve()
    file.chmod(0o664)
    assert serve() == first
    file.unlink()
    assert serve() != first


def test_a_terminal_is_shown_the_generated_key(tmp_path):
    screen, terminal = pty.openpty()
    with (
        open(screen) as lines,
        subprocess.Popen([*SHUNTER, "serve", *OPEN, "--port", "0", "--data-dir", tmp_path], stderr=terminal) as process,
    ):
        os.close(terminal)
        try:
            shown = [lines.readline() for _ in range(2)]
        finally:
            process.terminate()
    assert shown[1] == f"Authorization: Bearer {(tmp_path / 'shunter-api-key').read_text()}"


def test_a_key_that_cannot_be_kept_stops_the_service(shunter, tmp_path):
    (tmp_path / "data" / "shunter-api-key").mkdir(parents=True)
    assert "cannot keep a key in" in shunter("serve", *OPEN, "--port", "0", "--data-dir", "data", status=1).stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("serve --port 0 --api-key=a --api-key=", "--api-key is empty"),
        ("serve --port 0 --tls-cert a.pem --tls-cert b.pem", "--tls-cert: it is given 2 times"),
        ("run sum a.npy --axis 0 --axis=1", "--axis: it is given 2 times"),
    ],
)
def test_no_flag_is_dropped_in_silence(shunter, words, message):
    assert message in shunter(*words.split(), status=2).stderr
