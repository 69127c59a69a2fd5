"""`--cluster local` as another user of the machine finds it. Only the ports of this test's own cluster are tried."""

import asyncio
import io
import os
import socket
import ssl
import stat
import tarfile
from contextlib import closing, suppress

import numpy as np
import pytest

from shunter_service.storage.disk import Disk
from tests.service.conftest import running_service
from tests.service.test_cluster import DOCS, FLAGS, check_held, eventually, listed, ok, workers

distributed = pytest.importorskip("distributed")
psutil = pytest.importorskip("psutil")

PATCHED = DOCS.copy()
PATCHED[[1, 2500, 4998]] = 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("closed")


@pytest.fixture(scope="module")
def front(folder):
    """Its matrix has a superseded patch whose file is gone."""
    with closing(Disk(folder / "data")) as disk:
        with disk.change() as change:
            change.put("docs", DOCS)
            change.commit()
        for value in (1, 2):
            with disk.change() as change:
                change.patch("docs", np.full_like(DOCS[:3], value), [1, 2500, 4998])
                change.commit()
        disk.folder.path_of(disk.tensors["docs"].pieces[1].file.id).unlink()
    (folder / "tmp").mkdir()
    env = os.environ | {"TMPDIR": str(folder / "tmp")}
    with running_service(folder / "log", "--cluster", "local", "--data-dir", folder / "data", *FLAGS, env=env) as front:
        eventually(lambda: front.get("/ready").status_code == 200)
        yield front


def family(front):
    return psutil.Process(front.process.pid).children(recursive=True)


@pytest.fixture(scope="module")
def ports(front):
    found = [x.laddr.port for process in family(front) for x in process.net_connections() if x.status == "LISTEN"]
    assert {int(worker["address"].rpartition(":")[2]) for worker in workers(front)} < set(found)
    return found


def test_there_is_one_port_for_the_scheduler_and_for_each_nanny_and_worker(ports):
    assert len(ports) == 5


def test_no_port_answers_without_a_certificate(ports):
    anonymous = ssl.create_default_context()
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
    for port in ports:
        with socket.create_connection(("127.0.0.1", port), timeout=10) as plain, suppress(ConnectionError):
            plain.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            assert plain.recv(100)[:1] in (b"", b"\x15")  # a TLS alert
        with (
            socket.create_connection(("127.0.0.1", port), timeout=10) as plain,
            suppress(ConnectionError, ssl.SSLError),
            anonymous.wrap_socket(plain) as secured,
        ):
            assert secured.recv(100) == b""  # Dask greets whoever it lets in.


def test_dasks_own_client_gets_nowhere_with_other_credentials(front, ports):
    stranger = distributed.Security.temporary().get_connection_args("client")
    stranger["ssl_context"].verify_mode = ssl.CERT_NONE

    async def is_let_in(address, arguments):
        try:
            (await distributed.comm.connect(address, timeout=0.3, **arguments)).abort()
        except (OSError, TimeoutError):
            return False
        return True

    async def try_all():
        ways = [("tcp", {}), ("tls", stranger)]
        return await asyncio.gather(*(is_let_in(f"{x}://127.0.0.1:{port}", y) for port in ports for x, y in ways))

    assert not any(asyncio.run(try_all()))
    assert len(workers(front)) == 2


def test_the_credentials_are_nowhere_to_be_read_and_the_scratch_is_private(front, folder):
    texts = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    texts += [repr((process.cmdline(), process.environ())).encode() for process in family(front)]
    texts.append(front.get("/devices").content)
    assert not any(b"PRIVATE KEY" in text for text in texts)
    scratch = list((folder / "tmp").rglob("*"))
    assert scratch
    assert [path for path in scratch if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_the_workers_load_past_a_superseded_patch(front):
    assert len(listed(front, "docs")["location"]) == 2
    check_held(front, "docs", PATCHED)


def test_a_snapshot_has_the_sharded_rows(front, tmp_path):
    with tarfile.open(fileobj=io.BytesIO(ok(front.get("/snapshot")).content)) as archive:
        archive.extractall(tmp_path, filter="tar")
    with closing(Disk(tmp_path)) as disk, disk.open("docs") as reader:
        np.testing.assert_array_equal(reader.read_rows(0, len(PATCHED)), PATCHED)
