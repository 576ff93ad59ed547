import pytest

from support.steps import simulator


@pytest.fixture
def sim():
    with simulator() as opened:
        yield opened
