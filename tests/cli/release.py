"""Makes docs/timeline.png: `python -m cli.release ../docs/timeline.png`, from tests/. It needs Chromium.

Three loops ship a release. The first process is killed in mid-test, and the second is stopped while an upload
ignores its cancellation. The runtime, the store and the crash are real; the models are scripts with made-up usage.
"""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

import looprig_trio as lr
from looprig_trio.testing import FunctionModel

SESSION = "release-2.4"


def scripted(pace, *steps):
    """Each step is how long the model thinks, and what it says."""

    async def respond(request):
        number = sum(message.role == "assistant" for message in request.messages)
        seconds, reply = steps[number]
        await trio.sleep(seconds * pace)
        return lr.ModelResponse(reply, usage=lr.Usage(1180 + 640 * len(request.messages), round(190 * seconds)))

    return FunctionModel(respond)


def build(pace, doomed):
    @lr.tool
    async def read_diff(since: str) -> str:
        await trio.sleep(0.7 * pace)
        return f"14 files changed since {since}"

    @lr.tool
    async def scan_deps(ctx: lr.ToolContext) -> str:
        await trio.sleep(0.15 * pace)
        return await ctx.run_hustle("triage", "2 advisories")

    @lr.tool(idempotent=True)
    async def run_tests(suite: str) -> str:
        await trio.sleep(0.9 * pace)
        if doomed:
            await trio.sleep_forever()
        return f"{suite}: 412 passed"

    @asynccontextmanager
    async def registry():
        yield
        await trio.sleep(0.5 * pace)

    @lr.tool(approval=True)
    async def upload(version: str, ctx: lr.ToolContext) -> None:
        await ctx.resource("registry", registry)
        with trio.CancelScope(shield=True):
            await trio.sleep(1.5 + 3 * pace)

    call = lr.ToolCall
    delegate = [
        call("start_agent", {"agent": "reviewer", "task": "Review the changes since 2.3."}),
        call("start_agent", {"agent": "tester", "task": "Run the integration suite."}),
    ]
    lead = scripted(pace, (0.8, delegate), (0.8, call("upload", {"version": "2.4.0"})))
    looks = [call("read_diff", {"since": "2.3"}), call("scan_deps")]
    reviewer = scripted(pace, (0.75, looks), (0.8, "Nothing blocks the release."))
    tester = scripted(pace, (0.9, call("run_tests", {"suite": "integration"})), (0.75, "All 412 pass."))
    return lr.Rig(
        lr.Loop("lead", model=lead, tools=[upload], delegates=["reviewer", "tester"]),
        lr.Loop("reviewer", model=reviewer, tools=[read_diff, scan_deps]),
        lr.Loop("tester", model=tester, tools=[run_tests]),
        hustles=[
            lr.Hustle("triage", model=scripted(pace, (0.7, "Neither applies.")), instructions="Rate.", lane="blocking"),
            lr.Hustle("changelog", model=scripted(pace, (1.4, "Faster restores.")), instructions="Summarise."),
        ],
        limits=lr.Limits(shutdown=lr.ShutdownTimeouts(loop_drain=1.5 * pace)),
    )


async def first_life(store, pace):
    async with lr.open_runtime(build(pace, doomed=True), store=store) as runtime:
        session = await runtime.session(SESSION)
        await session.submit("Ship 2.4 if the review and the tests are clean.")
        await session.run_hustle("changelog", "14 commits")
        awaited = {("ToolCallStarted", "tester"), ("ToolCallCompleted", "lead")}
        async with session.subscribe(after=0) as events:
            async for event in events:
                awaited.discard((type(event).__name__, getattr(event, "loop", None)))
                if not awaited:
                    os.kill(os.getpid(), signal.SIGKILL)


async def second_life(store, pace):
    await trio.sleep(2 * pace)
    async with lr.open_runtime(build(pace, doomed=False), store=store) as runtime:
        session = await runtime.session(SESSION)
        async with session.subscribe() as events:
            async for event in events:
                if isinstance(event, lr.event.GateOpened):
                    await trio.sleep(1.4 * pace if pace < 1 else 9)
                    await session.answer(event.gate.id, "approve", by="on-call")
                elif isinstance(event, lr.event.ToolCallStarted) and event.tool == "upload":
                    break
        await trio.sleep(0.3)
        with suppress(lr.errors.SessionError):
            await session.shutdown()


def record(store, pace=1.0):
    code = "import sys, trio, release; trio.run(release.first_life, sys.argv[1], float(sys.argv[2]))"
    first = subprocess.run([sys.executable, "-c", code, store, str(pace)], cwd=Path(__file__).parent, timeout=120)
    assert first.returncode == -signal.SIGKILL
    trio.run(second_life, store, pace)


def photograph(picture):
    from cli.browser import chromium

    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        store, html = Path(scratch, "sessions.db"), Path(scratch, "timeline.html")
        record(store)
        looprig = Path(sys.executable).with_name("looprig")
        subprocess.run([looprig, "timeline", SESSION, "--store", store, "-o", html], check=True)
        page = browser.new_page(viewport={"width": 1440, "height": 860})
        page.goto(html.as_uri())
        page.click(".bar.tool.bad")
        page.mouse.move(0, 0)
        page.wait_for_selector(".bar.selected")
        page.screenshot(path=picture)


if __name__ == "__main__":
    photograph(sys.argv[1])
