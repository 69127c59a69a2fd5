"""Live services on loopback, and the command line as a subprocess."""

import io
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import pytest

SHUNTER = [sys.executable, "-m", "shunter_service"]


@contextmanager
def running_service(log_path, *flags, env=None):
    """A client of a new service, with its `process`, `port` and `log`. The service must log no traceback."""
    with log_path.open("w") as log:
        data = log_path.with_name(f"{log_path.name}-data")  # a later flag overrides it
        process = subprocess.Popen([*SHUNTER, "serve", "--port", "0", "--data-dir", data, *flags], stderr=log, env=env)
    try:
        while not (found := re.search(r"Serving on https?://\S+:(\d+) ", log_path.read_text())):
            assert process.poll() is None, log_path.read_text()
            time.sleep(0.02)
        with httpx.Client(base_url=f"http://127.0.0.1:{found[1]}", timeout=60, trust_env=False) as client:
            client.process, client.port, client.log = process, int(found[1]), log_path
            yield client
    finally:
        process.terminate()
        process.wait(60)
    assert "Traceback" not in log_path.read_text()


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("service") / "log") as client:
        yield client


@pytest.fixture(scope="session")
def small_service(tmp_path_factory):
    flags = ("--max-body", "1MiB", "--memory-limit", "64MiB")
    with running_service(tmp_path_factory.mktemp("small") / "log", *flags) as client:
        yield client


@pytest.fixture(scope="module")
def module_service(tmp_path_factory):
    """For tests that leave tensors and pipelines behind."""
    with running_service(tmp_path_factory.mktemp("module") / "log", "--memory-limit", "256MiB") as client:
        yield client


@pytest.fixture
def start_service(tmp_path):
    with ExitStack() as stack:
        yield lambda *flags, env=None: stack.enter_context(running_service(tmp_path / "log", *flags, env=env))


@pytest.fixture
def shunter(tmp_path):
    def run(*words, status=0, **options):
        done = subprocess.run([*SHUNTER, *words], cwd=tmp_path, capture_output=True, text=True, timeout=120, **options)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def npy():
    """An array as the bytes of an npy file, or arrays by name as those of an npz file."""

    def save(array=None, **arrays):
        file = io.BytesIO()
        np.savez_compressed(file, **arrays) if arrays else np.save(file, array)
        return file.getvalue()

    return save


@pytest.fixture(scope="session")
def pem(tmp_path_factory):
    """Self-signed certificates NAME.crt, with their keys NAME.key."""
    folder = tmp_path_factory.mktemp("pem")

    def openssl(words):
        subprocess.run(["openssl", *words.split()], cwd=folder, check=True, capture_output=True)

    for name in ("server", "client", "stranger"):
        openssl(
            f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} "
            f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
        )
    openssl("pkey -in server.key -aes128 -passout pass:secret -out locked.key")
    openssl("genpkey -algorithm ed25519 -out edwards.key")
    (folder / "both.pem").write_text((folder / "server.crt").read_text() + (folder / "server.key").read_text())
    return folder


@pytest.fixture(scope="session")
def refused():
    """Checks that an answer is an error of the usual form, whose message has these words."""

    def check(answer, status, code, *words):
        error = answer.json()
        assert (answer.status_code, error.get("code")) == (status, code), error
        assert error.keys() == {"error", "code"}
        for word in words:
            assert word in error["error"]

    return check
