"""An exported pipeline keeps its quantized matrices as they are."""

import numpy as np
import pytest

import shunter
from tests.conformance.quantized import bound_of, matrix_in, weights
from tests.export.programs import answers, build, declared


@pytest.mark.parametrize(
    ("target", "options"),
    [("c", {}), ("rust", {}), pytest.param("elf", {"mode": "hybrid"}, marks=pytest.mark.slow)],
    ids=str,
)
def test_products_and_rows(rt, tmp_path, target, options):
    matrices, x, ids = (
        [shunter.quantize(weights(37, 70), bits) for bits in (16, 8, 4)],
        weights(2, 70),
        np.array([36, 0]),
    )

    def uses(x, ids):
        return [each for q in matrices for each in (x @ q.T + 1, shunter.take(q, ids))]

    program = build(rt.compile(uses, declared([x, ids])), tmp_path, target, **options)
    results = answers(program, [x, ids], [("float32", (2, 37)), ("float32", (2, 70))] * 3)
    for q, product, rows in zip(matrices, results[::2], results[1::2], strict=True):
        assert (abs(product - (x @ matrix_in(q).T + 1)) <= bound_of(x, q)).all()
        np.testing.assert_array_equal(rows, matrix_in(q)[ids])


def test_the_file_holds_the_narrow_form(rt, tmp_path):
    q = shunter.quantize(weights(2048, 1024), 4)
    (program,) = build(rt.compile(lambda x: x @ q.T, declared([weights(1, 1024)])), tmp_path, "elf")
    assert program.stat().st_size < 1.3 * q.nbytes
