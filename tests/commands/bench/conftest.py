import pytest

from tests.commands.bench.mock_server import running


@pytest.fixture
def mock():
    with running() as server:
        yield server
