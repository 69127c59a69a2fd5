"""The CSV and TSV that Shunter writes."""

import io

import numpy as np
import pytest

from shunter._errors import FormatError
from shunter._formats import write
from tests.formats.test_csv import parse


@pytest.mark.parametrize(("format", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_written_text_reads_back(format, delimiter):
    array = np.frombuffer(np.random.default_rng(0).bytes(8 * 7 * 20_000)).reshape(-1, 7)
    text = b"".join(write(array, format))
    np.testing.assert_array_equal(np.loadtxt(io.BytesIO(text), delimiter=delimiter), array)
    np.testing.assert_array_equal(parse(text), array)


def test_a_vector_is_written_as_a_column():
    assert b"".join(write(np.float32([19, np.nan]), "csv")) == b"19.0\nNaN\n"


@pytest.mark.parametrize("shape", [(2, 2, 2), (0, 3)])
def test_what_is_no_matrix_is_refused(shape):
    with pytest.raises(FormatError, match="CSV holds a matrix"):
        write(np.zeros(shape), "csv")
