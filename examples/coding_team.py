"""A planner and an editor change a small project. Their first change fails its check, and the session rewinds.

    uv run examples/coding_team.py

It needs no model and no network. It works in a temporary directory, and leaves nothing behind.
"""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import trio

import looprig_trio as lr
from looprig_trio.testing import FunctionModel
from looprig_trio.tools import Files, command

PROJECT = {
    "prices.py": "def total(cents, percent_off):\n    return sum(cents)\n",
    "check.py": (
        "import sys\nfrom prices import total\n\n"
        "if (got := total([600, 400], 10)) != 900:\n    sys.exit(f'10% off 1000 is 900, not {got}')\n"
    ),
}
TASK = "Make total() in prices.py apply its discount."
CHECK = [sys.executable, "-B", "check.py"]
ATTEMPTS = 3
CONTEXT = 128_000  # the models', in tokens. Work that nears it is summarised


@dataclass
class Outcome:
    passed: bool
    problem: str


async def planner(request: lr.ModelRequest) -> lr.ToolCall | str:
    """Stands in for a model: hands the task to the editor, runs the check, and says how that went."""
    last = request.messages[-1]
    if last.role != "tool":
        return lr.ToolCall("start_agent", {"agent": "editor", "task": last.text})
    if '"exit_code"' not in last.text:  # the editor's report, or a check that was cut off, which is safe to repeat
        return lr.ToolCall("run_command", {"argv": CHECK})
    check = json.loads(last.text)
    return json.dumps({"passed": check["exit_code"] == 0, "problem": check["stderr"].strip()})


async def editor(request: lr.ModelRequest) -> list[lr.ToolCall] | str:
    """Stands in for a model that takes a percentage for an amount, until it is told of the failed check."""
    last = request.messages[-1]
    if last.role == "tool":
        return "I have changed total()."

    def replace_sum(new: str) -> lr.ToolCall:
        return lr.ToolCall("edit_file", {"path": "prices.py", "old_text": "sum(cents)", "new_text": new})

    if "failed" in last.text:
        return [replace_sum("sum(cents) * (100 - percent_off) // 100")]
    notes = lr.ToolCall("write_file", {"path": "notes/discounts.md", "content": "Subtract the discount.\n"})
    return [replace_sum("sum(cents) - percent_off"), notes]


async def note_taker(request: lr.ModelRequest) -> str:
    """Stands in for a small, cheap model."""
    return f"The task: {TASK} No change has passed the check yet."


def make_rig(root: Path) -> lr.Rig:
    files = Files()  # with no root of their own, these tools and `command` work in the session's workspace
    summariser = lr.Hustle(
        "notes",
        model=FunctionModel(note_taker),
        instructions="Summarise this work. Keep the task, each file that was changed, and each check that failed.",
    )
    return lr.Rig(
        lr.Loop(
            "planner",
            model=FunctionModel(planner),
            instructions=f"Have the editor do the task, then run {CHECK}. Say whether it passed, and if not, why.",
            tools=[*files.read_only, command()],
            delegates=["editor"],
            output=Outcome,
            compact=CONTEXT,
            summariser=summariser,
        ),
        lr.Loop(
            "editor",
            model=FunctionModel(editor),
            description="Changes the project's files. It cannot run them.",
            instructions="Make the change, and no other.",
            tools=files.all,
            compact=CONTEXT,
            summariser=summariser,
        ),
        workspace=lr.Workspace(root),
        access={"file.write": "allow", "command.execute": "allow"},  # with a real model, leave commands to a gate
    )


def show(root: Path) -> None:
    names = sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())
    print(f"  files: {' '.join(names)}\n  total: {(root / 'prices.py').read_text().splitlines()[-1].strip()}")


async def main(root: Path, store: Path) -> bool:
    async with lr.open_runtime(make_rig(root), store=store, handle_signals=True) as runtime:
        session = await runtime.session()
        start, task = await session.checkpoint(), TASK
        for attempt in range(1, ATTEMPTS + 1):
            outcome = (await session.ask(task)).output
            print(f"Attempt {attempt} {'passes the check' if outcome.passed else f'fails: {outcome.problem}'}")
            show(root)
            if outcome.passed:
                return True
            await session.wait_idle()
            undo = await session.rewind(start)
            print(f"Rewound to checkpoint {start.seq}. Checkpoint {undo.seq} still has the attempt.")
            show(root)
            # A rewind changes the files and not the conversation, so the team has to be told.
            task = f"{TASK} Your last change failed ({outcome.problem}) and has been undone."
    return False


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch, "project")
        project.mkdir()
        for name, text in PROJECT.items():
            (project / name).write_text(text)
        sys.exit(0 if trio.run(main, project, Path(scratch, "sessions.db")) else 1)
