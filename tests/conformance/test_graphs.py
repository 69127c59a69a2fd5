"""Random graphs give the same results fused, op by op and in NumPy; and so they do from JSON, and at other sizes."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shunter
from shunter._dtypes import is_widened
from tests.conformance.graphs import RandomGraph


def graphs(exact):
    return st.builds(
        lambda random, length: RandomGraph(random, exact).grow(length),
        st.randoms(use_true_random=True),
        st.sampled_from([6, 3, 12, 20]),
    )


def compare_outputs(graph, expected, way, results):
    for result, wanted in zip(results, expected, strict=True):
        assert result.shape == wanted.shape, way
        if graph.exact:
            assert result.dtype == wanted.dtype, way
            np.testing.assert_array_equal(result.numpy(), wanted, way)
        else:
            np.testing.assert_allclose(result.numpy(), wanted, rtol=1e-4, atol=1e-4, err_msg=way)


def check_at_other_sizes(backend, graph):
    """Each size of the sources becomes a name, and the graph is compiled once for all of their values."""
    random, varied = graph.random, sorted({n for x in graph.sources.values() for n in x.shape} - {1})
    one = random.choice([1, "size1"])  # As a name, only a call shows that it is broadcast.
    inputs = {
        f"x{number}": {"dtype": x.dtype.name, "shape": [one if n == 1 else f"size{n}" for n in x.shape]}
        for number, x in graph.sources.items()
    }

    def function(*tensors):
        shapes = zip(graph.sources.values(), tensors, strict=True)
        sizes = {n: size for x, tensor in shapes for n, size in zip(x.shape, tensor.shape, strict=True)}
        return graph.run(dict(zip(graph.sources, tensors, strict=True)), sizes)

    choices = [{n: random.choice([n, n, n - 1, n + 3, 1, 0]) for n in varied} for _ in range(3)]
    choices += [{}, dict.fromkeys(varied, 1), dict.fromkeys(varied[-1:], 0)]
    random.shuffle(choices)
    with backend.using(backend.runtime):
        pipeline = backend.runtime.compile(function, inputs)
        for sizes in choices if backend.name.startswith("cpu") else choices[:2]:
            if found := graph.resized(sizes):
                sources, expected = found
                compare_outputs(graph, expected, f"sizes {sizes}", pipeline(*sources.values()))
        compare_outputs(graph, graph.resized({})[1], "as given", pipeline(*graph.sources.values()))


def check_graph(backend, graph):
    compare = partial(compare_outputs, graph, [graph.values[number] for number in graph.outputs])
    for runtime in backend.runtimes:
        with backend.using(runtime):
            # Every other source is an input, and the rest are captured.
            tensors = {number: runtime.tensor(x, x.dtype.name) for number, x in graph.sources.items()}
            inputs = {n: tensors[n] if is_widened(tensors[n].dtype) else x for n, x in list(graph.sources.items())[::2]}
            compare("op by op", graph.run(tensors))
            pipeline = runtime.compile(lambda given, tensors=tensors: graph.run(tensors | given))
            for call in range(2):  # the second packs weights
                compare(f"fused, call {call}", results := pipeline(inputs))
            assert {result.backend for result in results} == {backend.name}
    with backend.using(runtime):
        compare("from JSON", runtime.load_pipeline(pipeline.to_json())(*inputs.values()).values())


@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("exact", [True, False], ids=["exact", "smooth"])
def test_random_graphs(backend, exact, part):
    if not backend.has_every_op:
        x = np.ones((2, 2), np.float32)
        with backend.using(backend.runtime), pytest.raises(shunter.BackendUnavailableError, match=backend.name):
            backend.runtime.compile(lambda x: shunter.softmax(x + 1))(x)
        return
    # A driver takes a second over each new kernel.
    examples = settings().max_examples // (1 if backend.name.startswith("cpu") else 8)

    @settings(max_examples=examples)
    @given(st.lists(graphs(exact), min_size=part + 1, max_size=part + 1))
    def check(several):
        check_graph(backend, several[-1])
        check_at_other_sizes(backend, several[-1])

    check()
