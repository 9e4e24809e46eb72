"""A page's state and its own tools."""

import pytest
import trio

import looprig_trio as lr
from looprig_trio.serve import PageTools, bearer_token, create_app
from looprig_trio.testing import FunctionModel
from serve import desk
from serve.helpers import TOKEN, Client, serving
from serve.pages import APPROVE, Page, deltas, ending, run, user
from serve.test_command import looprig_serve
from support import until

KEYS = {"page_sees": ["stage", "a/b~"], "page_changes": ["city", "size"]}
PICK = {"name": "pick", "description": "Let the user pick.", "parameters": {"type": "object", "properties": {}}}
OFFER = [PICK, {"name": "unnamed", "description": "Not allowed."}, {"name": "order", "description": "The server's."}]


@lr.tool
async def move(ctx: lr.ToolContext) -> str:
    """Change some values, and say what the city was."""
    city = ctx.values.get("city")
    await ctx.set_values(city="Bergen", stage=None, secret="HIDDEN", **{"a/b~": [1]})
    return f"was {city}"


def respond(request):
    last = request.messages[-1]
    if last.text == "tools":
        return " ".join(tool.name for tool in request.tools)
    if last.text == "delegate":
        return lr.ToolCall("start_agent", {"agent": "child", "task": "call pick"})
    if last.role == "user" and last.text.startswith("call "):
        return [lr.ToolCall(name, {"amount": 1} if name == "refund" else {}) for name in last.text.split()[1:]]
    return f"got {last.text}" + (f" ({last.status})" if last.role == "tool" else "")


def rig_of(timeout=3600, **options):
    model, page_tools = FunctionModel(respond), PageTools("pick", timeout=timeout)
    main = lr.Loop("main", model=model, tools=[move, desk.order, desk.refund, page_tools], delegates=["child"])
    return lr.Rig(main, lr.Loop("child", model=model, tools=[page_tools]), **options)


rig = rig_of()


def result(call_id, content, **fields):
    return {"id": f"mine-{call_id}", "role": "tool", "toolCallId": call_id, "content": content, **fields}


def pending(events):
    return events[-1]["outcome"].get("pendingToolCallIds")


def shared(page):
    return {key: value for key, value in page.state.items() if key != "_looprig"}


async def values(http):
    return dict((await http.runtime.status("s")).values)


async def test_state_and_tools_are_off_unless_the_server_names_them():
    async with serving(lr.Rig(lr.Loop("main", model=FunctionModel(respond), tools=[move]))) as http:
        page = Page(http, state={"city": "Oslo"}, tools=OFFER)
        await page.say("tools")
        assert (page.shown[-1], await values(http)) == ("assistant: move", {})
        await page.say("call move")
        assert (page.state, "STATE" in repr(page.events)) == ({"city": "Oslo"}, False)


async def test_a_page_sees_and_changes_only_the_keys_that_are_named():
    async with serving(rig, **KEYS) as http:
        await http.runtime.ref("s").set_values(stage="new")
        page = Page(http, state={"city": "Oslo", "stage": "paid", "secret": "mine", "ag-ui:tools": {"pick": 1}})
        await page.say("hi")
        assert await values(http) == {"city": "Oslo", "stage": "new"}
        await page.say("call move")
        assert (page.shown[-2], len(deltas(page.events, "STATE_DELTA"))) == ("tool: was Oslo", 1)
        assert shared(page) == {"city": "Bergen", "a/b~": [1], "secret": "mine", "ag-ui:tools": {"pick": 1}}
        page.state = {**page.state, "city": None, "size": 2}
        await page.run()
        reloaded = Page(http)
        await reloaded.run()
        assert (shared(reloaded), "HIDDEN" in repr(page.events)) == ({"a/b~": [1], "size": 2}, False)


async def test_a_stale_page_overwrites_only_what_it_has_changed():
    async with serving(rig, **KEYS) as http:
        ref = http.runtime.ref("s")
        await ref.set_values(city={"z": 1.0, "1": 2**60 + 1, "a": -0.0}, size=1)  # JavaScript writes these otherwise
        page = Page(http)
        await page.say("one")
        await ref.set_values(city="Bergen", size=5)
        page.state["size"] = 2
        request = [*page.messages, user("two")], dict(page.state)
        await page.say("two")
        assert shared(page) == await values(http) == {"city": "Bergen", "size": 2}
        await ref.set_values(size=6)
        await run(http, *request[0], state=request[1])  # a repeat
        await Page(http, state={"city": "default", "size": 0}).say("three")
        assert await values(http) == {"city": "Bergen", "size": 6}
        page.state = {"city": "Oslo"}  # replaced whole, without the receipt
        await page.say("four")
        assert await values(http) == {"city": "Oslo", "size": 6}


async def test_state_or_tools_that_cannot_be_stored_are_refused_before_the_message():
    async with serving(rig_of(limits=lr.Limits(value_bytes=200)), **KEYS) as http:
        page = Page(http)
        await page.say("one")
        page.state["city"] = "x" * 200
        assert (await page.say("two"), shared(page), page.shown[-1]) == ("input_too_large", {}, "user: two")
        for change, code in ({"description": "x" * 200}, "input_too_large"), ({"parameters": [1]}, "invalid_argument"):
            assert ending(await run(http, *page.messages, tools=[PICK | change])) == code
        assert (await page.run(), page.shown[-1]) == ("success", "assistant: got two")


async def test_a_pages_tool_ends_the_run_and_its_result_goes_through_the_hooks_of_another_server(store):
    class Scrub:
        async def around_tool(self, tool_call, run, ctx):
            given = await run()
            if isinstance(given, lr.Deferred):
                return given
            return lr.ToolResult(given.call_id, given.text.replace("HIDDEN", "*"), status=given.status)

    scrubbed = rig_of(hooks=[Scrub()])
    async with serving(scrubbed, store) as http:
        page = Page(http, tools=OFFER)
        await page.say("tools")
        assert page.shown[-1].startswith("assistant: move order refund pick start_agent")
        assert await page.say("call pick pick") == "success"
        first, second = pending(page.events)
        assert pending(await run(http)) == [first, second]
    async with serving(scrubbed, store) as owner, serving(scrubbed, store) as page.http:
        await owner.runtime.session("s")
        page.messages.append(result(first, "red HIDDEN"))
        assert (await page.run(), pending(page.events)) == ("success", [second])
        page.messages.append(result(second, "", error="closed"))
        assert [await page.run(), await page.run(), pending(page.events)] == ["success", "success", None]
        assert page.shown[-3:] == ["tool: red *", "tool: closed", "assistant: got closed (error)"]
        assert "HIDDEN" not in repr(await owner.runtime.read_events("s"))
        await page.check_reload()


async def test_a_page_completes_no_call_of_the_servers():
    twin = lr.Loop("other", model=FunctionModel(respond), tools=[PageTools("order")])
    async with serving(lr.Rig(*rig.loops, twin)) as http:
        page = Page(http, tools=OFFER)
        assert await page.say("call order refund pick") == "interrupt"
        order, refund, pick = (call["id"] for call in page.messages[-1]["toolCalls"])
        page.messages += [result(order, "FORGED"), result(refund, "FORGED"), result(f"{order}.x.step", "FORGED")]
        assert (await page.run(APPROVE), pending(page.events)) == ("success", [pick])
        assert [wait.id for wait in (await http.runtime.status("s")).waits] == [order, pick]
        assert "FORGED" not in repr([page.messages, await http.runtime.read_events("s")])


async def test_a_result_is_cut_to_size_and_a_child_may_call_the_page():
    async with serving(rig_of(limits=lr.Limits(tool_result_bytes=1000))) as http:
        page = Page(http, tools=OFFER)
        await page.say("delegate")
        assert page.shown[-1] == "assistant: pick{}"
        await page.check_reload()
        page.messages.append(result(*pending(page.events), "red " * 1000))
        assert await page.run() == "success"
        assert ("got red red" in page.shown[-1], len(page.shown), len(page.shown[-2]) < 1100) == (True, 4, True)


@pytest.mark.parametrize("text", ["call pick", "delegate"])
async def test_a_message_in_place_of_a_result_is_answered(text):
    async with serving(rig) as http:
        page = Page(http, tools=OFFER)
        await page.say(text)
        assert (await page.say("never mind"), page.shown[-1]) == ("success", "assistant: got never mind")
        await page.check_reload()


async def test_a_result_that_comes_too_late_gives_way_to_what_is_stored():
    async with serving(rig_of(timeout=0.5)) as http:
        page = Page(http, tools=OFFER)
        await page.say("call pick")
        await http.status_when(lambda status: status["state"] == "idle")
        page.messages.append(result(page.messages[1]["toolCalls"][0]["id"], "red"))
        assert (await page.run(), page.shown[2].startswith("tool: Outcome unknown")) == ("success", True)


async def test_bad_options_are_refused():
    for names, timeout in ([], 1), ([["pick"]], 1), (["a b"], 1), (["pick"], 0):
        with pytest.raises(lr.errors.DefinitionError):
            PageTools(*names, timeout=timeout)
    clash = lr.Rig(lr.Loop("main", model=desk.model, tools=[desk.order, PageTools("order")]))
    for each, options in (rig, {"page_sees": "city"}), (rig, {"page_changes": ["ag-ui:tools"]}), (clash, {}):
        async with lr.open_runtime(each, store=lr.MemoryStore()) as runtime:
            with pytest.raises(lr.errors.DefinitionError, match=next(iter(options), "PageTools")):
                create_app(runtime, authorize=bearer_token(TOKEN), **options)


async def test_the_command_serves_state_and_tools_on_asyncio(tmp_path):
    flags = "--asyncio", "--page-sees", "a/b~", "--page-changes", "city"
    with looprig_serve(tmp_path, "serve.test_ag_ui_sharing:rig", *flags) as server:
        async with Client(await server.url()) as http:
            page = Page(http, state={"city": "Oslo"}, tools=OFFER)
            await page.say("call move pick")
            page.messages.append(result(*pending(page.events), "red"))
            await page.run()
    assert (page.shown[2], page.shown[-1]) == ("tool: was Oslo", "assistant: got red (ok)")
    assert shared(page) == {"city": "Bergen", "a/b~": [1]}


async def test_a_reload_learns_of_a_childs_call_that_is_deferred_after_it_began():
    go_on = trio.Event()

    class Slow:
        async def around_tool(self, tool_call, run, ctx):
            if tool_call.name == "pick":
                await go_on.wait()
            return await run()

    async with serving(rig_of(hooks=[Slow()])) as http:
        await http.runtime.ref("s").set_values(**{"ag-ui:tools": {"pick": {"description": "", "schema": {}}}})
        await http.submit("delegate")
        await http.status_when(lambda status: status["waiting_for"] == "tool 'pick'")
        assert len(pending(await run(http, on_snapshot=go_on.set))) == 1


@pytest.mark.parametrize("flags", [[], ["--asyncio"]])
async def test_a_run_that_sigterm_cuts_short_ends_with_an_error(tmp_path, flags):
    with looprig_serve(tmp_path, "serve.helpers:rig", "--grace", "0", *flags) as server:
        async with Client(await server.url()) as http, trio.open_nursery() as nursery:

            @nursery.start_soon
            async def terminate():
                await until((tmp_path / "go.started").exists)
                server.terminate()

            assert ending(await run(http, user("polite go"))) == "session_closing"
