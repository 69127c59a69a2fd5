"""Python and C++ each have a table of dtypes, of elementwise kernels and of folds. They must agree."""

import itertools
from contextlib import suppress

from shunter import DTypeError, _native
from shunter._dtypes import DTYPES
from shunter._layout import dense
from shunter._ops.along_axis import FOLDS, Reduction, Scan
from shunter._ops.base import CONVERT
from shunter._ops.elementwise import ASTYPE, ELEMENTWISE
from shunter._ops.folds import Fold


def test_the_dtypes_are_the_same_and_in_the_same_order():
    assert _native.DTYPES == DTYPES


def test_every_scalar_function_has_a_kernel_for_each_dtype_that_it_is_computed_in():
    kernels = {name: dtypes for name, dtypes in _native.elementwise_kernels().items() if "(" not in name}
    names = {name for op in ELEMENTWISE if op is not ASTYPE for name in op.formulas}
    assert kernels.keys() == names | {dtype.name for dtype in DTYPES} | {"ldexp"}  # which only products use
    for op in ELEMENTWISE:
        settings = [("none",), ("tanh",)] if op.name == "gelu" else [(x,) for x in DTYPES] if op is ASTYPE else [()]
        calls = [call for options in settings for call in calls_in_every_dtype(op, options)]
        assert calls, op.name
        for call in calls:
            dtypes = [x.dtype for x in (*call.inputs, *call.instructions)]
            for kernel, inputs, result, _ in call.instructions:
                if inputs:
                    assert dtypes[inputs[-1]].name in kernels[result.name if kernel == CONVERT else kernel], op.name


def test_every_fold_has_a_kernel_for_each_dtype_that_it_is_computed_in():
    folds = _native.fold_kernels()
    assert [row[:2] for row in folds] == [(fold.name.lower(), fold.combine) for fold in Fold]
    kernels = {Reduction: [row[2] for row in folds], Scan: [row[3] for row in folds]}
    ops = [op for op in FOLDS if type(op) in kernels]
    assert {op.fold for op in ops} == set(Fold)
    for op in ops:
        for call in calls_in_every_dtype(op, (0, False)[: len(op.options)]):
            assert call.computed_in.name in kernels[type(op)][list(Fold).index(op.fold)], op.name


def calls_in_every_dtype(op, options):
    for dtypes in itertools.product(DTYPES, repeat=len(op.operands)):
        with suppress(DTypeError):
            yield op.describe(tuple(dense(dtype, (2,)) for dtype in dtypes), options)
