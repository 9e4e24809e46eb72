"""Finished reply pairs are encoded once. That must change no request, and keep no conversation alive."""

import gc
import random
import weakref

from looprig_trio.messages import AssistantMessage, Image, Reasoning, ToolCall, ToolResult, UserMessage
from looprig_trio.models import _transcripts


def turn(number):
    call = ToolCall("add", {"a": number}, id=f"c{number}", provider_id="always the same")
    return [UserMessage(f"q{number}"), AssistantMessage(call), ToolResult(call.id, "3"), AssistantMessage("a")]


async def test_a_request_is_the_same_whatever_was_sent_before(server, protocol, call):
    chance, history, histories = random.Random(0), turn(0), []
    extras = [UserMessage(Image(b"GIF89a")), AssistantMessage(Reasoning("alone")), UserMessage("more")]
    for number in range(1, 20):
        history = history + turn(number)[: chance.choice([1, 3, 4])] + chance.sample(extras, chance.randrange(2))
        if number % 5 == 0:  # as a hook or a compaction would
            position = chance.choice([at for at, message in enumerate(history) if message.role == "user"])
            history[position] = UserMessage(f"changed {number}")
        histories.append(history)
    histories += [history[:9], history]
    async with server.model(protocol) as model:
        for number, history in enumerate(histories):
            await call(model, *history)
            await call(model, *history, session_id=f"new {number}")
            assert server.requests[-2].body == server.requests[-1].body


async def test_what_is_kept_is_bounded_and_ends_with_the_conversation(server, call, monkeypatch):
    async def is_kept_after_use(first):
        history = [first, *turn(1), *turn(2)]
        await call(model, *history)
        return weakref.ref(history[1])

    monkeypatch.setattr(_transcripts, "MAX_BYTES", 5000)
    async with server.model("openai") as model:
        firsts = [UserMessage("Go") for _ in range(4)]
        kept = [await is_kept_after_use(first) for first in firsts]
        gc.collect()
        assert [message() is not None for message in kept] == [False, False, True, True]
        firsts.clear()
        gc.collect()
        assert not any(message() for message in kept)
