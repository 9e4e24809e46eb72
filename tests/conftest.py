import pytest

pytest_plugins = ["postgres"]


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    import looprig_trio as lr

    return lr.MemoryStore() if request.param == "memory" else tmp_path / "sessions.db"
