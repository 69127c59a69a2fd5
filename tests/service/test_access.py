"""The key, other sites' web pages, and TLS."""

import json
import socket
import ssl
from types import SimpleNamespace

import httpx
import pytest

from shunter import ArgumentError, Client, ShunterError
from shunter_service.http.hosts import Hosts, host_pattern
from shunter_service.http.tls import tls_context

HEALTH = ("/health", "/ready", "/v2/health/live", "/v2/health/ready")
FOREIGN_PAGES = [
    {"origin": "https://other.example"},
    {"origin": "null"},
    {"origin": "http://127.0.0.1:1"},
    {"sec-fetch-site": "cross-site"},  # an image or a script, which has no Origin
    {"sec-fetch-site": "same-site"},
    {"host": "rebound.example"},
    {"host": "rebound.example:8000", "origin": "http://rebound.example:8000", "sec-fetch-site": "same-origin"},
    {"host": "printer.local"},
]


@pytest.mark.parametrize("headers", FOREIGN_PAGES, ids=json.dumps)
def test_another_sites_page_can_neither_read_nor_write(service, refused, headers):
    refused(service.post("/tensor/abs?store=planted", content="[1]", headers=headers), 403, "forbidden")
    assert service.get("/tensors/planted").status_code == 404
    for path in ("/tensors", "/v2", "/metrics", "/openapi.json"):
        refused(service.get(path, headers=headers), 403, "forbidden", "--allow-host" if "host" in headers else "pages")
    preflight = service.options("/tensors/planted", headers=headers | {"access-control-request-method": "PUT"})
    assert "access-control-allow-origin" not in preflight.headers
    assert all(service.get(path, headers=headers).status_code == 200 for path in HEALTH)


def test_its_own_pages_and_plain_clients_can(service):
    for host in (f"127.0.0.1:{service.port}", "localhost:9000", "[::1]:8000"):  # A tunnel changes the port.
        own = {"host": host, "origin": f"http://{host}", "sec-fetch-site": "same-origin"}
        assert service.post("/tensor/abs", json=[-1], headers=own).json()["result"] == [1]
    for path in ("/", "/docs"):  # by a link
        assert service.get(path, headers={"sec-fetch-site": "cross-site"}).status_code == 200
    with socket.create_connection(("127.0.0.1", service.port)) as connection:
        connection.sendall(b"GET /tensors HTTP/1.0\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 200")


def test_containers_reach_it_by_name_with_no_auth(start_service):
    service = start_service("--no-auth", "--allow-host", "GPU.example.com")
    for host, status in (("shunter:8000", 200), ("gpu.example.com", 200), ("example.com", 403)):
        assert service.get("/tensors", headers={"host": host}).status_code == status
    assert service.get("/tensors", headers={"host": "shunter", "origin": "http://other"}).status_code == 403


def test_which_names_pass():
    patterns = [host_pattern(text) for text in ("gpu.example.com.", "*.team.example")]
    always = ["LOCALHOST.:80", "app.localhost", "192.0.2.7:8000", "[2001:db8::1]", "gpu.example.com", "a.team.example"]
    private = ["shunter", "my_stack-shunter-1:8000", "shunter.ml.svc", "shunter.ml.svc.cluster.local.", "gpu.internal"]
    never = ["localhost.example", "127.0.0.1.example", "xgpu.example.com", "xteam.example", "a.local.example"]
    never += ["other.example.", "localhost:80@other.example", "[other.example]", "other.example#.localhost", "*"]
    for private_networks, passing in ((False, always), (True, always + private)):
        assert list(filter(Hosts(patterns, private_networks).allows, always + private + never)) == passing
    assert Hosts(["*"], False).allows("other.example")
    for text in ("http://gpu.example.com", "gpu.example.com:8000", "gpu*", ""):
        with pytest.raises(ArgumentError, match="--allow-host"):
            host_pattern(text)


def test_a_key_leaves_only_health_and_the_empty_pages_open(start_service, refused):
    service = start_service("--api-key", "sésame")
    with Client(str(service.base_url), "sésame") as client:
        client.put_pipeline("secret", {"version": 1, "inputs": {"x": {"shape": []}}, "steps": [
            {"op": "abs", "x": "x", "out": "y"}], "outputs": ["y"]})  # fmt: skip
    with Client(str(service.base_url), "sesame") as client, pytest.raises(ShunterError, match="key") as raised:
        client.profile()
    assert raised.value.code == "unauthorized"
    for path in (*HEALTH, "/", "/docs", "/v2/models/secret/ready", "/v2/models/secret/versions/1/ready"):
        assert service.get(path).status_code == 200
    assert "secret" not in service.get("/v2/models/secre/ready").text
    for path in ("/v2", "/metrics", "/v2/models/ready", "/tensors/ready", "/static/..%2Ftensors", "/health%0A"):
        refused(service.get(path), 401, "unauthorized")
    refused(service.post("/health"), 401, "unauthorized")
    anywhere = {"authorization": "Bearer sésame".encode(), "host": "any.example", "origin": "https://other.example"}
    assert service.get("/tensors", headers=anywhere).status_code == 200


def https_client(service, pem, name=None):
    context = ssl.create_default_context(cafile=pem / "server.crt")
    if name:
        context.load_cert_chain(pem / f"{name}.crt", pem / f"{name}.key")
    return Client(f"https://127.0.0.1:{service.port}", tls=context)


def test_https(start_service, pem):
    service = start_service("--tls-cert", pem / "both.pem")
    assert "Serving on https://127.0.0.1" in service.log.read_text()
    with https_client(service, pem) as client:
        assert client.call("sum", client.call("arange", 1_000_000)) == 499_999_500_000
    with Client(f"https://127.0.0.1:{service.port}") as client, pytest.raises(ShunterError, match="CERTIFICATE"):
        client.profile()
    with pytest.raises(httpx.TransportError):
        service.get("/health")


def test_client_certificates(start_service, pem):
    files = [("cert", "server.crt"), ("key", "server.key"), ("client-ca", "client.crt"), ("client-ca", "server.crt")]
    service = start_service(*(f"--tls-{flag}={pem / name}" for flag, name in files))
    for name in (None, "stranger"):
        with https_client(service, pem, name) as client, pytest.raises(ShunterError, match="no answer"):
            client.profile()
    for name in ("client", "server"):
        with https_client(service, pem, name) as client:
            assert client.call("abs", -2) == 2


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ((None, "server.key", None), "--tls-key needs --tls-cert"),
        ((None, None, "client.crt"), "--tls-client-ca needs --tls-cert"),
        (("absent", None, None), "--tls-cert .*absent: No such file"),
        (("server.key", "server.crt", None), "--tls-cert .*no certificate"),
        (("server.crt", None, None), "no private key .* add --tls-key"),
        (("server.crt", "absent", None), "--tls-key .*absent: No such file"),
        (("server.crt", "client.crt", None), "--tls-key .*no private key"),
        (("server.crt", "client.key", None), "--tls-key .*not that of"),
        (("server.crt", "edwards.key", None), "--tls-key .*not that of"),
        (("server.crt", "locked.key", None), "--tls-key .*encrypted"),
        (("both.pem", None, "client.key"), "--tls-client-ca .*no certificate"),
    ],
)
def test_a_bad_file_is_named(pem, files, words):
    cert, key, client_ca = (name and pem / name for name in files)
    with pytest.raises(ShunterError, match=words):
        tls_context(SimpleNamespace(tls_cert=cert, tls_key=key, tls_client_cas=[client_ca] if client_ca else []))


def test_a_bad_file_stops_the_service_before_its_banner(shunter):
    stderr = shunter("serve", "--port", "0", "--data-dir", "data", "--tls-cert", "absent", status=1).stderr
    assert stderr == "shunter: cannot use --tls-cert absent: No such file or directory\n"
