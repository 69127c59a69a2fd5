"""Whatever a huge call launches has samples that launch it too. Nothing is compiled or run on a device here."""

from dataclasses import replace

import pytest

from shunter._backends.gpu.device import GpuDevice
from shunter._backends.gpu.tiled import TiledBackend
from shunter._backends.interface import Card
from shunter._dtypes import BOOL, DTYPES, INT32, UINT64
from shunter._layout import dense
from shunter._ops import OPS
from tests.simulated import Machine

LONG = 3 * 2**20 + 5
# The operands' shapes, with their dtypes where those are fixed; and the options.
CALLS = [
    *((op, [(3, LONG)], {"axis": axis}) for op in ("sum", "prod", "mean", "norm", "max", "argmin") for axis in (0, 1)),
    *((op, [shape], {}) for op in ("softmax", "log_softmax") for shape in ((2, LONG), (LONG, 3))),
    *(("layer_norm", [shape, shape[1:]], {"eps": eps}) for shape in ((2, LONG), (LONG, 3)) for eps in (0, 1e-5, 1e9)),
    ("topk", [(2, LONG), ((LONG,), BOOL)], {"k": 700}),
    ("topk", [(2, LONG)], {"k": 2000}),
    ("topk", [(2, LONG)], {"k": 9}),
    ("topk", [(3000, 1000)], {"k": 9}),
    ("topk", [(LONG, 3)], {"k": 2, "largest": False}),
    ("take", [(9, 5), ((LONG,), INT32)], {"fill": 1}),
    *((op, [(3, LONG)], {"axis": axis}) for op in ("cumulative_sum", "cumulative_prod", "sort") for axis in (0, 1)),
    ("take_along_axis", [(9, 5), ((LONG, 1), UINT64)], {"axis": 0}),
    *(("scatter", [(9, 5), ((LONG, 1), INT32), (5,)], {"axis": 0, "combine": x}) for x in ("set", "multiply")),
    ("first_nonzero", [(LONG,)], {"count": 9}),
    ("pad", [(3, LONG)], {"pad_width": 1}),
    ("where", [(LONG,), (1,), ((LONG,), INT32)], {}),
    ("matmul", [(3, 2**15), (2**15, 200)], {}),
    ("attention", [(3, 8), (2**19 + 9, 8), (2**19 + 9, 300)], {}),
    ("attention", [(1100, 8), (1100, 8), (1100, 8), ((1100,), BOOL)], {"causal": True}),
]


@pytest.mark.filterwarnings("ignore:invalid value")  # a check ignores them too
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_build_of_a_huge_call_is_launched_by_a_small_sample(dtype):
    driver = Machine().add().driver
    driver.info = replace(driver.info, max_workgroup_count=2**31 - 1)
    backend, seen = TiledBackend(GpuDevice("opencl:0", driver, Card(1 << 30))), set()
    for name, operands, options in CALLS:
        op = OPS[name].plain
        layouts = [dense(x[1], x[0]) if isinstance(x[0], tuple) else dense(dtype, x) for x in operands]
        inputs, bound = op.bind((), dict(zip(op.operands + op.optional_operands, layouts, strict=False)) | options)
        call = op.describe(inputs, op.settle(bound))
        for variant in backend.variants(call, False):
            kernel = backend.compile(call, variant)
            for build in backend.builds(call, variant, kernel):
                for sample, small in () if build.key in seen else build.cases():
                    assert max(x.size for x in sample.layouts) < 2**16
                    assert all(x.known.mean() > 0.9 for x in sample.expected), build.name
                    seen |= {build.key, *small.plan.uses}
            assert kernel.plan.uses.keys() <= seen, name
    assert any(getattr(use, "is_specialized", False) for use in seen)
