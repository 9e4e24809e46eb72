import pytest

import looprig_trio as lr
from durable.kit import Effects


@pytest.fixture
def ran():
    return Effects()


@pytest.fixture
def memory():
    return lr.MemoryStore()
