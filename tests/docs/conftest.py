import pytest

from support.reader import Reader


@pytest.fixture
def user(scratch):
    reader = Reader(scratch)
    yield reader
    assert [line for reading in reader.readings for line in reading.left] == []
