import pytest

from tests.examples.reader import reader_in


@pytest.fixture
def reader(tmp_path):
    with reader_in(tmp_path) as reader:
        yield reader
