"""A store's faults, as the user of a runtime meets them: a clear error, an end to shutdown, and nothing lost."""

import contextlib
from pathlib import Path

import pytest
import trio

import looprig_trio as lr
from looprig_trio.errors import AmbiguousAckError, AppendError, LooprigError, SessionError, StoreError, find
from support import Script, call, running

from .helpers import Child, unprivileged, write_locked


class Agent:
    """Calls one tool, during which `fault` happens, and then answers."""

    def __init__(self, fault=lambda: None):
        self.runs = 0

        @lr.tool
        def work() -> str:
            """Do the work."""
            self.runs += 1
            fault()
            return "worked"

        def reply(request):
            return "done" if request.messages[-1].role == "tool" else call("work")

        loop = lr.Loop("agent", model=Script(*[reply] * 9), tools=[work])
        self.rig = lr.Rig(loop)
        self._hasty = lr.Rig(loop, limits=lr.Limits(shutdown=lr.ShutdownTimeouts(lease_release=0.2)))

    async def fail(self, store):
        """Run a turn that the fault ends, shut down, and return the turn's error."""
        with trio.fail_after(90), contextlib.suppress(SessionError):
            async with running(self._hasty, store, lease_ttl=1) as session:
                with pytest.raises(LooprigError) as caught:
                    await session.ask("go", key="k")
        assert session.shutdown_report is not None
        return caught.value

    async def resume(self, store):
        """The same turn ends, and the tool does not run again. Returns the status of its result."""
        async with lr.open_runtime(self.rig, store=store) as runtime:
            session = await runtime.session("s", wait=True)
            assert (await session.ask("go", key="k")).text == "done"
            history = await session.history()
        assert [message.role for message in history] == ["user", "assistant", "tool", "assistant"]
        assert self.runs == 1
        return history[2].status


async def test_a_file_that_is_no_database(path):
    path.write_text("some notes\n")
    with pytest.raises(StoreError, match="not a SQLite database"):
        async with running(Agent().rig, path):
            pass
    assert path.read_text() == "some notes\n"


async def test_a_read_only_file(path):
    agent = Agent()
    await agent.resume(path)
    path.chmod(0o444)
    with unprivileged(path.parent):
        async with lr.open_runtime(agent.rig, store=path) as runtime:
            assert await runtime.read_events("s")
            with pytest.raises(LooprigError, match="read-only"):
                await runtime.session("s")


async def test_a_lock_in_mid_turn(path):
    async def lock():
        stack.enter_context(write_locked(path))

    agent = Agent(lambda: trio.from_thread.run(lock))
    with contextlib.ExitStack() as stack:
        error = await agent.fail(path)
    assert "locked" in str(find(error, StoreError))
    assert await agent.resume(path) == "unknown"


async def test_a_full_disk_in_mid_turn(path):
    body = '''
        import logging, resource
        import looprig_trio as lr
        from looprig_trio.testing import FunctionModel
        logging.disable()

        @lr.tool
        async def work() -> str:
            """Do the work."""
            resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(where + "-wal"), -1))
            return "worked"

        async def reply(request):
            return lr.ToolCall("work", {})

        rig = lr.Rig(lr.Loop("agent", model=FunctionModel(reply), tools=[work]))
        try:
            async with lr.open_runtime(rig, store=where) as runtime:
                try:
                    await (await runtime.session("s")).ask("go", key="k")
                except SessionError as error:
                    print(type(find(error, AppendError)).__name__, error)
        except SessionError:
            print("stopped")
    '''
    with Child(path, body) as child:
        error, last = child.stdout.read().splitlines()
    assert error.startswith(AppendError.__name__)
    assert "free some disk space" in error
    assert last == "stopped"
    agent = Agent()
    agent.runs = 1  # in the child
    assert await agent.resume(path) == "unknown"


async def test_a_server_restart_in_mid_turn_goes_unnoticed(postgres_server, postgres_url):
    assert await Agent(postgres_server.restart).resume(postgres_url) == "ok"


async def test_a_server_that_hangs_in_mid_turn(postgres_server, postgres_url):
    stack = contextlib.ExitStack()
    agent = Agent(lambda: stack.enter_context(postgres_server.frozen()))
    with stack:
        error = await agent.fail(postgres_url)
    assert find(error, StoreError) or find(error, AmbiguousAckError)
    assert await agent.resume(postgres_url) in ("ok", "unknown")  # the write may land as the server wakes


@pytest.mark.parametrize(
    "store",
    ["postgresql:/u:secret@host/db", Path("postgres://u:secret@host/db"), "user=u password=secret", "x://secret"],
)
async def test_a_mistyped_url_is_neither_a_file_nor_quoted(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(lr.errors.DefinitionError, match="postgresql:// URL") as caught:
        async with lr.open_runtime(lr.Rig(lr.Loop("main", model=Script())), store=store):
            pass
    assert "secret" not in str(caught.value)
    assert list(tmp_path.iterdir()) == []
