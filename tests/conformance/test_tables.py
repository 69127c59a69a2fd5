"""Python and C++ each have a table of dtypes, of elementwise kernels and of folds. They must agree."""

from shunter import _native
from shunter._dtypes import DTYPES


def test_the_dtypes_are_the_same_and_in_the_same_order():
    assert _native.DTYPES == DTYPES
