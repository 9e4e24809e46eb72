import pytest

import looprig_trio as lr


@pytest.fixture
def memory():
    return lr.MemoryStore()
