import pytest

from tests.s3 import serve


@pytest.fixture(scope="module")
def server():
    with serve() as server:
        yield server
