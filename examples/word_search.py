"""Finds a word's neighbours in a real embedding table that is resident in a Shunter service.

    python examples/word_search.py [WORD...] [--url URL]

The table is the 30,522 x 384 word embeddings of sentence-transformers/all-MiniLM-L6-v2. The search runs under `auto`
and pinned to the widest SIMD backend, and each answer is checked against float64 NumPy.
Needs httpx, huggingface-hub and safetensors. A service that needs a key gets SHUNTER_API_KEY.
"""

import argparse
import io
import sys
from typing import Any

import httpx
import numpy as np
from local_service import connect, send
from numpy.typing import NDArray
from word_table import download_table

SIMD_BACKENDS = ("cpu/avx512", "cpu/avx2", "cpu/neon", "cpu/sse2", "cpu/scalar")  # The widest first.
NEIGHBOURS = 6
TOLERANCE = 2e-5


def search(client: httpx.Client, query: NDArray[np.float32], backend: str) -> tuple[list[int], list[float]]:
    """The best rows and their scores. All 30,522 scores stay in the service, between the two calls."""
    product = {"a": query.tolist(), "b": {"ref": "words"}, "transpose_b": True, "store": "scores", "backend": backend}
    send(client, "POST", "/tensor/matmul", json=product)
    best = send(client, "POST", "/tensor/topk", json={"x": {"ref": "scores"}, "k": NEIGHBOURS, "backend": backend})
    return best["indices"], best["values"]


def agrees(rows: list[int], scores: list[float], exact: NDArray[np.float64]) -> bool:
    """Whether these are the best rows, with the right scores. Rows that nearly tie may swap."""
    best = np.sort(exact)[::-1][:NEIGHBOURS]
    return len(set(rows)) == NEIGHBOURS and all(np.abs(each - best).max() < TOLERANCE for each in (exact[rows], scores))


def print_cycles(before: dict[str, Any], after: dict[str, Any]) -> None:
    """What the profile gained. Resetting it instead would cost others who use the service theirs."""
    earlier = {(row["op"], row["backend"], str(row["shapes"])): row for row in before["ops"]}
    for row in after["ops"]:
        old = earlier.get((row["op"], row["backend"], str(row["shapes"])), {})
        calls, cycles, seconds = (row[name] - old.get(name, 0) for name in ("calls", "cycles", "seconds"))
        if calls:
            cost = f"{cycles // calls:>12,} cycles a call  {seconds / calls * 1000:7.3f} ms"
            print(f"  /profile: {row['op']:<7}{row['backend']:<12}{calls:>3} calls {cost}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Finds the neighbours of words through a Shunter service.")
    parser.add_argument("words", nargs="*", default=["king", "paris", "guitar", "tuesday", "happy"])
    parser.add_argument("--url", help="a running service; by default one is started")
    arguments = parser.parse_args()
    words, table = download_table()
    wanted = [word.lower() for word in arguments.words]
    if unknown := [word for word in wanted if word not in words]:
        parser.error(f"the model's vocabulary lacks {', '.join(unknown)}")
    queries = table[[words.index(word) for word in wanted]]
    exact_scores = queries.astype(np.float64) @ table.astype(np.float64).T

    with connect(arguments.url) as client:
        file = io.BytesIO()
        np.save(file, table)
        resident = send(client, "PUT", "/tensors/words", content=file.getvalue())
        shape, size = resident["shape"], resident["bytes"]
        print(f"Resident at {client.base_url}: {shape[0]:,} x {shape[1]}, {size:,} bytes")
        available = [name for device in send(client, "GET", "/devices")["devices"] for name in device["backends"]]

        for backend in ("auto", next(name for name in SIMD_BACKENDS if name in available)):
            print(f"\nbackend={backend}")
            for _ in range(2):  # A resident matrix is packed on its second use.
                search(client, queries[0], backend)
            before = send(client, "GET", "/profile")
            for word, query, exact in zip(wanted, queries, exact_scores, strict=True):
                rows, scores = search(client, query, backend)
                found = (f"{words[row]} {score:.2f}" for row, score in zip(rows[1:], scores[1:], strict=True))
                print(f"  {word}: {', '.join(found)}")
                if not agrees(rows, scores, exact):
                    sys.exit(f"The neighbours of {word} differ from NumPy's.")
            print_cycles(before, send(client, "GET", "/profile"))
        for name in ("words", "scores"):
            send(client, "DELETE", f"/tensors/{name}")
    print("\nEvery answer agrees with float64 NumPy.")


if __name__ == "__main__":
    main()
