"""Runs each instruction set's kernels against float64 NumPy. check.sh runs this in the images.

    python check_kernels.py [SETS]

SETS is the build argument, such as "scalar;avx2"; empty means all. Each set must be installed, and must be right unless
this processor cannot run it.
"""

import platform
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

import shunter

ALL_SETS = {"x86_64": "scalar;sse2;avx2;avx512", "aarch64": "scalar;neon"}
MATMUL_BOUND = 2e-5  # of abs(A) @ abs(B), as docs/reference/python.md promises


def cases(rt: shunter.Runtime) -> Iterator[tuple[str, shunter.Tensor, Any, Any]]:
    """Each case's name, its result, the exact answer and the error that is allowed. No side fills whole vectors."""
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape, np.float32).astype(np.float64) for shape in ((67, 131), (131, 203)))
    x, y = rt.tensor(a, "float32"), rt.tensor(b, "float32")
    bound = MATMUL_BOUND * (abs(a) @ abs(b))
    yield "matmul", x @ y, a @ b, bound
    yield "matvec", x[0] @ y, a[0] @ b, bound[0]
    yield "float64 matmul", rt.tensor(a) @ rt.tensor(b), a @ b, bound * 1e-8

    whole_a, whole_b = np.rint(a), np.rint(b)
    for dtype, wide in (("int8", "int32"), ("float16", "float32")):
        product = shunter.matmul(rt.tensor(whole_a, dtype), rt.tensor(whole_b, dtype), dtype=wide)
        yield f"{dtype} matmul", product, whole_a @ whole_b, 0

    yield "exp", shunter.exp(x), np.exp(a), 1e-5 * np.exp(a) + 1e-6
    yield "sum", x.sum(axis=1), a.sum(axis=1), 1e-5 * abs(a).sum(axis=1)
    yield "softmax", shunter.softmax(x), softmax(a), 1e-5 * softmax(a) + 1e-6
    yield "attention", shunter.attention(x, x, x), softmax(a @ a.T / 131**0.5) @ a, 1e-5
    yield "topk", shunter.topk(x, 5)[1], np.argsort(-a)[:, :5], 0
    search = rt.compile(lambda query: shunter.topk(query @ y, 5))
    yield "search", search(x)[0], -np.sort(-(a @ b))[:, :5], bound.max()


def softmax(x: Any) -> Any:
    return np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)


def check(rt: shunter.Runtime, backend: str) -> str:
    try:
        with rt.use(backend):
            for name, result, exact, allowed in cases(rt):
                if result.backend != backend:
                    sys.exit(f"{backend}: {name} ran on {result.backend}")
                if not (abs(result.numpy() - exact) <= allowed).all():
                    sys.exit(f"{backend}: {name} is wrong")
    except shunter.BackendUnavailableError as error:
        if "this processor or its OS lacks" not in str(error):
            sys.exit(f"{backend} is not installed: {error}")
        return f"installed, but not run: {error}"
    return "right"


def main() -> None:
    sets = "".join(sys.argv[1:]) or ALL_SETS[platform.machine()]
    with shunter.Runtime() as rt:
        for name in sets.split(";"):
            print(f"cpu/{name}: {check(rt, f'cpu/{name}')}")


if __name__ == "__main__":
    main()
