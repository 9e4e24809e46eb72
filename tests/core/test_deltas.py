"""Reasoning and a call's arguments stream to subscribers by the rules of text."""

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio import event as ev
from looprig_trio.protocols import CallPiece, ReasoningPiece
from support import Script, call


@lr.tool
async def note(text: str) -> str:
    return "noted"


def thinking():
    reply = [lr.Reasoning("Let me think."), "Noting.", call("note", text="a" * 700), call("note", text="b")]
    return Script(reply, call("note", text="c"), chunk=400)


async def events_of(model, *, hooks=(), far=False):
    rig, store, seen = lr.Rig(lr.Loop("a", model=model, tools=[note]), hooks=hooks), lr.MemoryStore(), []
    async with lr.open_runtime(rig, store=store) as owner, lr.open_runtime(rig, store=store) as other:
        session = await owner.session("s")
        async with (other.ref("s") if far else session).subscribe() as events:
            await trio.sleep(1)
            await session.submit("go")
            async for event in events:
                seen.append(event)
                if isinstance(event, ev.TurnDone):
                    return seen
    return None


def joined(events, kind):
    texts = {}
    for delta in (each for each in events if isinstance(each, kind)):
        key = getattr(delta, "call_id", None)
        assert delta.offset == len(texts.get(key, ""))
        texts[key] = texts.get(key, "") + delta.text
    return texts


class Slow:
    """A wrapper that knows only text, and takes its time."""

    def __init__(self, model):
        self.model, self.text = model, ""

    async def respond(self, request, emit):
        async def relay(delta):
            self.text += delta
            await emit(delta)
            await trio.sleep(1)

        return await self.model.respond(request, relay)


@pytest.mark.parametrize("far", [False, True], ids=["here", "on another replica"])
async def test_they_add_up_to_what_is_stored_under_the_ids_that_the_calls_get(far, autojump_clock):
    events = await events_of(model := Slow(thinking()), far=far)
    calls = [each for event in events if isinstance(event, ev.ModelReplied) for each in event.message.tool_calls]
    assert joined(events, ev.ToolCallDelta) == {each.id: each.arguments_json for each in calls}
    assert (len(calls), joined(events, ev.ReasoningDelta), model.text) == (3, {None: "Let me think."}, "Noting.done")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_hook_holds_them_back_as_it_does_text(stream, autojump_clock):
    class Hook:
        async def around_model(self, request, call, ctx):
            return await call(request, stream=stream)

    kinds = {type(each) for each in await events_of(thinking(), hooks=[Hook()]) if isinstance(each, ev.Delta)}
    assert kinds == ({ev.TokenDelta, ev.ReasoningDelta, ev.ToolCallDelta} if stream else set())


async def test_a_retry_begins_them_again(autojump_clock):
    class Flaky:
        failed = False

        async def respond(self, request, emit):
            await emit(ReasoningPiece("hm"))
            await emit(CallPiece(0, "note", "{"))
            if not self.failed:
                self.failed = True
                raise errors.ModelError("cut", retryable=True)
            return lr.ModelResponse("done")

    live = [each for each in await events_of(Flaky()) if isinstance(each, ev.LiveEvent)]
    assert [(each.attempt, getattr(each, "offset", None)) for each in live] == [
        (1, 0),
        (1, 0),
        (1, None),
        (2, 0),
        (2, 0),
    ]
