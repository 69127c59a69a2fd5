"""Random pipelines, many to a program, give what the runtime and NumPy give."""

import random

import numpy as np
import pytest

from tests.conformance.graphs import RandomGraph
from tests.export.programs import BASELINE, OTHER, answers, build, declared

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("target", "count", "options"),
    [
        ("c", 10, {}),
        ("openmp", 6, {"flags": ["-O2"], "isa": "portable"}),
        ("rust", 10, {}),
        ("elf", 8, {}),
        ("elf", 9, {"arch": OTHER}),
        pytest.param("openmp", 20, {"flags": ["-O3"]}, marks=slow),
        pytest.param("rust", 20, {"flags": ["-O"]}, marks=slow),
        pytest.param("elf", 60, {"isa": BASELINE}, marks=slow),
        pytest.param("elf", 30, {"isa": BASELINE, "mode": "runtime"}, marks=slow),
        pytest.param("elf", 31, {"isa": BASELINE, "mode": "hybrid"}, marks=slow),
    ],
    ids=str,
)
def test_random_pipelines(rt, tmp_path, target, count, options):
    seeded = random.Random(f"{target} {count}")
    graphs = [RandomGraph(seeded, exact=n % 3 > 0).grow(seeded.choice([3, 6, 12])) for n in range(count)]
    # Every other source is an input, and the rest are weights.
    places = [(graph, number) for graph in graphs for number in list(graph.sources)[::2]]
    inputs = [graph.sources[number] for graph, number in places]

    def together(*given):
        results = []
        for graph in graphs:
            own = {number: x for (owner, number), x in zip(places, given, strict=True) if owner is graph}
            results += graph.run({number: rt.tensor(x, x.dtype) for number, x in graph.sources.items()} | own)
        return results

    pipeline = rt.compile(together, inputs=declared(inputs))
    runtime = [x.numpy() for x in pipeline(*(rt.tensor(x, x.dtype) for x in inputs))]
    exported = answers(build(pipeline, tmp_path, target, **options), inputs, [(x.dtype, x.shape) for x in runtime])
    expected = [(graph, graph.values[number]) for graph in graphs for number in graph.outputs]
    for got, ours, (graph, numpys) in zip(exported, runtime, expected, strict=True):
        for wanted in (ours, numpys):
            if graph.exact:
                np.testing.assert_array_equal(got, wanted, repr(graph))
            else:
                np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4, err_msg=repr(graph))
