import pytest

from tests.bench.mock_server import running


@pytest.fixture
def mock():
    with running() as server:
        yield server
