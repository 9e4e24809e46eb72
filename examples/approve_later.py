"""An agent proposes an edit and its process exits. Another process approves the edit, and finishes the turn.

    uv run examples/approve_later.py                    # both runs, in a temporary directory
    uv run examples/approve_later.py propose DIRECTORY  # or one at a time, as far apart as you like
    uv run examples/approve_later.py approve DIRECTORY  # or deny

It needs no model and no network.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import trio

import looprig_trio as lr
from looprig_trio.testing import FunctionModel
from looprig_trio.tools import Files

SESSION, TASK, KEY = "settings", "Turn off debugging.", "debug-off"


async def editor(request: lr.ModelRequest) -> lr.ToolCall | str:
    """Stands in for a model: asks for one edit, and says how it went."""
    last = request.messages[-1]
    if last.role == "user":
        edit = {"path": "settings.toml", "old_text": "debug = true", "new_text": "debug = false"}
        return lr.ToolCall("edit_file", edit)
    if last.status == "unknown":  # the process stopped in the middle of the edit
        return "I cannot tell whether the edit was made. Look at settings.toml."
    return "Debugging is off." if last.status == "ok" else f"I changed nothing. {last.text}"


async def propose(runtime: lr.Runtime) -> None:
    session = await runtime.session(SESSION)
    await session.submit(TASK, key=KEY)
    async with session.subscribe(after=0) as events:
        async for event in events:
            if isinstance(event, lr.event.GateOpened | lr.event.TurnDone | lr.event.TurnFailed):
                break
    for gate in session.gates():
        print(f"  waiting for approval: {gate.tool} {gate.arguments}")
    if not session.gates():
        print("  nothing is waiting")


async def decide(runtime: lr.Runtime, decision: str) -> None:
    session = await runtime.session(SESSION, create=False)
    for gate in session.gates():
        print(f"  {decision}: {gate.summary}")
        await session.answer(gate.id, decision, by="operator", reason="Decided on the command line.")
    reply = await session.ask(TASK, key=KEY)  # the same key finds the same turn
    print(f"  the agent says: {reply.text}")


def make_rig(root: Path) -> lr.Rig:
    """With no access policy, every edit waits at a gate."""
    return lr.Rig(lr.Loop("editor", model=FunctionModel(editor), tools=Files(root).all))


async def run(action: str, directory: Path) -> None:
    rig = make_rig(directory / "project")  # the store is outside that root, where the agent cannot reach it
    async with lr.open_runtime(rig, store=directory / "sessions.db", handle_signals=True) as runtime:
        await (propose(runtime) if action == "propose" else decide(runtime, action))


def run_both() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for title, action in ("First process:", "propose"), ("\nSecond process, on the same store:", "approve"):
            print(title, flush=True)
            subprocess.run([sys.executable, __file__, action, scratch], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["propose", "approve", "deny"])
    parser.add_argument("directory", type=Path, help="gets sessions.db and project/settings.toml")
    arguments = parser.parse_args()
    settings = arguments.directory / "project" / "settings.toml"
    if arguments.action != "propose" and not (arguments.directory / "sessions.db").exists():
        parser.error(f"nothing has been proposed in {arguments.directory}: run propose first")
    try:
        if not settings.exists():
            settings.parent.mkdir(parents=True, exist_ok=True)
            settings.write_text("debug = true\n")
        trio.run(run, arguments.action, arguments.directory)
    except (lr.errors.LooprigError, OSError) as error:
        sys.exit(str(error))
    print(f"  settings.toml has: {settings.read_text().strip()}")


if __name__ == "__main__":
    if sys.argv[1:]:
        main()
    else:
        run_both()
