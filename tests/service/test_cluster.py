"""Sharded matrices on live Dask workers, against NumPy and against a service without a cluster.

The values are small whole numbers, so that every sum is exact, answers can be equal, and ties are many.
"""

import gzip
import io
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
import safetensors.numpy

from shunter_service.storage.disk import Disk
from tests.service.conftest import running_service
from tests.service.connections import Pending

pytest.importorskip("distributed")
psutil = pytest.importorskip("psutil")

MIB = 1 << 20
FLAGS = ("--memory-limit", "32MiB")  # so matrices are sharded from 4 MiB
NPZ = {"accept": "application/x-npz"}
WIDTH = 256
SMALL, LARGE = 5_000, 50_000  # rows, of which the second are more than the front's memory


def whole_numbers(shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).integers(-3, 4, shape, np.int8).astype(dtype)


def ok(answer):
    assert answer.status_code == 200, answer.text
    return answer


def arrays_of(answer):
    return dict(np.load(io.BytesIO(ok(answer).content)))


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def ref(name):
    return {"ref": name}


def step(op, out, **arguments):
    return {"op": op, "out": out, **arguments}


def put_pipeline(client, name, steps, outputs, **inputs):
    declared = {key: {"dtype": x.dtype.name, "shape": [-1] * x.ndim} for key, x in inputs.items()}
    ok(client.put(f"/pipelines/{name}", json={"version": 1, "inputs": declared, "steps": steps, "outputs": outputs}))


def run(client, name, **inputs):
    return arrays_of(client.post(f"/pipelines/{name}/run", content=npz(**inputs), headers=NPZ))


def put_search(client, name, k=10):
    steps = [
        step("matmul", "scores", a="q", b=ref(name), transpose_b=True),
        step("topk", ["best", "index"], x="scores", k=k),
    ]
    put_pipeline(client, name, steps, ["best", "index"], q=QUERIES)


def check_search(client, name, matrix):
    scores = QUERIES.astype(np.float64) @ matrix.T
    index = np.argsort(-scores, kind="stable")[:, :10]
    found = run(client, name, q=QUERIES)
    np.testing.assert_array_equal(found["index"], index)
    np.testing.assert_array_equal(found["best"], np.take_along_axis(scores, index, 1))


def check_held(client, name, matrix):
    """What the workers have, which GET does not show, since it reads the disk."""
    probe = whole_numbers(matrix.shape[1], 9) + 4
    product = arrays_of(client.post(f"/tensor/matmul?a={name}", content=npz(b=probe), headers=NPZ))["result"]
    np.testing.assert_array_equal(product, matrix.astype(np.float64) @ probe)


def listed(client, name):
    return next(each for each in ok(client.get("/tensors")).json()["tensors"] if each["name"] == name)


def workers(client):
    return [worker for worker in ok(client.get("/devices")).json()["workers"] if worker["state"] == "ready"]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def process_of(client, worker):
    port = int(worker["address"].rpartition(":")[2])
    family = psutil.Process(client.process.pid).children(recursive=True)
    return next(x for x in family if any(c.status == "LISTEN" and c.laddr.port == port for c in x.net_connections()))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


QUERIES = whole_numbers((3, WIDTH), 1)
DOCS = whole_numbers((SMALL, WIDTH), 2)
LIVE = np.random.default_rng(3).random(SMALL) < 0.5


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    """It starts on a folder that has a matrix, and its workers must not outlive its kill."""
    folder = tmp_path_factory.mktemp("cluster")
    with closing(Disk(folder / "data")) as disk, disk.change() as change:
        change.put("earlier", DOCS)
        change.commit()
    with running_service(folder / "log", "--cluster", "local", "--data-dir", folder / "data", *FLAGS) as client:
        eventually(lambda: client.get("/ready").status_code == 200)
        yield client
        family = psutil.Process(client.process.pid).children(recursive=True)
        client.process.kill()
        eventually(lambda: all(map(is_gone, family)))


@pytest.fixture(scope="module")
def both(front, tmp_path_factory, npy):
    tensors = {"docs": DOCS, "other": whole_numbers(DOCS.shape, 4), "live": LIVE, "bias": whole_numbers(SMALL, 5)}
    tensors["codes"] = whole_numbers((4 * SMALL, WIDTH), 6, np.int8) * 40
    tensors["halves"] = whole_numbers((2 * SMALL, WIDTH), 7, np.float16)
    tensors["nans"] = np.where(np.arange(SMALL)[:, None] % 1700 == 5, np.float32("nan"), DOCS)
    with running_service(tmp_path_factory.mktemp("single") / "log") as single:
        for name, array in tensors.items():
            for client in (front, single):
                ok(client.put(f"/tensors/{name}", content=npy(array)))
        assert len(listed(front, "docs")["location"]) == 2
        assert listed(front, "live")["location"] == ["cpu"]
        yield front, single


@pytest.fixture(scope="module")
def large(front, npy):
    matrix = whole_numbers((LARGE, WIDTH), 8)
    assert matrix.nbytes > 32 * MIB
    ok(front.put("/tensors/large", content=npy(matrix)))
    put_search(front, "large")
    return matrix


def check_same(answers):
    sharded, single = map(arrays_of, answers)
    assert list(sharded) == list(single)
    for name in single:
        np.testing.assert_array_equal(sharded[name], single[name], strict=True)


def test_a_search_over_more_than_the_fronts_memory_equals_the_single_process_answer(both, large, npy):
    front, single = both
    ok(single.put("/tensors/large", content=npy(large)))
    put_search(single, "large")
    check_same(client.post("/pipelines/large/run", content=npz(q=QUERIES), headers=NPZ) for client in both)
    check_search(front, "large", large)


def test_the_workers_and_their_shards_are_listed(front, large):
    found, tensor = workers(front), listed(front, "large")
    assert tensor["location"] == sorted(worker["id"] for worker in found)
    assert all(worker["devices"][0]["id"] == "cpu" and worker["held_bytes"] > 0 for worker in found)
    ends = np.cumsum([shard["count"] for shard in tensor["shards"]]).tolist()
    assert [shard["row"] for shard in tensor["shards"]] + [LARGE] == [0, *ends]
    speed = sum(worker["bytes_per_second"] for worker in found)
    for worker in found:
        held = sum(shard["count"] for shard in tensor["shards"] if shard["worker"] == worker["id"])
        assert abs(held - LARGE * worker["bytes_per_second"] / speed) <= 1


def test_a_matrix_in_the_data_folder_is_sharded_at_the_start(front):
    assert len(listed(front, "earlier")["location"]) == 2
    check_held(front, "earlier", DOCS)


def test_local_workers_listen_on_loopback_alone(front):
    family = psutil.Process(front.process.pid).children(recursive=True)
    assert {connection.laddr.ip for process in family for connection in process.net_connections()} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("query", "shapes"),
    [
        ("matmul?b=docs&transpose_b=true", {"a": (3, WIDTH)}),
        ("matmul?b=docs&transpose_b=true&transpose_a=true", {"a": (2, WIDTH, 3)}),
        ("matmul?b=docs&transpose_b=true&dtype=float64", {"a": (WIDTH,)}),
        ("matmul?b=docs&transpose_b=true", {"a": (0, WIDTH)}),
        ("matmul?b=docs", {"a": (2, 3, SMALL)}),
        ("matmul?b=docs", {"a": (SMALL,)}),
        ("matmul?b=docs&transpose_a=true", {"a": (SMALL, 2)}),
        ("matmul?a=docs", {"b": (2, WIDTH, 3)}),
        ("matmul?a=docs&transpose_b=true", {"b": (3, WIDTH)}),
        ("matmul?a=docs&transpose_a=true", {"b": (SMALL, 3)}),
        ("matmul?a=docs&transpose_a=true&transpose_b=true", {"b": (2, 3, SMALL)}),
        ("matmul?a=docs&transpose_a=true&transpose_b=true", {"b": (SMALL,)}),
        ("matmul?a=docs&b=docs&transpose_a=true", {}),
        ("matmul?a=docs&b=other&transpose_a=true", {}),
        ("matmul?a=codes&b=codes&transpose_a=true", {}),
        ("matmul?a=codes&b=codes&transpose_a=true&dtype=int32", {}),
        ("matmul?a=halves&b=halves&transpose_a=true", {}),
        ("matmul?a=docs&backend=cpu/scalar", {"b": (WIDTH,)}),
        ("add?a=docs", {"b": (SMALL, 1)}),
        ("sum?x=docs&axis=1", {}),
        ("sum?x=docs&axis=0", {}),
        ("argmax?x=docs", {}),
        ("topk?x=docs&k=3", {}),
        ("topk?x=nans&k=7&axis=0", {}),
        ("topk?x=nans&k=7&axis=0&largest=false", {}),
        ("transpose?x=docs", {}),
        ("slice?x=docs&start=5&step=900", {}),
        ("concat?tensors=docs,other", {}),
    ],
)
def test_ops_give_the_single_process_answer(both, query, shapes):
    body = npz(**{name: whole_numbers(shape) for name, shape in shapes.items()}) if shapes else b""
    check_same(client.post(f"/tensor/{query}", content=body, headers=NPZ) for client in both)


@pytest.mark.parametrize(
    ("op", "fields"),
    [
        ("take", {"indices": [[4999, 0], [-1, 2500], [0, 17]]}),
        ("take", {"indices": 3}),
        ("take", {"indices": []}),
        ("take", {"indices": [5, 1], "axis": 1}),
        ("take", {"indices": [SMALL]}),
        ("take", {"indices": [0.5]}),
        ("topk", {"k": SMALL + 1, "axis": 0}),
        ("topk", {"k": "many"}),
        ("sum", {"axis": 2}),
    ],
)
def test_json_answers_and_errors_are_the_same(both, op, fields):
    answers = [client.post(f"/tensor/{op}", json={"x": ref("docs"), **fields}) for client in both]
    sharded, single = (answer.json() | dict.fromkeys(("backend", "cycles", "seconds")) for answer in answers)
    assert (answers[0].status_code, sharded) == (answers[1].status_code, single)


SCORES = step("matmul", "scores", a="q", b=ref("docs"), transpose_b=True)
BEST = ["best", "index"]
FEW = np.isin(np.arange(SMALL), [3, SMALL - 2])
PIPELINES = {
    "resident mask": [SCORES, step("topk", BEST, x="scores", k=40, mask=ref("live"))],
    "unfilled places": [SCORES, step("topk", BEST, x="scores", k=5, mask="mask", largest=False)],
    "more than a shard": [SCORES, step("topk", BEST, x="scores", k=SMALL - 1)],
    "more than all": [SCORES, step("topk", BEST, x="scores", k=SMALL + 9, mask=ref("live"))],
    "none": [SCORES, step("topk", BEST, x="scores", k=0)],
    "a constant mask": [SCORES, step("topk", BEST, x="scores", k=3, mask=FEW.tolist())],
    "all hidden": [SCORES, step("topk", BEST, x="scores", k=3, mask=False)],
    "all ties": [SCORES, step("multiply", "zeros", a="scores", b=0), step("topk", BEST, x="zeros", k=4000)],
    "steps between": [
        step("relu", "positive", x="q"),
        step("transpose", "columns", x=ref("docs")),
        step("matmul", "scores", a="positive", b="columns"),
        step("add", "biased", a="scores", b=ref("bias")),
        step("where", "kept", condition=ref("live"), a="biased", b="-Infinity"),
        step("less", "low", a="scores", b=60),
        step("topk", ["values", "index"], x="kept", k=6, mask="low"),
        step("sum", "best", x="values", axis=1),
    ],
    "on the left": [
        step("matmul", "scores", a=ref("docs"), b="q", transpose_b=True),
        step("max", "peaks", x=ref("docs"), axis=1, keepdims=True),
        step("multiply", "scaled", a="scores", b="peaks"),
        step("topk", BEST, x="scaled", k=5, axis=0),
    ],
    "two matrices": [
        SCORES,
        step("matmul", "more", a="q", b=ref("other"), transpose_b=True),
        step("add", "both", a="scores", b="more"),
        step("topk", BEST, x="both", k=5),
    ],
    "a second search from the rows found": [
        SCORES,
        step("topk", ["first", "found"], x="scores", k=2),
        step("take", "rows", x=ref("docs"), indices="found"),
        step("matmul", "again", a="rows", b=ref("other"), transpose_b=True),
        step("topk", BEST, x="again", k=3),
    ],
    "a step that needs every score": [
        SCORES,
        step("max", "peak", x="scores", axis=1, keepdims=True),
        step("subtract", "best", a="scores", b="peak"),
        step("argmin", "index", x="best", axis=1),
    ],
    "stored norms, a filter and ids": [
        step("vecdot", "squares", a="q", b="q"),
        step("expand_dims", "own", x="squares", axis=1),
        SCORES,
        step("subtract", "nearer", a=ref("bias"), b="scores"),
        step("add", "distances", a="nearer", b="own"),
        step("equal", "allowed", a=ref("bias"), b=2),
        step("topk", ["best", "rows"], x="distances", k=6, mask="allowed", largest=False),
        step("take", "index", x=ref("bias"), indices="rows", fill=-9),
    ],
    "norms from the rows": [
        SCORES,
        step("vecdot", "squares", a=ref("docs"), b=ref("docs")),
        step("reshape", "row", x="squares", shape=[1, -1]),
        step("subtract", "distances", a="row", b="scores"),
        step("topk", BEST, x="distances", k=6, largest=False),
    ],
    "a named size": [SCORES, step("topk", BEST, x="scores", k="_q_0")],
}


@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines_give_the_single_process_answer(both, name):
    inputs = {"q": QUERIES, "mask": np.stack([FEW, LIVE, FEW & False])}
    for client in both:
        put_pipeline(client, "case", PIPELINES[name], BEST, **inputs)
    check_same(client.post("/pipelines/case/run", content=npz(**inputs), headers=NPZ) for client in both)


def test_a_sharded_matrix_as_an_input_a_saved_weight_a_copy_and_a_stored_result(both):
    for client in both:
        put_pipeline(client, "case", [step("sum", "sums", x="x", axis=1)], ["sums", "x"], x=DOCS)
    check_same(client.post("/pipelines/case/run?x=docs", headers=NPZ) for client in both)
    front = both[0]
    put_search(front, "docs")
    saved = ok(front.get("/pipelines/docs", headers={"accept": "application/x-safetensors"})).content
    np.testing.assert_array_equal(safetensors.numpy.load(saved)["docs"], DOCS)
    ok(front.put("/tensors/copy", json=ref("docs")))
    ok(front.post("/tensor/multiply?store=copy", json={"a": ref("copy"), "b": 2}))
    assert listed(front, "copy")["shards"]
    check_held(front, "copy", DOCS * 2)


def test_concurrent_searches_each_get_their_own_answer(front, large):
    steps = [step("matmul", "s", a="q", b=ref("large"), transpose_b=True), step("topk", BEST, x="s", k=3, mask="mask")]
    queries, masks = whole_numbers((48, WIDTH), 3), whole_numbers((48, LARGE), 4) > 0
    put_pipeline(front, "filtered", steps, BEST, q=queries, mask=masks[0])
    with ThreadPoolExecutor(12) as pool:
        found = list(pool.map(lambda q, mask: run(front, "filtered", q=q[None], mask=mask)["index"][0], queries, masks))
    scores = np.where(masks, queries @ large.T, -np.inf)
    np.testing.assert_array_equal(found, np.argsort(-scores, kind="stable")[:, :3])


def test_what_needs_all_of_a_large_matrix_is_refused(front, large, refused):
    refused(front.post("/tensor/sum?x=large"), 413, "limit", "large is sharded", "--memory-limit")
    refused(front.post("/tensor/relu?x=large", headers=NPZ), 413, "limit", "large is sharded", "50000x256")
    refused(front.get("/tensors/large"), 413, "limit", "row and count")
    rows = arrays_of(front.get("/tensors/large?row=24000&count=2000", headers=NPZ))["large"]
    np.testing.assert_array_equal(rows, large[24_000:26_000])
    taken = arrays_of(front.post("/tensor/take?x=large", json={"indices": [-1, 7]}, headers=NPZ))["result"]
    np.testing.assert_array_equal(taken, large[[-1, 7]])


def test_explain_shows_the_stages_and_the_profile_the_workers_kernels(front, large):
    ok(front.delete("/profile"))
    decision = ok(front.post("/pipelines/large/run?explain=true", content=npz(q=QUERIES))).json()["decision"]
    assert decision["stages"] == [{"on": "workers", "ops": ["matmul", "topk"], "merge": "topk"}]
    profiles = ok(front.get("/profile")).json()["workers"]
    products = [row for profile in profiles for row in profile["ops"] if "matmul" in row["op"]]
    assert sum(row["calls"] for row in products) == len(listed(front, "large")["shards"])


def test_partial_sums_keep_the_accuracy_of_a_product(front, npy):
    random = np.random.default_rng(0)
    matrix, weights = random.random((16_384, 80), np.float32), random.random((2, 16_384), np.float32)
    assert ok(front.put("/tensors/real", content=npy(matrix))).json()["shards"]
    product = arrays_of(front.post("/tensor/matmul?b=real", content=npz(a=weights), headers=NPZ))["result"]
    np.testing.assert_allclose(product, weights.astype(np.float64) @ matrix, rtol=2e-5)


def test_shards_keep_a_dtype_that_is_named(front, npy, refused):
    matrix = np.random.default_rng(0).integers(0, 2**64, (SMALL, WIDTH // 2), np.uint64)
    refused(front.put("/tensors/huge", content=npy(matrix)), 422, "dtype", "input_dtype")
    stored = ok(front.put("/tensors/huge?input_dtype=uint64", content=npy(matrix))).json()
    assert (stored["dtype"], bool(stored["shards"])) == ("uint64", True)
    ok(front.patch("/tensors/huge", content=npy(matrix[:2])))
    matrix = np.concatenate([matrix, matrix[:2]])

    def call(query, **arrays):
        return arrays_of(front.post(f"/tensor/{query}&input_dtype=uint64", content=npz(**arrays), headers=NPZ))

    for got, expected in (
        (call("take?x=huge", indices=[-1, 7])["result"], matrix[[-1, 7]]),
        (call("matmul?a=huge", b=matrix[0])["result"], matrix @ matrix[0]),
        (call("topk?x=huge&axis=0", k=2)["values"], np.sort(matrix, axis=0)[:-3:-1]),
    ):
        np.testing.assert_array_equal(got, expected, strict=True)
    beyond = front.post("/tensor/take?x=huge", json={"indices": {"dtype": "uint64", "data": [2**64 - 1]}})
    refused(beyond, 422, "shape", "out of range")
    ok(front.delete("/tensors/huge"))


def bfloat16_file(matrix):
    data = (matrix.view(np.uint32) >> 16).astype("<u2").tobytes()
    header = json.dumps({"x": {"dtype": "BF16", "shape": matrix.shape, "data_offsets": [0, len(data)]}}).encode()
    return len(header).to_bytes(8, "little") + header + data


def test_every_binary_form_streams(front, npy):
    matrix = np.tile(DOCS, (7, 1)) + (np.arange(7 * SMALL, dtype=np.float32) % 11)[:, None]
    assert matrix.nbytes > 32 * MIB
    plain = npy(matrix)
    for body in (
        npy(np.asfortranarray(matrix)),
        npy(matrix.astype(">f4")),
        npz(any_name=matrix),
        safetensors.numpy.save({"x": matrix}, {"about": "it"}),
        bfloat16_file(matrix),
        (plain[start : start + 50_000] for start in range(0, len(plain), 50_000)),  # with no Content-Length
    ):
        assert ok(front.put("/tensors/forms", content=body)).json()["shape"] == list(matrix.shape)
        check_held(front, "forms", matrix)
    ok(front.delete("/tensors/forms"))


def test_slow_uploads_do_not_hold_up_the_metrics_or_the_dashboard(front):
    start = b"PK\x03\x04" + bytes(1 << 16)
    with ExitStack() as uploads:
        for _ in range(33):  # more than asyncio has threads on any machine
            uploads.enter_context(closing(Pending(front, "/tensors/slow", start, method="PUT", length=8 * MIB)))
        for path in ("/health", "/metrics", "/"):
            ok(front.get(path, timeout=10))


def test_other_bodies_are_read_as_usual(front, npy, refused):
    for body, matrix in ((npy(x=DOCS[:3]), DOCS[:3]), (npz(x=DOCS[:2000]), DOCS[:2000]), (npy(x=DOCS), DOCS)):
        ok(front.put("/tensors/usual", content=body))
        check_held(front, "usual", matrix)
    assert ok(front.put("/tensors/usual", content=gzip.compress(npy(-DOCS), 1))).json()["shards"]
    version = listed(front, "usual")["version"]
    refused(front.put("/tensors/usual", content=npy(DOCS)[:-9]), 400, "format", "announces 5,120,000 bytes")
    refused(front.put("/tensors/usual", content=npy(DOCS.T)[:-9]), 400, "format", "announces 5,120,000 bytes")
    refused(front.put("/tensors/usual", content=npy(DOCS) + b"!"), 400, "format", "more follow")
    refused(front.put("/tensors/usual", content=npz(x=DOCS)[:-30]), 400, "format", "npz")
    refused(front.put("/tensors/usual", content=npz(x=DOCS[:9], y=DOCS[:9])), 422, "argument", "holds 2")
    refused(front.put("/tensors/usual?heder=1", content=npy(DOCS)), 422, "argument", "header")
    refused(front.put("/tensors/usual", content=npy(DOCS), headers={"if-match": "0"}), 412, "version")
    endless = npy(DOCS).replace(b"(5000, 256), }" + b" " * 9, b"(5000000000000, 256), }")
    refused(front.put("/tensors/usual", content=endless), 413, "limit", "the workers have room for")
    assert listed(front, "usual")["version"] == version
    check_held(front, "usual", -DOCS)


def test_patches_reach_the_shards_and_delete_frees_them(front, npy, refused):
    before = sum(worker["held_bytes"] for worker in workers(front))
    matrix, random = DOCS[:10].copy(), np.random.default_rng(0)
    ok(front.put("/tensors/grown", content=npy(matrix)))
    ok(front.put("/tensors/ids", content=npy(np.arange(10))))
    for turn in range(24):
        rows = whole_numbers((int(random.integers(1, 3000)), WIDTH), turn)
        if turn % 3 == 2:
            places = random.permutation(len(matrix))[: min(len(rows), 50)]
            matrix[places] = rows = rows[: len(places)]
            ok(front.patch(f"/tensors/grown?rows={','.join(map(str, places))}", content=npy(rows)))
        else:
            row = int(random.integers(len(matrix))) if turn % 3 else len(matrix)
            matrix = np.concatenate([matrix[:row], rows, matrix[row + len(rows) :]])
            ok(front.patch(f"/tensors?row={row}", content=npz(grown=rows, ids=np.arange(row, row + len(rows)))))
        check_held(front, "grown", matrix)
    eventually(lambda: len(listed(front, "grown")["location"]) == 2)
    refused(front.patch("/tensors?row=0", content=npz(grown=-matrix[:2], ids=np.ones((2, 2)))), 422, "shape")
    check_held(front, "grown", matrix)
    ok(front.delete("/tensors/grown"))
    eventually(lambda: sum(worker["held_bytes"] for worker in workers(front)) == before)


def test_during_patches_and_after_a_worker_is_killed_each_answer_is_one_version(front, npy):
    """Version v has v in marked rows of every shard, and in a tensor that is not sharded."""
    matrix, marked = np.zeros((LARGE, WIDTH), np.float32), list(range(0, LARGE, 5_000))
    steps = [
        step("matmul", "scores", a="q", b=ref("versions"), transpose_b=True),
        step("topk", BEST, x="scores", k=len(marked) + 1),
        step("take", "marks", x=ref("stamps"), indices=marked),
    ]
    query, written, stop = np.eye(1, WIDTH, dtype=np.float32), [0], threading.Event()

    def write():
        while not stop.is_set():
            version = np.float32(written[0] + 1)
            body = npz(versions=np.full((len(marked), WIDTH), version), stamps=np.full(len(marked), version))
            ok(front.patch(f"/tensors?rows={','.join(map(str, marked))}", content=body))
            written[0] += 1

    def read():
        seen = set()
        while not stop.is_set():
            least = written[0]
            found = run(front, "search", q=query)
            version = found["marks"][0]
            assert version >= least
            assert found["best"][0].tolist() == [*found["marks"], 0] == [version] * len(marked) + [0]
            assert not version or found["index"][0].tolist() == [*marked, 1]
            seen.add(version)
        return seen

    def goes_on_until(condition):
        eventually(lambda: condition() or any(job.done() for job in jobs))

    with ThreadPoolExecutor() as pool:
        ok(front.put("/tensors/versions", content=npy(matrix)))
        ok(front.put("/tensors/stamps", content=npy(matrix[:, 0])))
        put_pipeline(front, "search", steps, [*BEST, "marks"], q=query)
        jobs = [pool.submit(job) for job in (write, read, read)]
        try:
            goes_on_until(lambda: written[0] >= 20)
            victim = workers(front)[0]
            process_of(front, victim).kill()
            # The survivor takes its rows, and gives them up again to the replacement.
            goes_on_until(lambda: len(set(listed(front, "versions")["location"]) - {victim["id"]}) == 2)
            enough = written[0] + 20
            goes_on_until(lambda: written[0] >= enough)
        finally:
            stop.set()
        assert min(map(len, [job.result() for job in jobs][1:])) > 5
    matrix[marked] = written[0]
    check_held(front, "versions", matrix)
