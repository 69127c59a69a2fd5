"""What changing shapes cost, from a fresh process with an empty cache.

`python -m benchmarks.new_shapes JOB ARGUMENT...` runs one job and prints its figures as JSON.
"""

import json
import re
import sys
import time
import timeit
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

EAGER_ROUNDS = 1000, 5000
SHAPES, MANY_SHAPES = 200, 20_000
SENTENCES = 500
SMALL_CALLS = ("t.reshape(500, 2000)", "t[10:20]", "t.T", "t[3, 5] = 1.0", "t[3] = 1.0", "small * 2.0")


def _seconds(work: Callable[..., Any], calls: Iterable[Sequence[Any]]) -> tuple[float, Any]:
    """Also gives the last result."""
    start = time.perf_counter()
    for arguments in calls:
        result = work(*arguments)
    return time.perf_counter() - start, result


def _resident_bytes(field: str) -> int:
    match = re.search(field + r":\s+(\d+)", Path("/proc/self/status").read_text())
    assert match
    return 1024 * int(match[1])


def eager(library: str, count: str) -> dict[str, Any]:
    """Seven ops a round on NumPy arrays of random sizes up to 64. The runtime exists, and has run nothing."""
    random = np.random.default_rng(0)
    sizes = random.integers(1, 65, (int(count), 3))
    rounds = [[random.standard_normal(shape, np.float32) for shape in ((m, k), (k, n), (n,))] for m, k, n in sizes]
    if library == "numpy":

        def script(x: Any, w: Any, b: Any) -> Any:
            h = np.maximum(x @ w + b, 0) * 0.5
            e = np.exp(h - h.max(-1, keepdims=True))
            return np.tanh(e / e.sum(-1, keepdims=True)).sum(0)
    else:
        import shunter

        shunter.default_runtime()

        def script(x: Any, w: Any, b: Any) -> Any:
            return shunter.tanh(shunter.softmax(shunter.relu(shunter.matmul(x, w) + b) * 0.5)).sum(0)

    seconds, last = _seconds(script, rounds)
    return {"seconds": seconds, "answer": np.asarray(last).tolist()}


def pipeline(layers: str, width: str) -> dict[str, Any]:
    """A stack of transformer layers on sequences of lengths that it has not seen."""
    import shunter

    rt, d = shunter.Runtime(), int(width)
    shapes = (d, 3 * d), (d, 4 * d), (4 * d, d)
    weights = [[rt.randn(shape, seed=layer) * d**-0.5 for shape in shapes] for layer in range(int(layers))]

    def model(x: Any) -> Any:
        for heads, up, down in weights:
            q, k, v = (shunter.layer_norm(x) @ heads).reshape(x.shape[0], 3, d // 32, 32).transpose(1, 2, 0, 3)
            x = x + shunter.attention(q, k, v, causal=True).transpose(1, 0, 2).reshape(x.shape[0], d)
            x = x + shunter.gelu(shunter.layer_norm(x) @ up) @ down
        return x

    compiled = rt.compile(model, {"x": {"shape": ["length", d]}})
    source = rt.randn((SHAPES + 1, d), seed=0)
    calls = [(source[:length],) for length in 1 + np.random.default_rng(0).permutation(SHAPES + 1)]
    first_call, _ = _seconds(compiled, calls[:1])
    # Each call is repeated at once, so that a change in the host's load falls on both alike.
    first_pass, warm = np.sum([[_seconds(compiled, [call])[0] for _ in range(2)] for call in calls[1:]], 0)
    last = compiled(*calls[-1])
    np.testing.assert_allclose(last.numpy(), model(*calls[-1]).numpy(), rtol=1e-3, atol=1e-3)
    return {"first_call": first_call, "first_pass": first_pass, "warm": warm}


def many_shapes() -> dict[str, Any]:
    """For each tenth of a long run of shapes that never repeat: the time of a call, and the memory in use."""
    import shunter

    rt = shunter.Runtime()
    w, source = rt.randn((16, 16), seed=0), rt.randn((200, 100, 16), seed=1)
    compiled = rt.compile(lambda x: shunter.softmax(x[:, -1] @ w + 1), {"x": {"shape": ["batch", "length", 16]}})
    sizes = 1 + np.stack(np.divmod(np.random.default_rng(0).permutation(MANY_SHAPES), 100), 1)
    seconds, memory = [], []
    for part in np.split(sizes, 10):
        seconds.append(_seconds(lambda batch, length: compiled(source[:batch, :length]), part.tolist())[0] / len(part))
        memory.append(_resident_bytes("VmRSS"))
    return {"seconds": seconds, "bytes": memory}


def sentences(library: str, threads: str) -> dict[str, Any]:
    """MiniLM, once it is loaded, on made-up sentences of 4 to 96 tokens, most of them short, in batches of 1 to 8."""
    random, batches = np.random.default_rng(0), []
    lengths = np.clip(random.lognormal(3.0, 0.6, SENTENCES).astype(int), 4, 96)
    ends = np.cumsum(random.integers(1, 9, SENTENCES))
    for batch in np.split(lengths, ends[ends < SENTENCES]):
        mask = (np.arange(batch.max()) < batch[:, None]).astype(np.int64)
        batches.append((random.integers(1000, 30_000, mask.shape) * mask, mask))
    if library == "onnxruntime":
        from benchmarks.contenders import OnnxRuntime
        from benchmarks.minilm import in_onnx_runtime

        encode = in_onnx_runtime(OnnxRuntime(int(threads))._open)
    else:
        import shunter
        from examples.minilm import compile_encoder

        encode = compile_encoder(shunter.Runtime(threads=int(threads)))
    seconds, last = _seconds(encode, batches)
    return {"seconds": seconds, "answer": np.asarray(last).tolist(), "bytes": _resident_bytes("VmHWM")}


def small_calls(library: str) -> dict[str, Any]:
    """Warm."""
    if library == "torch":
        from torch import tensor
    else:
        import shunter

        tensor = shunter.Runtime().tensor  # type: ignore[assignment]
    names = {"t": tensor(np.ones((1000, 1000), np.float32)), "small": tensor(np.ones(100, np.float32))}
    return {call: min(timeit.repeat(call, number=2000, repeat=25, globals=names)) / 2000 for call in SMALL_CALLS}


def searches() -> dict[str, Any]:
    """The time of each of the first calls on a resident table, back to back."""
    import shunter

    rt = shunter.Runtime()
    table, query = rt.randn((200_000, 384), seed=0), rt.randn((1, 384), seed=1)
    search = rt.compile(lambda q: shunter.topk(q @ table.T, 10), {"q": {"shape": [-1, 384]}})
    return {"seconds": [_seconds(search, [(query,)])[0] for _ in range(100)]}


if __name__ == "__main__":
    job: Any = {each.__name__: each for each in (eager, pipeline, many_shapes, sentences, small_calls, searches)}
    print(json.dumps(job[sys.argv[1]](*sys.argv[2:])))
