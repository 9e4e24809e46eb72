"""Definitions, sessions, turns, delegation, gates and workspaces."""

from contextlib import asynccontextmanager
from unittest import mock

import trio

import looprig_trio as lr
from looprig_trio import errors, tools
from looprig_trio.testing import FaultyStore
from support import call, journal, results, running, until

from .table import Ids, Refusing, broken, hang, loop, provokes, quietly, rig, row


async def ask(rig, input="go", store=None, **options):
    async with running(rig, store) as session:
        return await session.ask(input, **options)


class Fatal(BaseException):
    pass


class Silent:
    async def prompt(self, turn, emit):
        await turn.sending("its own id")
        await hang()


FOREIGN = lr.ForeignLoop("main", engine="vendor")


@provokes("DefinitionError", "LooprigError")
async def _():
    lr.Limits(steps_per_turn=0)


row("InvalidArgumentError", ask, loop(), 42)
row("InputTooLargeError", ask, rig(loop(), input_bytes=1))
row("SessionErrorKind.loop_not_found SessionError", ask, loop(), loop="nobody")
row("SessionErrorKind.foreign_builder_missing", ask, FOREIGN)
row("SessionErrorKind.loop_exited LoopTerminatedError", ask, loop(Fatal()))


@provokes("KeyConflictError")
async def _():
    async with running(loop()) as session:
        await session.ask("one", key="k")
        await session.ask("two", key="k")


@provokes("SessionNotFoundError")
async def _():
    await journal(lr.MemoryStore(), "nobody")


@provokes("SessionErrorKind.id_generation_failed")
async def _():
    async with running(loop(), id=None, ids=broken):
        pass


@provokes("SessionErrorKind.compaction_unsupported")
async def _():
    async with running(lr.Rig(FOREIGN, engines={"vendor": Silent()})) as session:
        await session.compact()


async def after_shutdown(then):
    async with running(loop(hang)) as session:
        ticket = await session.submit("go")
    await then(session, ticket)


row("SessionErrorKind.session_closing", after_shutdown, lambda session, _: session.submit("late"))
row("SessionErrorKind.event_channel_closed", after_shutdown, lambda _, ticket: ticket.reply())
row("SessionStoppedError", after_shutdown, lambda session, _: session.wait_idle())


@provokes("RejectReason.queue_full", "TurnRejectedError")
async def _():
    async with running(rig(loop(hang), queued_inputs=1)) as session:
        for text in "runs", "waits", "is one too many":
            await session.submit(text)


@provokes("RejectReason.internal")
async def _():
    async with running(loop(), ids=lambda: "the same") as session:
        await session.ask("one")
        await session.ask("two")


@provokes("RejectReason.shutting_down")
async def _():
    # The latch has to come between the post and the loop's next look, and Trio tosses a coin for that.
    for _ in range(100):
        ids = Ids()
        async with running(loop(), ids=ids) as session, trio.open_nursery() as nursery:
            await session.ask("start the actor")
            ids.before = lambda: nursery.start_soon(session.shutdown)
            await session.submit("go")


@provokes("TurnInterruptedError", "CommitError", "CommitCancelReason.turn cancelled")
async def _():
    async with running(loop(hang)) as session:
        ticket = await session.submit("go")
        await trio.sleep(1)
        await session.interrupt()
        await ticket.reply()


@provokes("RetryError")
async def _():
    async with running(loop(hang)) as session:
        await (await session.submit("go")).retry()


COSTLY = lr.ModelResponse(call("none"), usage=lr.Usage(10, 10))

row("TurnFailureReason.model_error TurnFailedError ModelError", ask, loop(errors.ModelError("no credit", status=402)))
row("TurnFailureReason.empty_response", ask, loop(""))
row("TurnFailureReason.invalid_output", ask, loop(output=int))
row("TurnFailureReason.step_limit", ask, rig(loop(call("none")), steps_per_turn=1))
row("TurnFailureReason.token_limit", ask, rig(loop(COSTLY), tokens_per_turn=10))
row("TurnFailureReason.internal", ask, loop(instructions=broken))


async def restored(before, after=None, *, to=None, crash=False):
    store = FaultyStore(script={})

    async def first_life():
        async with running(before, store) as session:
            await session.submit("go", loop=to)
            await trio.sleep(1)
            if crash:
                store.crash()

    await quietly(first_life)
    async with running(after or before, store) as session:
        accepted = next(each for each in await journal(store) if isinstance(each, lr.event.InputAccepted))
        await session.ticket(accepted.input_id).reply()


row("TurnFailureReason.crash_limit", restored, rig(loop(hang), crashes_per_step=1), crash=True)
row("TurnFailureReason.prompt_lost", restored, lr.Rig(FOREIGN, engines={"vendor": Silent()}))
row("TurnFailureReason.loop_undefined", restored, rig(loop(), loop(hang, name="gone")), loop(), to="gone")


def team(*replies, **limits):
    return rig(loop(*replies, delegates=["child"]), loop(hang, name="child"), **limits)


async def shown_to_the_model(rig, **options):
    """No caller gets these errors, so this finds the one whose message became the last tool result."""
    init = errors.LooprigError.__init__
    with mock.patch.object(errors.LooprigError, "__init__", autospec=True, side_effect=init) as made:
        async with running(rig, **options) as session:
            await session.ask("go")
            result = (await results(session))[-1]
    shown = [each.args[0] for each in made.call_args_list if str(each.args[0]) == result.text]
    assert (result.status, bool(shown)) == ("error", True)
    return shown


START = call("start_agent", agent="child", task="go", wait=False)
NAG = call("message_agent", agent_id="child-2", message="hurry", wait=False)

row("SessionErrorKind.loop_depth_exceeded ToolError", shown_to_the_model, team(START, delegation_depth=1))
row("SessionErrorKind.loop_quota_exceeded", shown_to_the_model, team(START, START, busy_children=1))
row("SessionErrorKind.loop_id_generation_failed", shown_to_the_model, team(START), ids=iter("a").__next__)
row(
    "InputRejectedError SessionErrorKind.delegate_admission_commit_failed RejectReason.queue_full",
    shown_to_the_model,
    team(START, NAG, NAG, queued_inputs=1),
    ids=Ids(),
)
row("SessionErrorKind.delegate_intent_append_failed", ask, team(START), store=Refusing("DelegationRequested"))


@provokes("SessionErrorKind.delegate_admission_commit_failed", "AppendError")
async def _():
    await ask(team(START), store=Refusing("LoopStarted", loop="child"))


@provokes("ToolStatus.unknown", "OutcomeUnknownError")
async def _():
    lost = errors.OutcomeUnknownError("the line went dead.")

    @lr.tool
    async def pay():
        raise lost

    async with running(loop(call("pay"), tools=[pay])) as session:
        await session.ask("go")
        [result] = await results(session)
    assert str(lost) in result.text
    return result, lost


@lr.tool(approval=True)
async def deploy():
    return "deployed"


@asynccontextmanager
async def at_a_gate():
    async with running(loop(call("deploy"), tools=[deploy])) as session:
        await session.submit("go")
        await until(session.gates)
        yield session, session.gates()[0].id


async def answer(*decisions, gate_id=None):
    async with at_a_gate() as (session, gate):
        stored = [await session.answer(gate_id or gate, decision) for decision in decisions]
        await session.wait_idle()
        return stored, await results(session)


row("Decision.approve ToolStatus.ok", answer, "approve")
row("Decision.approve_always ToolStatus.ok", answer, "approve_always")
row("Decision.deny ToolStatus.denied", answer, "deny")
row("GateErrorKind.not_found GateError", answer, "approve", gate_id="none")
row("GateErrorKind.action_invalid", answer, "maybe")
row("GateErrorKind.already_decided", answer, "approve", "deny")


@provokes("GateErrorKind.closed", "ToolStatus.not_started")
async def _():
    async with at_a_gate() as (session, gate):
        await session.interrupt()
        try:
            await session.answer(gate, "approve")
        except errors.GateError as error:
            return error, await results(session)


async def status_after(reply, state):
    async with lr.open_runtime(lr.Rig(loop(reply, tools=[deploy, tools.ask_user])), store=lr.MemoryStore()) as runtime:
        session = await runtime.session("s")
        await session.submit("go")
        await trio.sleep(1)
        await session.shutdown()
        return await runtime.list_sessions(state=state)


row("SessionState.waiting_on_gate WaitKind.gate", status_after, call("deploy"), "waiting_on_gate")
row("WaitKind.question", status_after, call("ask_user", question="Which?"), "waiting_on_gate")
row("SessionState.stopped", status_after, "done", "stopped")


def need(kind="file.read", **fields):
    return tools.Requirement(kind=kind, match="x", description="Read x", **fields)


async def under_policy(access, status):
    @lr.tool(prepare=lambda: tools.Request(requirements=[need()]))
    async def read():
        raise lr.ToolError("there is no x")

    limits = lr.Limits(gate_timeout=1)
    async with running(
        lr.Rig(loop(call("read"), tools=[read]), access={"file.read": access}, limits=limits)
    ) as session:
        await session.ask("go")
        [result] = await results(session)
    assert (result.status, "nobody answered" in result.text) == (status, access == "gate")
    return access, result


row("Access.allow ToolStatus.error", under_policy, tools.Access.ALLOW, "error")
row("Access.gate", under_policy, tools.Access.GATE, "denied")
row("Access.deny", under_policy, tools.Access.DENY, "denied")


async def request(*requirements):
    tools.Request(requirements=requirements)


RULE = tools.Candidate(kind="file.read", match="x", description="Always read x")

row("RequestValidationKind.invalid_field RequestValidationError", request, need(kind=""))
row("RequestValidationKind.duplicate_requirement", request, need(), need())
row("RequestValidationKind.duplicate_candidate", request, need(candidates=[RULE, RULE]))
row("RequestValidationKind.duplicate_grant_pair", request, need(grant_class="c"))
row("RequestValidationKind.invalid_command_grant", request, need(kind="command.execute"))
row("RequestValidationKind.missing_grant_binding", request, need(grant_class="c", grant_target="t"))


@provokes("WorkspaceError", real_time=True)
async def _():
    async with running(lr.Rig(loop(), workspace=lr.Workspace("."))) as session:
        await session.rewind(404)


@provokes("WorkspaceBusyError", real_time=True)
async def _():
    shared = lr.Rig(loop(), workspace=lr.Workspace("."))
    async with running(shared, id="first"), running(shared, id="second"):
        pass
