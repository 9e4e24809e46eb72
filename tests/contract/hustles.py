"""A hustle's request, its admission, its wait in the queue and its run."""

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, tools
from support import Script, call, running

from .table import Ids, Refusing, broken, hang, loop, provokes, quietly, row, wedge


@lr.tool
async def look(at: str = "text"):
    if at == "nothing":
        raise lr.ToolError("there is nothing")
    return {"text": "secret", "image": lr.Image(b"png")}[at]


def refuse():
    raise lr.ToolError("not today")


@lr.tool(prepare=refuse)
async def unprepared():
    pass


@lr.tool(prepare=lambda: tools.Request(requirements=[tools.Requirement(kind="net", match="x", description="Call x")]))
async def guarded():
    pass


def hustling(*replies, queued=64, **options):
    options = {"model": Script(*replies), "tools": [look, unprepared, guarded]} | options
    hustle = lr.Hustle("h", instructions="", **options)
    return lr.Rig(loop(), hustles=[hustle], limits=lr.Limits(lane_running=1, lane_queued=queued))


async def run(rig, name="h", input="x", store=None, ids=None, **options):
    async with running(rig, store, ids=ids or Ids()) as session:
        await session.run_hustle(name, input, **options)


row("RequestReason.invalid_context RequestError", run, hustling(), deadline=-1)
row("RequestReason.runtime_unavailable", run, loop())
row("RequestReason.unknown_definition", run, hustling(), "other")
row("RequestReason.invalid_cause", run, hustling(), loop="nobody")
row("RequestReason.invalid_input", run, hustling(), input=object())
row("RequestReason.input_too_large", run, hustling(max_input=1), input="xx")
row("RequestReason.nil_validator", run, hustling(), validate=None)

row("AdmissionReason.invalid_participation AdmissionError RunReasonCode.rejected", run, hustling(), lane="fast")
row("AdmissionReason.nil_finalizer", run, hustling(), finalize=None)
row("AdmissionReason.run_id", run, hustling(), ids=broken)


@provokes("AdmissionReason.invalid_context")
async def _():
    slow = Ids()
    slow.before = lambda: trio.lowlevel.current_clock().jump(2)
    await run(hustling(), ids=slow, deadline=trio.current_time() + 1)


async def behind(first, *, after=1, meanwhile=None, queued=64, **options):
    """Ask for a second run, `after` so many seconds of one that holds the only slot until it times out at 60."""

    async def interfere():
        await trio.sleep(5)
        await quietly(meanwhile, session)

    async with running(hustling(first, queued=queued)) as session, trio.open_nursery() as nursery:
        nursery.start_soon(quietly, session.run_hustle, "h", "first")
        if meanwhile:
            nursery.start_soon(interfere)
        await trio.sleep(after)
        await session.run_hustle("h", "second", **options)


row("AdmissionReason.full", behind, hang, queued=0)
row("AdmissionReason.closed", behind, hang, meanwhile=lr.Session.shutdown, after=10)
row("AdmissionReason.poisoned WorkerPoisonError", behind, wedge, after=70)
row("QueueFailureReason.timeout QueueFailureError RunStage.queue", behind, hang, deadline=5)
row("QueueFailureReason.closed", behind, hang, meanwhile=lr.Session.shutdown)
row("QueueFailureReason.poisoned", behind, wedge)


@provokes("QueueFailureReason.canceled", "CallerCancelledError")
async def _():
    outcomes = []
    with trio.move_on_after(5):
        await behind(hang, finalize=outcomes.append)
    return outcomes


@provokes("RunReasonCode.canceled")
async def _():
    outcomes = []
    with trio.move_on_after(5):
        await run(hustling(hang), finalize=outcomes.append)
    assert isinstance(outcomes[0].error, errors.RunError)
    return outcomes


@provokes("RunStage.model_resolution", "RunReasonCode.model_resolution")
async def _():
    class Engine:
        prompt = hang

    hustles = hustling(model="loop").hustles
    await run(lr.Rig(lr.ForeignLoop("main", engine="e"), engines={"e": Engine()}, hustles=hustles))


row("RunReasonCode.timeout RunError", run, hustling(hang))
row("RunStage.inference RunReasonCode.inference ModelError", run, hustling(errors.ModelError()))
row("WorkerPanicError RunReasonCode.internal", run, hustling(broken))
row("CallbackPanicError RunReasonCode.internal", run, hustling(), validate=broken)
row("RunStage.terminal RunReasonCode.terminal AppendError", run, hustling(), store=Refusing("HustleCompleted"))
row("FinalizerError RunStage.finalization RunReasonCode.finalization", run, hustling(), finalize=broken)


@provokes("WorkerPoisonError", "AppendError", "FinalizerError")
async def _():
    """Three later failures, and none displaces the first."""
    with pytest.raises(errors.RunError) as caught:
        await run(hustling(wedge), store=Refusing("HustleFailed"), finalize=broken)
    error = caught.value
    slots = list(map(type, (error.cause, error.terminal_err, error.finalizer_err, error.cleanup_err)))
    assert slots == [trio.TooSlowError, errors.SessionError, errors.FinalizerError, errors.WorkerPoisonError]
    return error


async def unusable(*replies, validate=len, **options):
    """None of these errors may keep what the model or a tool wrote."""
    with pytest.raises(errors.RunError) as caught:
        await run(hustling(*replies, **options), validate=validate)
    error = caught.value
    assert error.stage == "output"
    assert "secret" not in f"{error!r} {vars(error.cause)} {error.cause.cause!r} {error.cause.__context__!r}"
    return error


def cut_off(content):
    return lr.AssistantMessage(content, truncated=True)


LOOK = call("look")

row("OutputReason.invalid_shape OutputError RunStage.output RunReasonCode.invalid_output", unusable, LOOK, tools=[])
row("OutputReason.empty_text", unusable, " ")
row("OutputReason.too_large", unusable, "secret", max_output=1)
row("OutputReason.invalid_json", unusable, "secret", output=int)
row("OutputReason.finish_reason", unusable, cut_off("secret"))
row("OutputReason.rejected", unusable, "secret", validate=int)

row("ToolResponseReason.too_large ToolResponseError", unusable, call("look", at="secret"), max_output=1)
row("ToolResponseReason.finish_reason", unusable, cut_off(LOOK))
row("ToolResponseReason.duplicate_call_id", unusable, [lr.ToolCall("look", id="secret")] * 2)
row("ToolResponseReason.unknown_tool", unusable, call("secret"))
row("ToolResponseReason.malformed_arguments", unusable, lr.ToolCall("look", "{secret"))

row("EvidenceReason.preparation EvidenceError", unusable, call("unprepared"))
row("EvidenceReason.execution", unusable, call("look", at="nothing"))
row("EvidenceReason.access_refused", unusable, call("guarded"))
row("EvidenceReason.invalid_result", unusable, call("look", at="image"))
row("EvidenceReason.result_too_large", unusable, LOOK, max_result=1)
row("EvidenceReason.evidence_too_large", unusable, LOOK, LOOK, max_evidence=10)
row("EvidenceReason.rounds_exceeded", unusable, LOOK, max_rounds=1)
row("EvidenceReason.calls_per_round_exceeded", unusable, [LOOK, LOOK], max_calls_per_round=1)
row("EvidenceReason.calls_exceeded", unusable, LOOK, LOOK, max_calls=1)
row("EvidenceReason.internal EvidenceWorkerPanicError", unusable, call("look", at="secret"))


async def while_it_runs(lane):
    async with lr.open_runtime(hustling(hang), store=lr.MemoryStore()) as runtime, trio.open_nursery() as nursery:
        session = await runtime.session("s")
        nursery.start_soon(quietly, lambda: session.run_hustle("h", "x", lane=lane))
        await trio.sleep(1)
        return await runtime.status("s"), await runtime.read_events("s")


row("Lane.blocking SessionState.running", while_it_runs, "blocking")
row("Lane.background SessionState.idle", while_it_runs, "background")
