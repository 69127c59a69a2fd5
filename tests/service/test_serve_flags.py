"""Every flag of `serve` is also a variable."""

import os
import sys

import pytest
import typer

from shunter_service import cli
from shunter_service.http import server

serve = sys.modules["shunter_service.cli.serve"]  # The package has the function under that name.

# No value here is the default.
VALUES = {
    "model": ["a=a file.onnx", "b=b.json"],
    "host": "127.0.0.2",
    "port": "8123",
    "api-key": ["open sesame", "a,b"],
    "read-key": ["one", "and two"],
    "no-auth": True,
    "max-body": "1MiB",
    "max-queue": "3",
    "timeout": "2.5",
    "data-dir": "else where",
    "allow-host": ["a.example", "*.b.example"],
    "tls-cert": "chain.pem",
    "tls-key": "key.pem",
    "tls-client-ca": ["a b.pem", "c:d.pem"],
    "require-gpu": True,
    "cluster": "local",
    "log-level": "debug",
    "backend": "cpu/scalar",
    "threads": "1",
    "simd-width": "128",
    "tuning": "frozen",
    "prefer-gpu": False,
    "gpu-threshold": "7",
    "deterministic": True,
    "profiling": False,
    "cache-dir": "cache here",
    "memory-limit": "64MiB",
    "device-memory-limit": "32MiB",
}


@pytest.fixture
def started(monkeypatch, tmp_path):
    """What the service would be started with."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("SHUNTER_")]:
        monkeypatch.delenv(name)
    listen, seen = serve._listen, {}
    monkeypatch.setattr(serve, "open_drivers_in_background", lambda runtime: None)
    monkeypatch.setattr(serve, "_listen", lambda *place: seen.update(place=place) or listen("127.0.0.1", 0))
    monkeypatch.setattr(
        server,
        "run_server",
        lambda runtime, _, settings, announce: seen.update(options=runtime._engine.options, settings=settings),
    )

    def start(*words, status=0, **variables):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "argv", ["shunter", "serve", *words])
            for name, value in variables.items():
                patch.setenv(name, value)
            with pytest.raises(SystemExit) as ended:
                cli.main()
        assert ended.value.code == status
        return dict(seen)

    return start


def all_flags():
    app = typer.Typer(add_completion=False)
    app.command()(serve.serve)
    return [flag.opts[0].removeprefix("--") for flag in typer.main.get_command(app).params]


@pytest.mark.parametrize("name", all_flags())
def test_a_variable_does_what_its_flag_does(started, name):
    value = VALUES[name]
    if isinstance(value, bool):
        words, text = [f"--{name}" if value else f"--no-{name}"], str(value).lower()
    else:
        values = value if isinstance(value, list) else [value]
        words, text = [f"--{name}={each}" for each in values], "\n".join(values)
    assert started(**{f"SHUNTER_{name.upper().replace('-', '_')}": text}) == started(*words) != started()


def test_a_flag_wins_and_an_empty_variable_is_unset(started):
    words = ("--port", "1", "--read-key", "flag")
    assert started(*words, SHUNTER_PORT="2", SHUNTER_READ_KEY="variable") == started(*words)
    assert started(SHUNTER_PORT="", SHUNTER_READ_KEY=" \n", SHUNTER_NO_AUTH="false") == started()


def test_the_port_variable_of_kubernetes_is_not_ours(started):
    assert started(SHUNTER_PORT="tcp://10.0.0.7:80")["place"] == ("127.0.0.1", 8000)


def test_host_names_may_share_a_line(started):
    assert started(SHUNTER_ALLOW_HOST="a.b, c.d e.f")["settings"].allowed_hosts[1:] == ("a.b", "c.d", "e.f")


@pytest.mark.parametrize(
    ("words", "variables", "told"),
    [
        ((), {"SHUNTER_MAX_QUEUE": "many"}, "SHUNTER_MAX_QUEUE"),
        (("--read-key", " "), {}, "--read-key is empty"),
        (("--read-key", "k"), {"SHUNTER_NO_AUTH": "1"}, "--no-auth cannot go with a key"),
        (("--read-key", "k"), {"SHUNTER_API_KEY": "k"}, "both --api-key and --read-key"),
    ],
)
def test_bad_settings_are_named(started, capfd, words, variables, told):
    started(*words, status=2, **variables)
    assert told in capfd.readouterr().err
