"""Temporal, with one workflow a conversation, one update a turn, and the model and the tool as activities.

`activities` stores each step before it runs and after. `local` uses local activities, and stores nothing until the turn
ends. The history is the workflow's state, so a restart restores it. The model's activity takes it from a list in
memory, so only new messages are stored, which is the cheapest way to use Temporal.

It starts the development server, `temporal` on PATH, on loopback. The worker and the client share this process.
"""

from on_asyncio import OnAsyncio

# isort: split
import asyncio
import ctypes
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from temporalio import activity, workflow
from temporalio.client import Client, WithStartWorkflowOperation
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.worker import UnsandboxedWorkflowRunner, Worker
from workloads import ANSWER, QUESTION, add, main, now, script

QUEUE, TIMEOUT = "peer", timedelta(minutes=1)
PR_SET_PDEATHSIG = 1
SERVER_OPTIONS = [
    "--ip=127.0.0.1",
    "--headless",
    "--disable-config-file",
    "--log-level=error",
    "--sqlite-pragma=journal_mode=WAL",
    "--sqlite-pragma=synchronous=FULL",
    "--dynamic-config-value=frontend.enableServerVersionCheck=false",
    "--dynamic-config-value=history.transferProcessorMaxPollRPS=10000",  # the default, 20, makes steps wait
    "--dynamic-config-value=system.enableActivityEagerExecution=true",
]
NO_TELEMETRY = {"TEMPORAL_VERSION_CHECK_DISABLED": "1", "OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1"}

histories = {}


@activity.defn
async def model(id: str) -> dict:
    history = histories[id]
    last = history[-1]
    if arguments := await script.decide(len(history), last["content"] if last["role"] == "tool" else None):
        return {"role": "assistant", "call": {"id": script.new_id(), "name": "add", "arguments": arguments}}
    return {"role": "assistant", "content": ANSWER}


@activity.defn
async def tool(call: dict) -> dict:
    return {"role": "tool", "call_id": call["id"], "content": str(await add(**call["arguments"]))}


@workflow.defn
class Conversation:
    @workflow.init
    def __init__(self, local: bool):
        self.id = workflow.info().workflow_id
        self.step = workflow.execute_local_activity if local else workflow.execute_activity
        self.history = histories[self.id] = []

    @workflow.run
    async def run(self, local: bool) -> None:
        await workflow.wait_condition(lambda: False)

    @workflow.update
    async def turn(self, text: str) -> str:
        self.history.append({"role": "user", "content": text})
        while True:
            self.history.append(reply := await self.step(model, self.id, schedule_to_close_timeout=TIMEOUT))
            if "call" not in reply:
                return reply["content"]
            self.history.append(await self.step(tool, reply["call"], schedule_to_close_timeout=TIMEOUT))


@contextmanager
def dev_server(database):
    """Its process and its address. If this process is killed, the kernel kills the server."""
    if (program := shutil.which("temporal")) is None:
        raise SystemExit("`temporal` is not on PATH. It is in conda-forge's package temporalio-cli.")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    prctl = ctypes.CDLL(None).prctl
    with subprocess.Popen(
        [program, "server", "start-dev", f"--port={port}", f"--db-filename={database}", *SERVER_OPTIONS],
        env=NO_TELEMETRY | {"HOME": str(Path(database).parent)},
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
    ) as server:
        try:
            yield server, f"127.0.0.1:{port}"
        finally:
            server.kill()


async def connect(server, address):
    deadline = now() + TIMEOUT.total_seconds()
    while True:
        try:
            return await Client.connect(address)
        except RuntimeError:
            if server.poll() is not None or now() > deadline:
                raise
            await asyncio.sleep(0.1)


class Temporal(OnAsyncio):
    modes = ("activities", "local")

    async def open(self, stack):
        self.client = await connect(*stack.enter_context(dev_server(self.database)))
        worker = Worker(
            self.client,
            task_queue=QUEUE,
            workflows=[Conversation],
            activities=[model, tool],
            workflow_runner=UnsandboxedWorkflowRunner(),
        )
        await stack.enter_async_context(worker)

    async def turn(self, id):
        if id in self.conversations:
            return await self.conversations[id].execute_update(Conversation.turn, QUESTION)
        start = WithStartWorkflowOperation(
            Conversation.run,
            self.mode == "local",
            id=id,
            task_queue=QUEUE,
            id_conflict_policy=WorkflowIDConflictPolicy.FAIL,
            task_timeout=TIMEOUT,
        )
        answer = await self.client.execute_update_with_start_workflow(
            Conversation.turn, QUESTION, start_workflow_operation=start
        )
        self.conversations[id] = await start.workflow_handle()
        return answer

    async def stored(self, id):
        """An update holds its input, and each step's result one more message."""
        kinds = (
            "workflow_execution_update_accepted",
            "marker_recorded" if self.mode == "local" else "activity_task_completed",
        )
        events = (await self.conversations[id].fetch_history()).events
        return sum(event.HasField(f"{kind}_event_attributes") for event in events for kind in kinds)

    async def close(self, id):
        """The workflow stays open, so that no work of ending it falls in the next conversation's time."""
        del self.conversations[id], histories[id]


if __name__ == "__main__":
    main(Temporal)
