"""Requests whose sending and answer are apart, so that a test decides their order."""

import http.client
import signal
import socket
import ssl
import time
from contextlib import ExitStack, closing, contextmanager

import httpx


class Pending:
    def __init__(self, service, path, body=b"", headers=None, method="POST", length=None):
        """With `length`, the body is only a start."""
        self.connection = http.client.HTTPConnection("127.0.0.1", service.port, timeout=60)
        length = {"content-length": str(length or len(body))}
        self.connection.request(method, path, body, (headers or {}) | length)

    def answer(self):
        with closing(self):
            response = self.connection.getresponse()
            return httpx.Response(response.status, headers=response.getheaders(), content=response.read())

    def close(self):
        self.connection.close()


@contextmanager
def paused(service):
    service.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        service.process.send_signal(signal.SIGCONT)


def all_at_once(service, requests):
    """The answers to requests, each (path, body, headers), that the service finds waiting together."""
    with ExitStack() as stack:
        with paused(service):
            pending = [stack.enter_context(closing(Pending(service, *request))) for request in requests]
        return [each.answer() for each in pending]


def wait_until(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def connect(service, authority=None):
    """A bare socket; with the file of an `authority`, over TLS."""
    connection = socket.create_connection(("127.0.0.1", service.port), timeout=30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if authority:
        return ssl.create_default_context(cafile=authority).wrap_socket(connection, server_hostname="127.0.0.1")
    return connection


def read_answer(stream):
    """The next answer in a socket's `makefile("rb")`."""
    status = int(stream.readline().split()[1])
    headers = http.client.parse_headers(stream)
    return httpx.Response(status, headers=headers.items(), content=stream.read(int(headers.get("content-length", 0))))
