import gc
import os
import signal
import sys

import pytest

pytest_plugins = ["postgres"]

# Container images often turn bytecode off. Each of the hundreds of processes that the tests start would then compile
# Trio and the provider SDKs again, which takes several times as long as importing them.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# A shell has its background jobs ignore Ctrl-C, and the processes that the tests interrupt would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # Collection imports the SDKs, whose objects live to the end. Left in the garbage collector's sight, they make each
    # full pass a long pause, in the middle of whichever test is keeping time.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def frozen_again():
    # The explorer thaws them, to search the whole heap.
    yield
    if not gc.get_freeze_count():
        gc.collect()
        gc.freeze()


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    import looprig_trio as lr

    return lr.MemoryStore() if request.param == "memory" else tmp_path / "sessions.db"


@pytest.hookimpl(wrapper=True)
def pytest_report_to_serializable():
    # Some tests log lone surrogates on purpose, and a worker that tries to send one to xdist ends the whole run.
    def encodable(value):
        if isinstance(value, str):
            return value.encode(errors="backslashreplace").decode()
        if isinstance(value, dict):
            return {key: encodable(each) for key, each in value.items()}
        return type(value)(map(encodable, value)) if type(value) in (list, tuple) else value

    return encodable((yield))
