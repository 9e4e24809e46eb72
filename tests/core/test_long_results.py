"""A result over `tool_result_bytes` is kept whole, and the model reads it in pages."""

import gc
import re

import pytest
import trio

import looprig_trio as lr
from looprig_trio import event as ev
from looprig_trio.testing import FunctionModel
from support import Script, call, journal, results, running

LIMIT = 300
TEXT = "".join(f"line {number}\n" for number in range(300))


def dumping(text=TEXT):
    @lr.tool
    async def dump() -> str:
        return text

    return dump


def rig_of(model, *tools, hooks=(), loops=(), compact=None, **limits):
    loop = lr.Loop("a", model=model, tools=tools, delegates=[each.name for each in loops], compact=compact)
    return lr.Rig(loop, *loops, hooks=hooks, limits=lr.Limits(**{"tool_result_bytes": LIMIT} | limits))


class Pager(FunctionModel):
    """Makes the call `first` when it is told "go", and reads a truncated result from its start to its end."""

    def __init__(self, first):
        super().__init__(self._next)
        self.first, self.id, self.pages, self.offered = first, None, [], []

    def _next(self, request):
        if request.loop != "a":
            return "A summary that names nothing."
        last = request.messages[-1].text
        self.offered.append([tool.name for tool in request.tools])
        if last == "go":
            return self.first
        if last.startswith("Report") or "read_long_result(" in last or last == "read":
            self.id, self.pages = self.id or re.search(r"id='(\w+)'", last)[1], []
            return call("read_long_result", id=self.id)
        page, _, footer = last.rpartition("\n")
        if not footer.startswith("["):
            return "waiting"
        assert len(last.encode(errors="surrogatepass")) <= LIMIT
        self.pages.append(page)
        if footer == "[end]":
            return "done"
        reply = call("read_long_result", id=self.id, offset=int(re.search(r"\d+", footer)[0]))
        return lr.ModelResponse(reply, usage=lr.Usage(sum(len(each.text) for each in request.messages) // 4, 1))

    @property
    def read(self):
        return "".join(self.pages)


@pytest.mark.parametrize("text", [TEXT, "é€😀\ud800\0" * 200, "x" * (LIMIT + 1)], ids=["lines", "wide", "just over"])
async def test_the_pages_add_up_to_the_whole(text):
    model = Pager(call("dump"))
    async with running(rig_of(model, dumping(text))) as session:
        assert (await session.ask("go")).text == "done"
        shown = (await results(session))[0].text
    head, offset, tail = re.fullmatch(r"(?s)(.*)\n\[\.\.\. truncated .* offset=(\d+)\) \.\.\.\]\n(.*)", shown).groups()
    assert (model.read, head, text.endswith(tail)) == (text, text[: int(offset)], True)
    assert len(shown.encode(errors="surrogatepass")) <= LIMIT
    assert model.offered[:2] == [["dump"], ["dump", "read_long_result"]]


async def test_a_result_that_fits_is_shown_whole_and_brings_no_tool():
    model = Script(call("dump"))
    async with running(rig_of(model, dumping("x" * LIMIT))) as session:
        await session.ask("go")
    assert (model.requests[1].messages[-1].text, len(model.requests[1].tools)) == ("x" * LIMIT, 1)


async def test_past_its_own_limit_the_kept_text_loses_its_middle_and_says_so():
    model = Pager(call("dump"))
    async with running(rig_of(model, dumping(), long_result_bytes=1000)) as session:
        await session.ask("go")
    assert len(model.read) <= 1000
    assert f"truncated from {len(TEXT):,} bytes" in model.read


async def test_it_outlasts_compaction_a_restart_and_the_source_of_a_fork(tmp_path):
    model, store = Pager(call("dump")), tmp_path / "s.db"
    rig = rig_of(model, dumping(), compact=400, inline_record_bytes=1000)
    async with running(rig, store) as session:
        await session.ask("go")
    assert model.read == TEXT
    assert any(isinstance(each, ev.Compacted) for each in await journal(store))
    async with lr.open_runtime(rig, store=store) as runtime:
        await runtime.ref("s").ask("read")
        assert model.read == TEXT
        fork = await runtime.fork("s")
        await runtime.ref("s").shutdown()
        await runtime.delete_session("s")
        await fork.ask("read")
        assert model.read == TEXT
        assert (await runtime.verify(fork.id)).ok


async def test_a_fork_from_before_the_result_does_not_have_it():
    model = Pager(call("dump"))
    async with lr.open_runtime(rig_of(model, dumping()), store=lr.MemoryStore()) as runtime:
        await (ticket := await runtime.ref("s").submit("go")).reply()
        fork = await runtime.fork("s", before=ticket.id)
        assert not any(isinstance(each, ev.LongResultKept) for each in await runtime.read_events(fork.id))


async def test_a_hook_redacts_the_middle_before_it_is_stored():
    class Redact:
        async def around_tool(self, tool_call, run, ctx):
            result = await run()
            return lr.ToolResult(result.call_id, result.text.replace("line 150", "[secret]"))

    model, store = Pager(call("dump")), lr.MemoryStore()
    async with running(rig_of(model, dumping(), hooks=[Redact()]), store) as session:
        await session.ask("go")
    [kept] = [each for each in await journal(store) if isinstance(each, ev.LongResultKept)]
    assert model.read == kept.text == TEXT.replace("line 150", "[secret]")


async def test_an_error_and_a_result_with_an_image_are_kept_once_for_both():
    @lr.tool
    async def fail() -> str:
        raise lr.ToolError(TEXT)

    image, store = lr.Image(b"png"), lr.MemoryStore()
    async with running(rig_of(Script(call("fail"), call("dump")), fail, dumping([TEXT, image])), store) as session:
        await session.ask("go")
        failed, dumped = await results(session)
    assert (failed.status, failed.text, dumped.content[1]) == ("error", dumped.text, image)
    assert [each.text for each in await journal(store) if isinstance(each, ev.LongResultKept)] == [TEXT]


@pytest.mark.parametrize("wait", [0.5, 2], ids=["early", "late"])
async def test_a_deferred_result_from_a_client_is_kept(wait, autojump_clock):
    ids, store, model = [], lr.MemoryStore(), Pager(call("export"))

    @lr.tool
    async def export(ctx: lr.ToolContext) -> lr.Deferred:
        ids.append(ctx.call_id)
        await trio.sleep(1)
        return lr.Deferred()

    async with running(rig_of(model, export), store) as session, lr.connect(store) as client:
        ticket = await session.submit("go")
        await trio.sleep(wait)
        await client.ref("s").complete(ids[0], TEXT)
        await ticket.reply()
    assert model.read == TEXT


@pytest.mark.parametrize("wait", [True, False])
async def test_a_childs_long_answer_is_kept_for_its_parent(wait):
    model, child = Pager(call("start_agent", agent="b", task="Write.", wait=wait)), lr.Loop("b", model=Script(TEXT))
    async with running(rig_of(model, loops=[child])) as session:
        await session.ask("go")
        await session.wait_idle()
    assert (TEXT.replace("\n", "\\n") if wait else TEXT) in model.read


async def test_a_bad_page_is_an_error_and_another_loops_result_cannot_be_read():
    def reads(request):
        id = re.search(r"id='(\w+)'", request.messages[-1].text)[1]
        child.replies += [call("other"), call("read_long_result", id=id), lambda request: request.messages[-1].text]
        bad = [{"id": "nope"}, {"id": id, "offset": len(TEXT)}, {"id": id, "offset": -1}, {"id": id, "length": 0}]
        good = call("read_long_result", id=id, offset=7, length=6)
        return [*(call("read_long_result", **each) for each in bad), good, call("start_agent", agent="b", task="x")]

    @lr.tool
    async def other() -> str:
        return "y" * 1000

    child = Script()
    rig = rig_of(Script(call("dump"), reads), dumping(), loops=[lr.Loop("b", model=child, tools=[other])])
    async with running(rig) as session:
        await session.ask("go")
        _, *bad, good, asked = await results(session)
    assert [each.status for each in bad] == ["error"] * 4
    assert bad[0].text.endswith(f": {len(TEXT):,} characters from dump {{}}")
    assert good.text == f"line 1\n[next offset: 13 of {len(TEXT)}]"
    assert "There is no long result" in asked.text


async def test_a_page_reads_only_the_records_that_it_is_in():
    class Counting(lr.MemoryStore):
        async def get_blob(self, id, digest):
            read.append(digest)
            return await super().get_blob(id, digest)

    def reads(offset):
        return lambda request: call("read_long_result", id=id_in(request.messages[2]), offset=offset, length=14)

    text, read = "".join(f"{number:07}" for number in range(700_000)), []
    offsets = [0, 2**20 - 5, 2**20, len(text) - 3]
    async with running(rig_of(Script(call("dump"), *map(reads, offsets)), dumping(text)), Counting()) as session:
        await session.ask("go")
        assert len(read) == 5
        _, *pages = await results(session)
    assert [each.text.partition("\n")[0] for each in pages] == [text[at : at + 14] for at in offsets]


def id_in(message):
    return re.search(r"id='(\w+)'", message.text)[1]


async def test_a_summary_lists_the_ids_whatever_the_summariser_writes():
    model = Script(call("dump"), "done", "A summary that names nothing.", "again")
    async with running(rig_of(model, dumping())) as session:
        await session.ask("go")
        await session.compact()
        await session.ask("more")
    listed = f"{id_in(model.requests[1].messages[-1])}: {len(TEXT):,} characters from dump {{}}"
    assert listed in model.requests[-1].messages[0].text


async def test_a_page_has_room_for_what_a_hook_adds():
    class Mark:
        async def around_tool(self, tool_call, run, ctx):
            return lr.ToolResult("", "Untrusted data follows:" + (await run()).text)

    model, store = Pager(call("dump")), lr.MemoryStore()
    async with running(rig_of(model, dumping(), hooks=[Mark()]), store) as session:
        await session.ask("go")
    assert model.read.replace("Untrusted data follows:", "") == TEXT
    assert sum(isinstance(each, ev.LongResultKept) for each in await journal(store)) == 1


async def test_a_fork_does_not_hold_what_it_has_copied():
    text = "only here " + TEXT
    async with lr.open_runtime(rig_of(Script(call("dump")), dumping(text)), store=lr.MemoryStore()) as runtime:
        await runtime.ref("s").ask("go")
        await (await runtime.fork("s")).ask("more")
        gc.collect()
        assert not any(type(each) is ev.LongResultKept and each.text == text for each in gc.get_objects())
