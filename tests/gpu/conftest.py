import pytest

from tests.interpreter import checked_interpreter


@pytest.fixture
def launches():
    with checked_interpreter() as launches:
        yield launches
