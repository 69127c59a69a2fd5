"""The costs that only a fresh process shows: import, first calls and scratch."""

import json
import statistics
import subprocess
import sys
from typing import Any

_IMPORT = """
import time, numpy
start = time.perf_counter()
import shunter
print(time.perf_counter() - start)
"""

_FIRST_CALL = """
import json, sys, tempfile, time, shunter
m, n, k = json.loads(sys.argv[1])
with tempfile.TemporaryDirectory() as empty, shunter.Runtime(cache_dir=empty) as rt:
    a, b = rt.randn((m, k), seed=0), rt.randn((k, n), seed=1)
    times = []
    for call in range(12):
        start = time.perf_counter()
        a @ b
        times.append(time.perf_counter() - start)
        time.sleep(1.0 if call == 3 else 0)
print(json.dumps([times[0], min(times)]))
"""

# The kernel's high-water mark of resident memory, from before the first call to after tuning has ended.
_SCRATCH = """
import json, re, sys, tempfile, time, shunter
def resident(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
with tempfile.TemporaryDirectory() as empty, shunter.Runtime(cache_dir=empty) as rt:
    op, operands = getattr(shunter, sys.argv[1]), [rt.randn(shape, seed=0) for shape in json.loads(sys.argv[2])]
    before = resident("VmRSS")
    for _ in range(6):
        result_bytes = 4 * op(*operands).size
        time.sleep(0.8)
    packed = rt._engine.hardware.host.pool.evictable_bytes
print(resident("VmHWM") - before - packed - result_bytes)
"""

# Steps that cannot be fused, on four elements. The time includes their kernels.
_PLAN = """
import functools, json, sys, timeit, shunter
rt = shunter.Runtime()
x = rt.ones(4)
pipeline = rt.compile(lambda x: functools.reduce(lambda x, _: shunter.softmax(x), range(int(sys.argv[1])), x))
first = timeit.timeit(lambda: pipeline(x), number=1)
print(json.dumps([first, min(timeit.repeat(lambda: pipeline(x), number=10, repeat=50)) / 10]))
"""

FIRST_CALL_SHAPES = ((4, 4, 4), (333, 517, 129), (1, 30522, 384), (1900, 2100, 2000))


def _fresh(script: str, *arguments: str) -> Any:
    return json.loads(subprocess.check_output([sys.executable, "-c", script, *arguments]))


def measure_budgets() -> dict[str, Any]:
    return {
        "import_seconds": statistics.median(_fresh(_IMPORT) for _ in range(9)),
        "first_calls": [[shape, *_fresh(_FIRST_CALL, json.dumps(shape))] for shape in FIRST_CALL_SHAPES],
        "plans": [[steps, *_fresh(_PLAN, str(steps))] for steps in (1, 10, 1000, 10_000)],
        "scratch_bytes": _fresh(_SCRATCH, "matmul", json.dumps([(2048, 2048)] * 2)),
        "attention_scratch_bytes": _fresh(_SCRATCH, "attention", json.dumps([(16384, 64)] * 3)),
    }
