import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import attrs

import looprig_trio as lr
from looprig_trio.testing import FunctionModel
from support import assert_valid, call

EXAMPLE = Path(__file__).parents[2] / "examples" / "coding_team.py"


def test_a_failed_change_is_rewound_and_the_next_passes(tmp_path):
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, EXAMPLE], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.sub(r"(?<=heckpoint )\d+", "N", done.stdout).splitlines() == [
        "Attempt 1 fails: 10% off 1000 is 900, not 990",
        "  files: check.py notes/discounts.md prices.py",
        "  total: return sum(cents) - percent_off",
        "Rewound to checkpoint N. Checkpoint N still has the attempt.",
        "  files: check.py prices.py",
        "  total: return sum(cents)",
        "Attempt 2 passes the check",
        "  files: check.py prices.py",
        "  total: return sum(cents) * (100 - percent_off) // 100",
    ]
    assert list(tmp_path.iterdir()) == []


async def test_the_team_works_for_200_steps_in_a_small_context(tmp_path):
    example, context, requests = runpy.run_path(str(EXAMPLE)), 3000, []

    async def answer(request):
        """The example's models, but the editor drafts for 46 steps before each change."""
        assert_valid(request.messages)
        parts = [part for message in request.messages for part in message.content]
        texts = [part.arguments_json if isinstance(part, lr.ToolCall) else part.text for part in parts]
        tools = [[tool.name, tool.description, tool.schema] for tool in request.tools]
        tokens = len(json.dumps([request.instructions, tools, texts])) // 4
        requests.append((request, tokens))
        if tokens > context:
            raise lr.errors.ModelError("too long", too_long=True)
        step = sum(each.loop == "editor" for each, _ in requests) % 48
        if request.loop == "editor" and 0 < step < 47:
            reply = call("write_file", path=f"drafts/{step}.md", content="An idea. " * 60)
        elif request.loop == "editor" and step:
            reply = await example["editor"](attrs.evolve(request, messages=[lr.UserMessage(task)]))
        else:
            reply = await example[request.loop](request)
        return lr.ModelResponse(reply, usage=lr.Usage(tokens, 150))

    for name, text in example["PROJECT"].items():
        (tmp_path / name).write_text(text)
    rig = example["make_rig"](tmp_path)
    loops = [attrs.evolve(loop, model=FunctionModel(answer), compact=context) for loop in rig.loops]
    rig = lr.Rig(*loops, workspace=rig.workspace, access=rig.access)
    async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        session, passed = await runtime.session("s"), []
        start = await session.checkpoint()
        for task in [example["TASK"] + " Be thorough." * 150] * 3 + ["Your last change failed."]:
            await session.rewind(start)
            passed.append((await session.ask(task)).output.passed)
            await session.wait_idle()
        events = await runtime.read_events("s", limit=10_000)
    assert (passed, len(requests)) == ([False, False, False, True], 204)
    assert max(tokens for _, tokens in requests) <= context
    compacted = [each.loop for each in events if isinstance(each, lr.event.Compacted)]
    assert (set(compacted), len(compacted) < 40) == ({"planner", "editor"}, True)
    [start_agent] = [tool for tool in requests[0][0].tools if tool.name == "start_agent"]
    assert "editor: Changes the project's files." in start_agent.description
