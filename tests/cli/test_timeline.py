import os
import re
import shutil
import time
from contextlib import ExitStack, suppress

import pytest
import trio
import trio.testing
from playwright.sync_api import expect

import looprig_trio as lr
from cli import release, rigs
from cli.browser import FIREFOX, chromium, firefox
from durable.kit import DAY, agent, flow, ref_to
from looprig_trio.testing import FunctionModel
from support import Script, call, running, until

RED = "rgb(214, 41, 62)"
expect.set_options(timeout=30_000)


def need(program, name):
    if program is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not on PATH")


@pytest.fixture
def open_page(looprig, tmp_path):
    """Draws a session and opens its page, which must make no request and raise no error."""
    need(shutil.which("chromium"), "chromium")
    html, noticed = tmp_path / "page.html", []

    def open_page(store, id="s"):
        # Playwright keeps an event loop running in this thread, so it starts once Trio is done.
        assert looprig("timeline", id, "--store", store, "-o", html).status == 0
        page = stack.enter_context(chromium()).new_page(viewport={"width": 1800, "height": 900})
        for kind in "pageerror", "console", "dialog":
            page.on(kind, lambda what: noticed.append(what))
        page.on("request", lambda request: request.url == html.as_uri() or noticed.append(request))
        page.goto(html.as_uri())
        return page

    with ExitStack() as stack:
        yield open_page
    assert not noticed


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    release.record(store := tmp_path_factory.mktemp("release") / "s.db", pace=0.2)
    return store


def test_a_crash_a_gate_and_a_wedged_teardown(open_page, released):
    page = open_page(released, release.SESSION)
    names = sorted(page.locator("#names b").all_inner_texts())
    assert names == ["background lane", "blocking lane", "lead", "reviewer", "session", "tester"]
    for selector, count in [(".crash", 1), (".life", 2), (".gate", 1), (".hustle", 2), (".teardown.bad", 1)]:
        expect(page.locator(f".bar{selector}")).to_have_count(count)
    expect(page.locator(".bar.tool[title^='run_tests · cut off by a crash']")).to_have_count(1)
    expect(page.locator(".bar.tool.bad[title^='upload · left running']")).to_have_count(1)

    wedged = page.locator(".phase.bad")
    expect(wedged.locator("code")).to_have_text("loop_drain")
    expect(wedged).to_contain_text("waiting for tool 'upload'")
    expect(wedged.locator(".job")).to_contain_text("tool 'upload' still running after")
    expect(wedged.locator(".took")).to_have_css("background-color", RED)
    drain, later = wedged.locator(".took").bounding_box(), page.locator(".phase .took").last.bounding_box()
    assert later["x"] >= drain["x"] + drain["width"] - 1
    resources = page.locator(".phase", has_text="session_resources")
    expect(wedged.locator(".deadline")).to_have_text("of 300 ms")
    expect(resources.locator(".deadline")).to_have_text("of 3.5 s")
    expect(resources.locator(".job")).to_contain_text("resource 'registry' ended after")
    short, long = (step.locator(".allowed").bounding_box() for step in (wedged, resources))
    assert short["width"] / long["width"] == pytest.approx(0.3 / 3.5, rel=0.02)
    assert (short["x"], long["x"]) == (drain["x"], later["x"])
    assert drain["width"] >= short["width"] - 1
    expect(page.locator(".phase", has_text="latch").locator(".allowed")).to_have_count(0)

    page.click(".bar.gate")
    for words in "approved", "on-call", '{"version": "2.4.0"}':
        expect(page.locator("#details")).to_contain_text(words)
    page.locator(".bar.model").first.click()
    expect(page.locator("#details")).to_contain_text("1,820 in, 152 out")
    page.click("#next-failure")
    expect(page.locator("#details")).to_contain_text("no SessionStopped")

    page.fill("#find", "straggler")
    page.press("#find", "Enter")
    expect(page.locator("#details h2")).to_contain_text("upload")

    follow_links(page)

    for width, height in (800, 600), (390, 800):
        page.set_viewport_size({"width": width, "height": height})
        for panel in "#scroller", "#teardown":  # the page hears of its new size only with the next frame
            fits = "panel => panel.scrollHeight <= panel.clientHeight"
            page.wait_for_function(fits, arg=page.locator(panel).element_handle())
        assert page.locator("#teardown h2").bounding_box()["height"] < 30
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.click("#next-failure")
        expect(page.locator("#details h2")).to_be_in_viewport(ratio=1)
        expect(page.locator(".bar.selected")).to_be_in_viewport()
    page.click("#details >> text=read from here")
    expect(page.locator(".entry.selected").first).to_be_in_viewport()


def follow_links(page):
    """From the transcript to a call, to the child that it started, and back."""
    details = page.locator("#details")
    page.locator(".entry", has_text='{"agent": "reviewer"').locator("button").click()
    expect(page.locator(".bar.selected")).to_have_attribute("title", re.compile("^start_agent"))
    expect(details).to_contain_text("7,380 in, 427 out")  # two replies and a hustle
    details.get_by_role("button", name="turn in reviewer").click()
    expect(page.locator(".entry.selected")).to_contain_text("task from lead")
    expect(page.locator("#transcript")).to_contain_text("14 files changed")
    details.get_by_role("button", name="start_agent").click()
    expect(page.locator(".entry.selected")).to_have_count(2)
    expect(page.locator("#transcript")).not_to_contain_text("14 files changed")


def test_in_firefox(looprig, released, tmp_path):
    need(FIREFOX, "firefox")
    html = tmp_path / "page.html"
    assert looprig("timeline", release.SESSION, "--store", released, "-o", html).status == 0
    with firefox(tmp_path / "profile") as browser:
        browser.send("Navigate", url=html.as_uri())
        assert "waiting for tool 'upload'" in browser.text(".phase.bad")
        browser.click(".bar.gate")
        assert "on-call" in browser.text("#details")
        assert "allow upload?" in browser.text(".entry.selected")
        browser.click("//article[contains(., 'Review the changes')]//button")
        browser.click("//section[@id='details']//button[contains(., 'turn in reviewer')]")
        assert "14 files changed" in browser.text("#transcript")
        browser.send("ElementSendKeys", id=browser.find("#find"), text="412 passed\ue007")  # then Enter
        assert browser.text(".bar.tool.selected") == "run_tests · cut off by a crash, then ok"


# The worst contrast of any text, as WCAG defines it, with what is painted behind it.
WORST_CONTRAST = """() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const light = (colours) => {
    for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((value) => ((value / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) => (node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : []);
  const worded = [...document.querySelectorAll("body *")].filter(
    (node) => node.checkVisibility() && [...node.childNodes].some((child) => child.data?.trim()));
  return Math.min(...worded.map((node) => {
    const ratio = light(behind(node)) / light([getComputedStyle(node).color]);
    return Math.max(ratio, 1 / ratio);
  }));
}"""


def test_all_text_has_contrast(open_page, released):
    page = open_page(released, release.SESSION)
    page.click(".bar.teardown")
    for scheme in "light", "dark":
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(WORST_CONTRAST) >= 4.5


def test_text_stays_text(open_page, converse, tmp_path):
    id = "</title></script><b id=injected>"
    converse(store := tmp_path / "s.db", id, "hostile", rigs.HOSTILE, "fail")
    page = open_page(store, id)
    expect(page.locator("h1")).to_have_text(id)
    page.fill("#find", "onerror")
    page.press("#find", "Enter")
    expect(page.locator("#details")).to_contain_text("</script><img src=x onerror=alert(1)><!--<script>$data")
    assert page.locator("img, #injected").count() == 0
    shown = page.evaluate(
        "[...document.querySelectorAll('body > :not(script), [title]')].map(e => e.textContent + e.title)"
    )
    assert r"\u{202e}" in "".join(shown)
    assert "".join(shown).replace("\n", "").isprintable()
    page.fill("#find", "provider is down")
    page.press("#find", "Enter")
    expect(page.locator("#matches")).to_contain_text("of 2")  # the turn, and the model call that left no record


def test_a_session_with_nothing_in_it(open_page, converse, database):
    converse(database, "s")
    page = open_page(database)
    expect(page.locator("#names b")).to_have_text(["session", "main"])
    expect(page.locator("#stops")).to_contain_text("clean")


@pytest.mark.parametrize(("killed", "status"), [(False, "running"), (True, "cut off by a crash")])
def test_a_life_with_no_end(open_page, spawn, tmp_path, killed, status):
    chat = spawn("chat", "rigs:rig", "--store", tmp_path / "s.db", "--session", "s")
    chat.type(b"freeze\n")
    chat.expect("frozen")
    if killed:
        chat.kill()
        chat.wait()
    page = open_page(tmp_path / "s.db")
    expect(page.locator(f".bar.model[title^='model · {status}']")).to_have_count(1)
    expect(page.locator(".bar.crash")).to_have_count(int(killed))
    expect(page.locator("#waterfall")).to_contain_text("no teardown")
    expect(page.locator("#subtitle")).to_contain_text("dead since its last event" if killed else "running at its last")


def test_a_call_cut_off_by_a_crash_is_red_and_found(open_page, spawn, converse, tmp_path):
    chat = spawn("chat", "rigs:rig", "--store", store := tmp_path / "s.db", "--session", "s")
    chat.type(b"hang\n")
    chat.expect("hanging")
    chat.kill()
    chat.wait()
    dead = tmp_path / "dead.html"
    assert spawn("timeline", "s", "--store", store, "-o", dead).finish().status == 0
    converse(store, "s", "hello")
    page = open_page(store)
    for words in "unknown tool call", "failed tool call":
        page.fill("#find", words)
        page.press("#find", "Enter")
        expect(page.locator("#matches")).to_have_text("1 of 1")
        expect(page.locator("#details")).to_contain_text("unknown, cut off by a crash")
    page.fill("#find", "#1")
    page.press("#find", "Enter")
    expect(page.locator("#matches")).to_have_text("1 of 1")
    assert page.locator(".bar.crash").evaluate("bar => +getComputedStyle(bar).zIndex") > 1  # a thin bar's

    page = page.context.browser.new_page()
    page.goto(dead.as_uri())
    expect(page.locator(".bar.tool.bad[title^='hang · cut off by a crash']")).to_have_count(1)


def test_a_fork_names_its_source(open_page, converse, tmp_path):
    async def fork():
        async with lr.open_runtime(rigs.rig, store=store) as runtime:
            await runtime.fork("first", id="s")

    converse(store := tmp_path / "s.db", "first", "hello")
    trio.run(fork)
    expect(open_page(store).locator("#subtitle")).to_contain_text("a fork of first · its history cost 15 tokens")


async def long_session(store):
    """Over 10,000 events, one failed call, one failed turn, and a day's pause after every hundred turns."""

    @lr.tool
    async def look(turn: str) -> str:
        await trio.sleep(0.2)
        if turn == "777":
            raise lr.ToolError("the needle")
        return "hay"

    async def respond(request):
        await trio.sleep(0.5)
        last = request.messages[-1]
        if last.role == "tool" and request.messages[-5].text == "919":
            raise lr.errors.ModelError("the provider is down")
        calls = [lr.ToolCall("look", {"turn": last.text + "+" * n}) for n in range(3)]
        return lr.ModelResponse(calls if last.role == "user" else "done", usage=lr.Usage(100, 10))

    rig = lr.Rig(lr.Loop("main", model=FunctionModel(respond), tools=[look]))
    async with lr.open_runtime(rig, store=store, lease_ttl=10**8) as runtime:
        session = await runtime.session("s")
        for turn in range(1, 920):
            with suppress(lr.errors.TurnFailedError):
                await session.ask(str(turn))
            await trio.sleep(0 if turn % 100 else 86400)


def test_ten_thousand_events(open_page, monkeypatch):
    store = lr.MemoryStore()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1.8e9)
        trio.run(long_session, store, clock=trio.testing.MockClock(autojump_threshold=0))
    monkeypatch.setattr("looprig_trio.stores._open._resolve", lambda *_: store)  # a file would sync 4,000 times
    page = open_page("in memory")
    expect(page.locator("#subtitle")).to_contain_text("10,112 events")
    assert page.locator(".bar").count() < 1500
    expect(page.locator("#axis .fold")).to_have_count(9)
    expect(page.locator("#axis .tick").nth(1)).to_have_text("1d 0:02:00")  # where the first fold ends
    expect(page.locator(".bar.tool.bad")).to_have_count(1)
    expect(page.locator(".bar.turn.bad")).to_have_count(1)

    page.click("#next-failure")
    expect(page.locator("#details")).to_contain_text("the needle")
    needle = page.locator(".bar.selected:not(.thin)")
    needle.dblclick()
    expect(needle).to_have_text("look · error")
    page.wait_for_function("() => document.querySelector('.bar.selected').offsetWidth > 400")
    before = needle.evaluate("bar => bar.offsetLeft")
    box = needle.bounding_box()
    page.mouse.move(box["x"] + 200, box["y"] + 5)
    page.mouse.down()
    page.mouse.move(box["x"] + 100, box["y"] + 5, steps=4)
    page.mouse.up()
    page.wait_for_function(
        "x => Math.abs(document.querySelector('.bar.selected').offsetLeft - x) < 2", arg=before - 100
    )
    page.keyboard.down("Control")
    page.mouse.wheel(0, 100)
    page.keyboard.up("Control")
    page.wait_for_function("() => document.querySelector('.bar.selected').offsetWidth < 400")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#details")).not_to_contain_text("the needle")

    for words in "failed turn", "TurnFailed", "model_error":
        page.fill("#find", words)
        page.press("#find", "Enter")
        expect(page.locator("#details h2")).to_contain_text("turn919")
        expect(page.locator(".entry.selected.bad")).to_be_in_viewport()
        page.locator(".entry button").first.click()

    page.click("#fit")
    page.uncheck("#fold")
    expect(page.locator("#axis .fold")).to_have_count(0)
    expect(page.locator("#axis")).to_contain_text("8d 0:00:00")


MARKUP = "</script><img src=x onerror=alert(1)>"


async def long_workflow(store):
    async def refuse():
        raise lr.ToolError(MARKUP)

    async def claim(input, ctx):
        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(ctx.ask, f"photo-{number}", "agent", f"Check photo {number}.")
        for number in range(1000):
            await ctx.step(f"row-{number}", trio.sleep, 0.1)
        await ctx.set_values(stage=MARKUP)
        await ctx.sleep("patience", DAY)
        await ctx.step(MARKUP, refuse)

    async with ref_to(flow(claim, agent(lambda request: f"Done: {request.messages[0].text}")), store) as ref:
        with suppress(lr.errors.TurnFailedError):
            await ref.ask("go")


def test_a_workflow(open_page, monkeypatch):
    store = lr.MemoryStore()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1.8e9)
        trio.run(long_workflow, store, clock=trio.testing.MockClock(autojump_threshold=0))
    monkeypatch.setattr("looprig_trio.stores._open._resolve", lambda *_: store)
    page = open_page("in memory")
    details = page.locator("#details")
    expect(page.locator("#totals div", has_text="steps").locator("dd")).to_have_text("1,001")
    expect(page.locator(".bar.sleep")).to_have_text("sleep patience")
    expect(page.locator(".bar.queued")).to_have_count(0)
    assert page.locator(".bar").count() < 500

    page.fill("#find", "failed step")
    page.press("#find", "Enter")
    expect(details.locator("h2 bdi")).to_have_text(MARKUP)
    expect(details.locator("pre")).to_have_text(MARKUP)
    assert page.locator("img").count() == 0

    page.fill("#find", "ask photo-19")
    page.press("#find", "Enter")
    expect(details).to_contain_text("Done: Check photo 19.")
    details.get_by_role("button", name="turn in agent").click()
    expect(page.locator(".entry.selected")).to_contain_text("task from flow")


LONG = "reconcile_the_ledgers_of_every_subsidiary_before_the_audit"
NEEDLE = "a (Needle)"
PHONE = {"width": 390, "height": 700}


async def crowded_session(store):
    """Long names, siblings, parallel gates, long texts with a needle at the end, failures far apart, and two days."""

    @lr.tool(name=LONG, approval=True)
    async def reconcile(ledger: str) -> str:
        await trio.sleep(1)
        return "hay\n" * 200 + NEEDLE if ledger == "north" else "none"

    async def check(request):
        await trio.sleep(1)
        if request.messages[0].text[-1] in "07":
            raise lr.errors.ModelError("down")
        return lr.ModelResponse(
            "fine", usage=lr.Usage(900, 40), model="gpt-4o" if request.messages[0].text[-1] < "6" else LONG
        )

    children = [call("start_agent", agent=LONG, task=f"Check ledger {number}") for number in range(8)]
    model = Script(children, [call(LONG, ledger="north"), call(LONG, ledger="south")], "straw\n" * 200 + NEEDLE)
    rig = lr.Rig(lr.Loop("main", model=model, tools=[reconcile], delegates=[LONG]), agent(check, LONG))
    async with running(rig, store, lease_ttl=10**8) as session:
        await session.submit("Close the books of the year, and tell me what does not add up. " * 3)
        await until(lambda: len(session.gates()) == 2)
        for gate in session.gates():
            await session.answer(gate.id, "approve", by=LONG * 2)
        await session.submit("And tomorrow?", delay=DAY)
        await trio.sleep(DAY + 1)


@pytest.fixture
def crowded(open_page, monkeypatch):
    store = lr.MemoryStore()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1.8e9)
        trio.run(crowded_session, store, clock=trio.testing.MockClock(autojump_threshold=0))
    monkeypatch.setattr("looprig_trio.stores._open._resolve", lambda *_: store)
    return open_page("in memory")


def find(page, words):
    page.fill("#find", words)
    page.press("#find", "Enter")


def is_on_top(locator):
    """Whether a click at its middle would reach it."""
    return locator.evaluate("""node => {
      const { x, y, width, height } = node.getBoundingClientRect();
      return node.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }""")


def test_the_transcript_shows_days_and_delays(crowded):
    expect(crowded.locator("#transcript .day")).to_have_text(["2027-01-15 UTC", "2027-01-16 UTC"])
    delayed = crowded.locator(".day + .entry", has_text="And tomorrow?")
    expect(delayed).to_contain_text("Submitted 2027-01-15 08:00:01 UTC, due 2027-01-16 08:00:01 UTC")
    expect(delayed.locator("button")).to_have_text("Jan 16 08:00:01")


def test_money_is_shown(crowded):
    expect(crowded.locator("#totals div", has_text="at list prices")).to_contain_text(
        re.compile(r"\$0\.\d+ \+ unpriced")
    )
    find(crowded, "900 in")
    expect(crowded.locator("#details")).to_contain_text(re.compile(r"900 in, 40 out, \$0\.\d+"))


def test_siblings_are_told_apart_at_any_width(crowded):
    assert len(set(crowded.locator("#whose option").all_inner_texts())) == 10
    for size in crowded.viewport_size, PHONE:
        crowded.set_viewport_size(size)
        crowded.wait_for_timeout(200)  # for the redraw
        for number in 1, 2:
            name = crowded.locator("#names .name", has_text="Check ledger").nth(number - 1)
            expect(name.locator(".number")).to_have_text(str(number))
            expect(name.locator(".number")).to_be_in_viewport(ratio=1)
            expect(name.locator(".task")).to_be_in_viewport()


def test_find_marks_its_match_and_scrolls_to_it(crowded):
    for count in "1 of 2", "2 of 2":  # in a result, which scrolls by itself, and in a reply
        find(crowded, "A (needle")
        expect(crowded.locator("#matches")).to_have_text(count)
        for panel in "#transcript", "#details":
            expect(crowded.locator(f"{panel} mark")).to_have_text("a (Needle")
            expect(crowded.locator(f"{panel} mark")).to_be_in_viewport(ratio=0.9)
    find(crowded, "ToolCallStarted")
    expect(crowded.locator("mark")).to_have_text("ToolCallStarted")
    expect(crowded.locator("mark")).to_be_in_viewport()
    find(crowded, "no such thing")
    expect(crowded.locator("mark")).to_have_count(0)

    crowded.set_viewport_size(PHONE)
    find(crowded, NEEDLE)
    assert is_on_top(crowded.locator("#details mark"))
    assert is_on_top(crowded.locator("#close"))
    crowded.click("#details >> text=read from here")
    assert is_on_top(crowded.locator("#transcript mark"))
    crowded.fill("#find", "")
    expect(crowded.locator("mark")).to_have_count(0)


@pytest.mark.parametrize("selector", ["#next-failure", "#totals .link"])
def test_a_button_that_steps_through_failures_stays_under_the_pointer(crowded, selector):
    for width, height in (1800, 900), (1440, 860), (1280, 720), (1000, 700), (844, 390), (390, 700), (320, 640):
        crowded.set_viewport_size({"width": width, "height": height})
        crowded.reload()
        button = crowded.locator(selector)
        before = button.bounding_box()
        for count in range(1, 3 if "totals" in selector else 7):
            crowded.mouse.click(before["x"] + before["width"] / 2, before["y"] + before["height"] / 2)
            expect(crowded.locator("#matches")).to_contain_text(f"{count} of")
            assert button.bounding_box() == before, width
            expect(crowded.locator(".bar.selected")).to_be_in_viewport()
            assert (
                crowded.locator(".bar.selected").bounding_box()["y"] < crowded.locator("#details").bounding_box()["y"]
            )


def test_long_names_fit_a_phone(crowded):
    crowded.set_viewport_size(PHONE)
    sizes = set()
    for _ in range(45):  # every bar
        crowded.keyboard.press("ArrowRight")
        box = crowded.locator("#close").bounding_box()
        sizes.add((round(box["width"]), round(box["height"])))
        for panel in "html", "#details", "#transcript", "#teardown":
            assert crowded.locator(panel).evaluate("panel => panel.scrollWidth <= panel.clientWidth"), panel
    assert len(sizes) == 1
