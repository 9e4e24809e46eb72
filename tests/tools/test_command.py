import json
import shlex
import sys

import pytest

import looprig_trio as lr
from looprig_trio.tools import command
from support import Script, call, results, running, until

ALLOW = {"command.execute": "allow"}
# Both ignore SIGTERM, and the grandchild holds the pipes open.
STUBBORN = "trap '' TERM HUP; sleep 120 & echo $$ $! > pids.tmp; mv pids.tmp pids; echo started"


def rig(tool, *argvs, access=ALLOW):
    model = Script([call("run_command", argv=argv) for argv in argvs])
    return lr.Rig(lr.Loop("a", model=model, tools=[tool]), access=access)


async def run(tool, argv):
    async with running(rig(tool, argv)) as session:
        await session.ask("go")
        return (await results(session))[0]


def python(code, *arguments):
    return [sys.executable, "-I", "-S", "-c", code, *arguments]


async def test_arguments_arrive_as_they_are_with_no_shell(tmp_path):
    arguments = ["a b", "", "*", "$HOME", "; touch made", "`touch made`", "é\n", "'\"\\", "trail "]
    code = "import json, sys; print(json.dumps(sys.argv[1:])); print('oops', file=sys.stderr); sys.exit(3)"
    result = await run(command(tmp_path), python(code, *arguments))
    assert result.status == "ok"
    assert json.loads(result.text) == {"exit_code": 3, "stdout": json.dumps(arguments) + "\n", "stderr": "oops\n"}
    assert list(tmp_path.iterdir()) == []


async def test_it_leads_its_own_group_and_gets_no_input_or_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET_KEY", "hunter2")
    facts = "os.getpgrp() == os.getpid(), repr(sys.stdin.read()), os.getenv('SECRET_KEY'), os.getenv('A'), os.getcwd()"
    result = await run(command(tmp_path, env={"A": "b"}), python(f"import os, sys; print({facts})"))
    assert json.loads(result.text)["stdout"] == f"True '' None b {tmp_path}\n"


async def test_long_output_keeps_its_start_and_end(tmp_path):
    code = "import os; out = open(1, 'wb'); out.write(b'head' + b'x' * 20_000_000 + b'tail'); os.write(2, b'\\xff' * 8)"
    assert json.loads((await run(command(tmp_path, output_bytes=8), python(code))).text) == {
        "exit_code": 0,
        "stdout": "head",
        "stdout_omitted_bytes": 20_000_000,
        "stdout_end": "tail",
        "stderr": "\ufffd" * 8,
    }


async def test_endless_output_is_bounded_in_size_and_time(tmp_path):
    result = await run(command(tmp_path, timeout=0.5, output_bytes=100), ["yes"])
    assert (result.status, "killed after 0.5 s" in result.text, len(result.text) < 600) == ("unknown", True, True)


async def test_a_timeout_kills_grandchildren_and_shows_the_output_so_far(tmp_path, alive):
    result = await run(command(tmp_path, timeout=2), ["sh", "-c", f"{STUBBORN}; wait"])
    assert (result.status, "started" in result.text) == ("unknown", True)
    assert [alive(pid) for pid in (tmp_path / "pids").read_text().split()] == [False, False]


async def test_what_a_program_leaves_running_is_stopped_before_the_result(tmp_path, alive):
    async with running(rig(command(tmp_path), ["sh", "-c", STUBBORN])) as session:
        await session.ask("go")
        assert json.loads((await results(session))[0].text) == {"exit_code": 0, "stdout": "started\n", "stderr": ""}
        assert [alive(pid) for pid in (tmp_path / "pids").read_text().split()] == [False, False]


@pytest.mark.parametrize("how", ["interrupt", "shutdown"])
async def test_cancelling_kills_the_group_and_the_command_is_not_run_again(tmp_path, alive, how):
    store, agent = lr.MemoryStore(), rig(command(tmp_path), ["sh", "-c", f"{STUBBORN}; wait"])
    async with running(agent, store) as session:
        await session.submit("go")
        await until((tmp_path / "pids").exists)
        pids = (tmp_path / "pids").read_text().split()
        assert [alive(pid) for pid in pids] == [True, True]
        await getattr(session, how)()
        if how == "interrupt":  # which does not wait for the call to unwind
            await until(lambda: not any(map(alive, pids)))
        assert not any(map(alive, pids))
    assert session.shutdown_report.stragglers == ()
    async with running(agent, store) as session:
        await session.wait_idle()
        assert [result.status for result in await results(session)] == ["unknown"]
    assert (tmp_path / "pids").read_text().split() == pids


@pytest.mark.parametrize(
    ("argv", "why"),
    [
        ("ls -l", "Expected `array`"),
        ([], "length >= 1"),
        ([""], "Not run"),
        (["ls -l"], '"ls -l": No such file'),
        (["./notes"], "Permission denied"),
        (["echo", "a\0"], "NUL"),
        (["echo", "\ud800"], "surrogate"),
        (["echo", "x" * 200_000], "at most 131,072 bytes"),
    ],
)
async def test_what_cannot_run_is_an_error_that_says_why(tmp_path, argv, why):
    (tmp_path / "notes").touch()
    result = await run(command(tmp_path), argv)
    assert (result.status, why in result.text) == ("error", True), result.text


async def test_it_is_gated_and_approve_always_covers_only_that_command(tmp_path):
    one, two = ["touch", "a b"], ["touch", "a", "b"]
    async with running(rig(command(tmp_path), one, one, two, access=None)) as session:
        ticket = await session.submit("go")
        await until(lambda: len(session.gates()) == 3)
        assert list(tmp_path.iterdir()) == []
        gate = next(gate for gate in session.gates() if gate.arguments == {"argv": one})
        assert gate.summary == f"Run touch 'a b' in {tmp_path}"
        assert [(r.kind, shlex.split(r.match)) for r in gate.requirements] == [("command.execute", one)]
        await session.answer(gate.id, "approve_always")
        [gate] = session.gates()
        await session.answer(gate.id, "deny")
        await ticket.reply()
        assert [result.status for result in await results(session)] == ["ok", "ok", "denied"]
    assert [path.name for path in tmp_path.iterdir()] == ["a b"]


async def test_it_and_the_file_tools_default_to_the_workspace(tmp_path):
    model = Script(call("run_command", argv=["touch", "made"]), call("list_files"))
    loop = lr.Loop("a", model=model, tools=[command(), *lr.tools.Files().read_only])
    (root := tmp_path / "root").mkdir()
    async with running(lr.Rig(loop, access=ALLOW, workspace=lr.Workspace(root))) as session:
        await session.ask("go")
        assert {"path": "made", "kind": "file"} in json.loads((await results(session))[1].text)["entries"]
    assert (root / "made").exists()


@pytest.mark.parametrize("options", [{"cwd": "/no/such/place"}, {"timeout": 0}, {"output_bytes": 1}, {"env": {"A": 1}}])
def test_a_wrong_definition_names_its_field(options):
    with pytest.raises(lr.errors.DefinitionError) as caught:
        command(**options)
    assert [caught.value.field] == list(options)
