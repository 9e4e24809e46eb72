import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from looprig_trio.testing import FunctionModel
from support import assert_valid, call, running


@lr.tool
async def fetch() -> str:
    return "data " * 100


class Provider(FunctionModel):
    """Counts four characters as a token, and refuses what does not fit its window."""

    def __init__(self, window=10**9, steps=0, reports_usage=True):
        super().__init__(self.reply)
        self.window, self.steps, self.reports_usage = window, steps, reports_usage
        self.requests, self.summarised, self.summary = [], [], "SUMMARY"

    async def reply(self, request):
        assert_valid(request.messages)
        tokens = sum(len(message.text) for message in request.messages) // 4
        if tokens > self.window:
            raise errors.ModelError("too long", too_long=True)
        if request.loop == "compaction":
            self.summarised.append(request.messages[0].text)
            await trio.sleep(1)
            return self.summary
        self.requests.append([message.text for message in request.messages])
        self.steps -= 1
        usage = lr.Usage(tokens * self.reports_usage)
        return lr.ModelResponse(call("fetch") if self.steps >= 0 else "ok", usage=usage)

    def loop(self, **options):
        return lr.Loop("main", model=self, tools=[fetch], **options)


async def test_a_summary_survives_a_restore_and_history_stays_whole(autojump_clock):
    provider, store = Provider(), lr.MemoryStore()
    async with running(provider.loop(), store) as session:
        assert not await session.compact()
        await session.ask("my name is Ada")
        assert await session.compact()
    async with running(provider.loop(), store) as session:
        await session.ask("next")
        assert [message.text for message in await session.history()] == ["my name is Ada", "ok", "next", "ok"]
        await session.compact()
    summary, latest = provider.requests[-1]
    assert (summary.endswith("SUMMARY"), latest) == (True, "next")
    assert ("Ada" in provider.summarised[0], "SUMMARY" in provider.summarised[1]) == (True, True)


async def test_a_summary_replaces_exactly_what_it_read(nursery, autojump_clock):
    provider = Provider()
    async with running(provider.loop()) as session:
        await session.ask("old")
        nursery.start_soon(session.compact)
        await trio.sleep(0.5)
        await session.ask("meanwhile")
        await trio.sleep(1)
        await session.ask("new")
    assert provider.requests[-1][1:] == ["meanwhile", "ok", "new"]


@pytest.mark.parametrize("summary", ["", " ", lr.AssistantMessage("half", truncated=True), call("fetch"), 42])
async def test_failure_changes_nothing(summary, autojump_clock):
    provider = Provider()
    provider.summary = summary
    async with running(provider.loop(compact=1)) as session:
        await session.ask("old and long")
        with pytest.raises(errors.RunError):
            await session.compact()
        await session.ask("new")
    assert provider.requests[-1] == ["old and long", "ok", "new"]


@pytest.mark.parametrize("reports_usage", [True, False])
async def test_one_long_turn_stays_inside_the_window(reports_usage, autojump_clock):
    provider = Provider(window=1000, steps=60, reports_usage=reports_usage)
    async with running(provider.loop(compact=1000)) as session:
        assert (await session.ask("go")).text == "ok"
        assert len(await session.history()) == 122
    assert 5 < len(provider.summarised) < 30


async def test_a_conversation_far_over_the_window_is_summarised_in_pieces_with_nothing_left_out(autojump_clock):
    provider = Provider(window=1500)
    history = [kind(f"<{n}>" * 200) for n in range(20) for kind in (lr.UserMessage, lr.AssistantMessage)]
    async with lr.open_runtime(lr.Rig(provider.loop(compact=100_000)), store=lr.MemoryStore()) as runtime:
        session = await runtime.session(history=history)
        with pytest.raises(errors.TurnFailedError, match="too long"):
            await session.ask("x" * 7000)
        assert (await session.ask("go")).text == "ok"
    assert all(f"<{n}>" in "".join(provider.summarised) for n in range(20))


async def test_compacting_while_calls_are_open_leaves_them_with_their_results(autojump_clock):
    @lr.tool(name="fetch")
    async def slow() -> str:
        await trio.sleep(5)
        return "data"

    provider = Provider(steps=1)
    async with running(lr.Loop("main", model=provider, tools=[slow])) as session:
        ticket = await session.submit("go")
        await trio.sleep(1)
        assert await session.compact()
        await ticket.reply()
    assert provider.requests[-1][1:] == ["", "data"]
