"""Searches as people write them, against the plain inner product and against FAISS's flat indexes."""

import math
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import shunter
from benchmarks.report import table
from shunter._dtypes import Array
from shunter._table import duration_text

ROWS, WIDTH, K, TENANTS, TENANT = 200_000, 384, 10, 100, 7
QUERY_COUNTS = (1, 8, 32)
_PAUSE_SECONDS = 0.05  # for the last contender's threads to stop spinning
_FEWEST_CALLS_IN_A_TURN, _SHORTEST_TURN_SECONDS = 3, 0.03


class Form(NamedTuple):
    """`scores` takes NumPy or shunter, the queries and the resident tensors. `metric` is FAISS's for the same hits."""

    scores: Callable[[Any, Any, Any], Any]
    metric: str | None = None
    largest: bool = True
    masks: bool = False


def _norm(ops: Any, x: Any, keepdims: bool = False) -> Any:
    return ops.linalg.norm(x, axis=-1, keepdims=keepdims)


def _squared_distances(ops: Any, q: Any, r: Any) -> Any:
    return ops.sum(q * q, axis=-1, keepdims=True) - 2 * (q @ r.t.T) + r.squares


FORMS = {
    "`q @ t.T`": Form(lambda _, q, r: q @ r.t.T, "product"),
    "Cosine, stored norms": Form(lambda _, q, r: q @ r.t.T / r.norms, "cosine"),
    "Cosine, both norms computed, with an eps": Form(
        lambda ops, q, r: q @ r.t.T / ops.maximum(_norm(ops, q, True) * _norm(ops, r.t), 1e-8), "cosine"
    ),
    "Cosine, table normalized in the pipeline": Form(lambda ops, q, r: q @ (r.t / _norm(ops, r.t, True)).T, "cosine"),
    "L2, `squares - 2 * q @ t.T`": Form(lambda _, q, r: r.squares - 2 * q @ r.t.T, "l2", largest=False),
    "L2, with `sum(q * q)`, `maximum`, `sqrt`, negated": Form(
        lambda ops, q, r: -ops.sqrt(ops.maximum(_squared_distances(ops, q, r), 0)), "l2"
    ),
    "A scale, and a bias for each row": Form(lambda _, q, r: 0.05 * (q @ r.t.T) + r.bias),
    "`largest=False`": Form(lambda _, q, r: q @ r.t.T, largest=False),
    "`where`, leaving 50%": Form(lambda ops, q, r: ops.where(r.tenants < TENANTS // 2, q @ r.t.T, -math.inf)),
    "`where`, leaving 1%": Form(lambda ops, q, r: ops.where(r.tenants == r.tenant, q @ r.t.T, -math.inf), "filtered"),
    "`mask=`, leaving 1%": Form(lambda _, q, r: q @ r.t.T, "filtered", masks=True),
}


def _arrays(rows: int) -> dict[str, Array]:
    random = np.random.default_rng(0)
    t = random.standard_normal((rows, WIDTH), np.float32)
    t *= random.uniform(0.8, 1.25, (rows, 1)).astype(np.float32)
    squares = np.einsum("ij,ij->i", t, t)
    bias, tenants = random.standard_normal(rows, np.float32), random.integers(0, TENANTS, rows)
    return {"t": t, "squares": squares, "norms": np.sqrt(squares), "bias": bias, "tenants": tenants}


def _ours(runtime: shunter.Runtime, form: Form, tensors: dict[str, shunter.Tensor]) -> Callable[[Array], Any]:
    def search(q: Any, tenant: Any) -> Any:  # The tenant is an input, so that each call computes its filter.
        scores = form.scores(shunter, q, SimpleNamespace(**tensors, tenant=tenant))
        return shunter.topk(scores, K, largest=form.largest, mask=tensors["tenants"] == tenant if form.masks else None)

    compiled, tenant = runtime.compile(search), np.array(TENANT)
    return lambda q: compiled(q, tenant)[1].numpy()


def _peers(arrays: dict[str, Array], threads: int) -> tuple[dict[str, Callable[[Array], Any]], str]:
    import faiss

    faiss.omp_set_num_threads(threads)
    product, cosine, l2 = faiss.IndexFlatIP(WIDTH), faiss.IndexFlatIP(WIDTH), faiss.IndexFlatL2(WIDTH)
    product.add(arrays["t"])
    cosine.add(arrays["t"] / arrays["norms"][:, None])
    l2.add(arrays["t"])

    def bits() -> Any:
        return faiss.IDSelectorBitmap(np.packbits(arrays["tenants"] == TENANT, bitorder="little"))

    def ids() -> Any:
        return faiss.IDSelectorArray(np.flatnonzero(arrays["tenants"] == TENANT))

    def search(index: Any, select: Callable[[], Any] | None, q: Array) -> Any:
        selector = select() if select else None
        return index.search(q, K, params=faiss.SearchParameters(sel=selector) if selector else None)[1]

    peers: dict[str, tuple[Any, Any]] = {"product": (product, None), "cosine": (cosine, None), "l2": (l2, None)}
    # It gets the quicker of its two ways to apply a filter, which each call computes, as ours does.
    peers |= {"filtered by bits": (product, bits), "filtered by ids": (product, ids)}
    return {name: partial(search, *each) for name, each in peers.items()}, faiss.__version__


def check_hits(name: str, form: Form, scores: Array, hits: Array) -> None:
    """By float64 scores, of which those that float32 cannot tell apart may come in any order."""
    scores = scores if form.largest else -scores
    best = -np.sort(-scores, axis=-1)[:, :K]
    are_distinct = all(len(set(line)) == K for line in hits.tolist())
    if not (are_distinct and np.allclose(np.take_along_axis(scores, hits, -1), best, rtol=1e-5, atol=0)):
        raise AssertionError(f"{name} gave wrong hits")


def _quickest(call: Callable[[Array], Any], q: Array) -> float:
    time.sleep(_PAUSE_SECONDS)
    times: list[float] = []
    while len(times) < _FEWEST_CALLS_IN_A_TURN or sum(times) < _SHORTEST_TURN_SECONDS:
        start = time.perf_counter()
        call(q)
        times.append(time.perf_counter() - start)
    return min(times)


def measure_search(threads: int, rounds: int, rows: int = ROWS) -> str:
    arrays = _arrays(rows)
    exact = SimpleNamespace(**{name: x.astype(np.float64) for name, x in arrays.items()}, tenant=TENANT)
    peers, version = _peers(arrays, threads)
    cells: dict[str, list[str]] = {name: [] for name in FORMS}
    with shunter.Runtime(backend="cpu", threads=threads) as runtime:
        tensors = {name: runtime.tensor(x) for name, x in arrays.items()}
        calls = {name: _ours(runtime, form, tensors) for name, form in FORMS.items()} | peers
        peers_of = {name: [x for x in peers if x.split()[0] == form.metric] for name, form in FORMS.items()}
        for count in QUERY_COUNTS:
            q = np.random.default_rng(count).standard_normal((count, WIDTH), np.float32)
            for name, form in FORMS.items():
                scores = form.scores(np, q.astype(np.float64), exact)
                if form.masks:
                    scores = np.where(exact.tenants == TENANT, scores, -math.inf)
                for each in [name] * 3 + peers_of[name]:  # Our first calls have no sketch yet.
                    check_hits(each, form, scores, calls[each](q))
                    runtime.synchronize()
            seconds = dict.fromkeys(calls, math.inf)
            for _ in range(rounds):
                seconds = {name: min(seconds[name], _quickest(call, q)) for name, call in calls.items()}
            for name, own in ((name, seconds[name]) for name in FORMS):
                peer = min((seconds[each] for each in peers_of[name]), default=None)
                plain = seconds[next(iter(FORMS))]
                cells[name] += [duration_text(own), f"{own / plain:.2f}", f"{peer / own:.1f}" if peer else ""]
    header = [text for n in QUERY_COUNTS for text in (f"{n} {'query' if n == 1 else 'queries'}", "Of plain", "FAISS")]
    summary = f"The best {K} of {rows:,} rows of {WIDTH} float32 values, on {threads} threads; FAISS {version}."
    return f"{summary}\n\n{table(['Form', *header], ([name, *own] for name, own in cells.items()))}"
