"""Reasoning, text and arguments as they stream to a page, and what happens when they are not what is stored."""

import pytest
import trio

import looprig_trio as lr
from looprig_trio.protocols import CallPiece, ReasoningPiece
from provider_server import PROTOCOLS, Says, provider_server
from serve.helpers import serving
from serve.pages import Page, deltas, run, user

KINDS = "REASONING_MESSAGE_CONTENT", "TEXT_MESSAGE_CONTENT", "TOOL_CALL_ARGS"
PIECES = [
    *map(ReasoningPiece, ["Two ", "sums."]),
    *["Let me ", "add."],
    *[CallPiece(0, "add"), CallPiece(0, "add", '{"n": '), CallPiece(1, "add", '{"n": 2}'), CallPiece(0, "add", "1}")],
]
REPLY = [lr.Reasoning("Two sums."), "Let me add.", lr.ToolCall("add", '{"n": 1}'), lr.ToolCall("add", '{"n": 2}')]
SHOWN = ["user: go", "reasoning: Two sums.", 'assistant: Let me add. add{"n": 1} add{"n": 2}', "tool: 2", "tool: 3"]
WRONG = [ReasoningPiece("WRONG"), "WRONG", CallPiece(0, "other", "{WRONG"), CallPiece(2, "add", "{WRONG")]


@lr.tool(sequential=True)
async def add(n: int) -> int:
    """Add one."""
    return n + 1


class Scripted:
    """Emits the pieces of each attempt in turn. All but the last fail, and so does that if there is no `reply`."""

    def __init__(self, *attempts, reply=REPLY):
        self.attempts, self.reply = [*attempts], reply

    async def respond(self, request, emit):
        if not self.attempts:
            return lr.ModelResponse("Done.")
        for piece in self.attempts.pop(0):
            await (piece() if callable(piece) else emit(piece))
        await trio.sleep(0.02)
        if self.attempts or self.reply is None:
            raise lr.errors.ModelError("cut off", retryable=bool(self.attempts), retry_after=0)
        return lr.ModelResponse(self.reply)


def rig_of(model, **options):
    return lr.Rig(lr.Loop("main", model=model, tools=[add]), **options)


async def page_after(model, result="success", **options):
    async with serving(rig_of(model, **options)) as http:
        page = Page(http)
        assert await page.say("go") == result
        if result == "success":  # or else a tab that has the message would retry its turn
            await page.check_reload()
    return page


async def test_each_piece_is_sent_once_as_it_comes():
    page = await page_after(Scripted(PIECES))
    expected = [["Two ", "sums."], ["Let me ", "add.", "Done."], ['{"n": ', '{"n": 2}', "1}"]]
    assert [deltas(page.events, kind) for kind in KINDS] == expected
    assert page.shown == [*SHOWN, "assistant: Done."]
    assert "MESSAGES_SNAPSHOT" not in [event["type"] for event in page.events]


@pytest.mark.parametrize(
    "attempts",
    [
        pytest.param([WRONG, PIECES], id="a retry"),
        pytest.param([[*WRONG, lr.errors.ModelError("again"), *PIECES]], id="a fallback"),
        pytest.param([WRONG], id="another reply is stored"),
        pytest.param([[CallPiece(0, "add", '{"n":1}')]], id="the arguments are rewritten"),
        pytest.param([PIECES[::-1]], id="another order"),
        pytest.param([[PIECES[0], PIECES[2], PIECES[1], PIECES[6]]], id="reasoning goes on, and a call is missed"),
        pytest.param([[]], id="nothing streams"),
    ],
)
async def test_the_page_ends_with_what_is_stored(attempts):
    assert (await page_after(Scripted(*attempts))).shown == [*SHOWN, "assistant: Done."]


async def test_what_streamed_in_a_turn_that_fails_is_taken_back():
    page = await page_after(Scripted(WRONG, reply=None), "model_error")
    assert (deltas(page.events), page.shown) == (["WRONG"], ["user: go"])


async def test_stop_keeps_the_text_and_takes_back_half_a_call():
    async def stop():
        nursery.start_soon(http.runtime.ref("s").interrupt)
        await trio.sleep_forever()

    async with serving(rig_of(Scripted([*PIECES[:6], stop]))) as http, trio.open_nursery() as nursery:
        page = Page(http)
        assert await page.say("go") == "cancelled"
        assert page.shown == ["user: go", "assistant: Let me add."]
        await page.check_reload()


async def test_a_reader_that_misses_deltas_gets_the_rest_with_the_reply():
    words = [f"{n} " for n in range(50)]
    pieces = [*map(ReasoningPiece, words), *words, *(CallPiece(0, "add", each) for each in '{"n": 1}')]
    model = Scripted(pieces, reply=[lr.Reasoning("".join(words)), "".join(words), REPLY[2]])
    page = await page_after(model, limits=lr.Limits(subscriber_buffer=1))
    assert page.shown[1:3] == [f"reasoning: {''.join(words)}", f'assistant: {"".join(words)} add{{"n": 1}}']
    assert len(deltas(page.events, KINDS[0])) < 50


async def test_a_hook_holds_every_kind_of_piece_back():
    class Reader:
        async def around_model(self, request, call, ctx):
            return await call(request)

    async with serving(rig_of(Scripted(WRONG), hooks=[Reader()])) as http:
        events = await run(http, user("go"))
    assert ("WRONG" in repr(events), deltas(events, KINDS[0])) == (False, ["Two sums."])


async def test_what_an_earlier_owner_streamed_is_taken_back():
    streamed = trio.Event()

    async def hang():
        streamed.set()
        await trio.sleep_forever()

    async def hand_over():
        await streamed.wait()
        await http.runtime.ref("s").shutdown()

    async with serving(rig_of(Scripted([*WRONG, hang], PIECES)), recover_every=0.05) as http:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(hand_over)
            page = Page(http)
            assert await page.say("go") == "success"
        assert (deltas(page.events)[0], page.shown) == ("WRONG", [*SHOWN, "assistant: Done."])
        await page.check_reload()


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_providers_reasoning_and_arguments_stream_and_need_no_correction(protocol):
    replies = Says(lr.Reasoning("I should add."), "Adding.", REPLY[2], REPLY[3]), Says("Done.")
    async with provider_server(*replies) as server:
        page = await page_after(server.model(protocol))
    thought, _, arguments = (deltas(page.events, kind) for kind in KINDS)
    assert ("".join(thought), len(thought) > 1, len(arguments) > 2) == ("I should add.", True, True)
    assert "MESSAGES_SNAPSHOT" not in [event["type"] for event in page.events]
