"""One runtime in a fresh process: python -m benchmarks.generation.process TASK RUNTIME BITS THREADS TOKENS.npy"""

import json
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

SHORT, PROMPT, LONG, DECODED, WINDOW = 16, 128, 1000, 100, 512
CAPACITY = LONG + DECODED + 1


class Shunter:
    def __init__(self, bits: int, threads: int) -> None:
        import shunter
        from examples.generate import Model

        self._rt = shunter.Runtime(threads=threads)
        self._model = model = Model(self._rt, bits, CAPACITY)
        self.cache_bytes = sum(layer["cache"].nbytes for layer in model.layers)
        held = [model.embedding, model.norm, *(x for layer in model.layers for x in layer.values())]
        self.weight_bytes = sum(x.nbytes for x in held) - self.cache_bytes
        self._all = self._rt.compile(lambda ids: model.states(ids, 0) @ model.embedding.T)

    def logits(self, ids: Sequence[int], start: int, of_all: bool = False) -> Any:
        return (self._all(np.array(ids)) if of_all else self._model.step(np.array(ids), start=start)).numpy()


def _load(runtime: str, bits: int, threads: int) -> Any:
    if runtime == "Shunter":
        return Shunter(bits, threads)
    from benchmarks.generation.llama import Llama

    return Llama(bits, CAPACITY, threads, flash_attention=runtime.endswith("flash"))


def _resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def speeds(model: Any, tokens: list[int]) -> dict[str, float]:
    """In tokens a second. Nothing is run beforehand, and no size is run twice."""

    def decode_after(length: int) -> tuple[float, float]:
        token = int(model.logits(tokens[:length], 0).argmax())
        answered, start = time.time(), time.perf_counter()
        for place in range(length, length + DECODED):
            token = int(model.logits([token], place).argmax())
        return DECODED / (time.perf_counter() - start), answered

    short, answered = decode_after(SHORT)
    start, resident = time.perf_counter(), _resident_bytes()
    model.logits(tokens[:PROMPT], 0)
    prompt = PROMPT / (time.perf_counter() - start)
    long, _ = decode_after(LONG)
    sizes = {"weights": model.weight_bytes, "cache": getattr(model, "cache_bytes", 0)}
    resident = max(resident, _resident_bytes())
    return {"short": short, "long": long, "prompt": prompt, "answered": answered, "resident": resident} | sizes


def perplexity(model: Any, tokens: list[int]) -> float:
    """Each window starts afresh, and all of its tokens but the first are scored."""
    losses = []
    for ids in np.reshape(tokens[: len(tokens) // WINDOW * WINDOW], (-1, WINDOW)).tolist():
        for logits, following in zip(model.logits(ids, 0, of_all=True), ids[1:], strict=False):
            losses.append(
                np.log(np.exp(logits - logits.max()).sum(dtype=np.float64)) + logits.max() - logits[following]
            )
    return float(np.exp(np.mean(losses)))


if __name__ == "__main__":
    task, runtime, bits, threads, path = sys.argv[1:]
    measure = {"speeds": speeds, "perplexity": perplexity}[task]
    print(json.dumps(measure(_load(runtime, int(bits), int(threads)), np.load(path).tolist())))
