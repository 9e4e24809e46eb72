import time

import pytest

import looprig_trio as lr


@pytest.fixture
def store(monkeypatch, autojump_clock):
    """In memory, with no real time passing: the runtime adds the virtual time."""
    monkeypatch.setattr(time, "time", lambda: 1.8e9)
    return lr.MemoryStore()
