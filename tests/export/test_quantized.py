"""An exported pipeline keeps its quantized matrices as they are."""

import numpy as np
import pytest

import shunter
from tests.conformance.quantized import bound_of, matrix_in, weights, with_zero_points
from tests.export.programs import answers, build, declared


@pytest.mark.parametrize(
    ("target", "options"),
    [("c", {}), ("rust", {}), pytest.param("elf", {"mode": "hybrid"}, marks=pytest.mark.slow)],
    ids=str,
)
def test_products_and_rows(rt, tmp_path, target, options):
    matrices = [shunter.quantize(weights(37, 300), *form) for form in ((16,), (8, 96), (4, 16))]
    matrices.append(with_zero_points(matrices[-1]))
    x, ids = weights(17, 300), np.array([36, 0])

    def uses(x, ids):
        few, many = x[:2], x.reshape(1, 17, 300)
        return [each for q in matrices for each in (x[0] @ q.T, few @ q.T + 1, many @ q.T, shunter.take(q, ids))]

    program = build(rt.compile(uses, declared([x, ids])), tmp_path, target, **options)
    results = answers(
        program, [x, ids], [("float32", shape) for shape in (37, (2, 37), (17, 37), (2, 300))] * len(matrices)
    )
    for number, q in enumerate(matrices):
        one, few, many, rows = results[4 * number : 4 * number + 4]
        for got, factor in ((one, x[0]), (few - 1, x[:2]), (many, x)):
            assert (abs(got - factor @ matrix_in(q).T) <= bound_of(factor, q)).all()
        np.testing.assert_array_equal(rows, matrix_in(q)[ids])


def test_the_file_holds_the_narrow_form(rt, tmp_path):
    q = shunter.quantize(weights(2048, 1024), 4)
    (program,) = build(rt.compile(lambda x: x @ q.T, declared([weights(1, 1024)])), tmp_path, "elf")
    assert program.stat().st_size < 1.3 * q.nbytes
