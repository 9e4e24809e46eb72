"""`looprig console` in Chromium. The tests share a console and a store, and each keeps to a prefix."""

import re

import pytest
from playwright.sync_api import expect

import looprig_trio as lr
from console import shop
from console.conftest import Owner, console, press

HOSTILE = '<img src=x onerror="window.hacked=1"></script>'
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True}


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    return tmp_path_factory.mktemp("console")


@pytest.fixture(scope="module")
def owner(place):
    with Owner.of(shop.rig, place / "shop.db") as owner:
        yield owner


@pytest.fixture(scope="module")
def server(place, owner):
    with console(place) as server:
        yield server


def poll(page):
    """Have the page look now, so that the test need not wait for its next round."""
    page.evaluate("dispatchEvent(new Event('online'))")


def tab_to(page, text):
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent").startswith(text):
            return
    pytest.fail(f"the keyboard cannot reach {text!r}")


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_refused_loading_empty_and_offline(visit, server, owner):
    url, token = server.link.split("#token=")
    page = visit(f"{url}#prefix=states/")
    expect(page.locator("#note")).to_have_text("Refused: the request's credentials are missing or wrong.")
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.locator("#note")).to_have_text("There are no sessions with these filters.")

    held = []
    page.route("**/console/sessions?*", lambda route: held.append(route))
    page.click("#to-waiting")
    expect(page.locator("#note")).to_have_text("Loading…")
    for route in held:
        route.abort()
    page.unroute_all()
    poll(page)
    expect(page.locator("#note")).to_have_text("Nothing waits for a person with these filters.")

    owner.gate("states/1")
    poll(page)
    expect(page.locator("#count-waiting")).to_have_text("1")
    page.context.set_offline(True)
    press(page, "Approve")
    expect(page.locator("article output")).to_have_text("Not sent: the server cannot be reached.")
    expect(page.locator("#alarm")).to_contain_text("Offline: the server cannot be reached. Trying again. What you see")
    page.context.set_offline(False)
    expect(page.locator("#alarm")).to_be_hidden()

    assert "token" not in visit(server.link).url
    assert token not in server.log


def test_the_list_is_live_filtered_and_paged(visit, server, owner):
    for number in range(52):
        owner.tell(f"list/{number}", "set_values", big=2**53 + number, stage="paid" if number == 7 else "new")
    page = visit(f"{server.link}&prefix=list/")
    ids = page.locator("#rows .id")
    expect(ids).to_have_text([f"list/{number}" for number in range(51, 1, -1)])
    ids.nth(3).focus()
    owner.gate("list/48")
    poll(page)
    expect(ids.first).to_have_text("list/48")
    expect(ids.first).to_be_focused()
    expect(page.locator("#rows tr").first).to_contain_text(re.compile(r"needs a person.*refund.*desk\$0\.0350 11K"))
    page.click("#older")
    expect(ids).to_have_text(["list/1", "list/0"])
    page.get_by_label("Values").fill(f"stage=paid, big={2**53 + 7}")
    expect(ids).to_have_text(["list/7"])
    expect(page.locator(".value").first).to_have_text(f"big={2**53 + 7}")
    page.get_by_label("Values").fill("")
    page.get_by_label("Has gates").check()
    expect(ids).to_have_text(["list/48"])


def test_exact_arguments_and_an_edit_by_keyboard(visit, server, owner):
    owner.gate("keys/1", 'refund {"order": 9007199254740993, "note": [1.0, "a\\u202eb\\u200d\\u00a0\\udb40\\udc41é"]}')
    page = visit(f"{server.link}&prefix=keys/")
    tab_to(page, "Waiting")
    page.keyboard.press("Enter")
    shown = (
        '{\n  "order": 9007199254740993,\n  "note": [\n    1.0,\n    "a\\u202eb\\u200d\\u00a0\\udb40\\udc41é"\n  ]\n}'
    )
    assert page.locator(".exact").text_content() == shown
    tab_to(page, "Edit")
    page.keyboard.press("Enter")
    field, output = page.locator("textarea"), page.locator("article output").first
    expect(field).to_have_value(shown)
    expect(page.get_by_role("button", name="Approve", exact=True)).to_be_disabled()
    for typed, said in [("{", "Not sent: that is not JSON"), ('{"order": "x"}', "Not done:")]:
        field.fill(typed)
        page.keyboard.press("Control+Enter")
        expect(output).to_contain_text(said)
    field.fill(shown.replace("993", "995"))
    owner.gate("keys/2")
    poll(page)
    expect(page.locator("article")).to_have_count(2)
    expect(field).to_be_focused()
    page.keyboard.press("Control+Enter")
    expect(output).to_have_text("Approved with your arguments.")
    assert owner.last_words("keys/1").endswith("refunded 9007199254740995")


def test_nothing_moves_and_another_operator_is_named(visit, server, owner):
    gates = [owner.gate(f"race/{number}") for number in range(3)]
    page = visit(f"{server.link}&view=waiting&prefix=race/")
    cards = page.locator("article")
    expect(cards).to_have_count(3)
    before = cards.nth(2).bounding_box()
    owner.tell("race/0", "answer", gates[0].id, "deny", by="ada")
    owner.gate("race/3")
    poll(page)
    expect(cards.nth(0).locator("output")).to_have_text("Denied by ada.")
    expect(cards).to_have_count(4)
    assert cards.nth(2).bounding_box() == before

    def overtake(route):
        owner.tell("race/1", "answer", gates[1].id, "approve", by="bob")
        route.continue_()

    page.route("**/gates/*", overtake, times=1)
    press(cards.nth(1), "Approve")
    expect(cards.nth(1).locator("output")).to_have_text("Too late: yours changed nothing. Approved by bob.")

    # Clearing does move the others, which take no click until the operator can have seen that.
    assert (
        page.evaluate("""() => {
      document.getElementById("clear").click();
      return getComputedStyle(document.querySelector("article button")).pointerEvents;
    }""")
        == "none"
    )
    page.get_by_label("Your name").fill("eve")
    press(cards.nth(0), "Deny")
    expect(cards.nth(0).locator("output")).to_have_text("Denied.")
    events = owner.run(owner.runtime.read_events, "race/2")
    assert [(each.decision, each.by) for each in events if isinstance(each, lr.event.GateResolved)] == [("deny", "eve")]


def test_trouble_is_retried_settled_and_dismissed(visit, server, owner):
    for id, input, loop in ("1", "fail once", "desk"), ("2", "fail twice", "desk"), ("3", "kettle", "order"):
        ticket = owner.tell(f"trouble/{id}", "submit", input, loop=loop)
        owner.status(f"trouble/{id}", lambda status: status.last_failure)
    page = visit(f"{server.link}&view=trouble&prefix=trouble/")
    cards = page.locator("article")
    expect(cards.locator(".pill")).to_have_text(["failed turn", "failed turn", "unknown outcome", "failed turn"])
    expect(cards.nth(3)).to_contain_text("Settle charge first")
    press(cards.nth(0), "Retry")
    press(cards.nth(1), "Dismiss")
    press(cards.nth(2), "It happened…")
    page.keyboard.type("9007199254740993")
    press(cards.nth(2), "Settle as done")
    expect(cards.nth(2)).to_contain_text("Settled as done.")
    press(cards.nth(3), "Retry")
    expect(cards.locator("output")).to_contain_text(["Retried.", "Dismissed.", "Settled", "Retried."])
    assert owner.last_words("trouble/1") == "got fail once"
    assert owner.run(ticket.reply).output == "9007199254740993"
    expect(page.locator("#count-trouble")).to_be_hidden()


def test_a_session_with_hostile_text_on_a_phone(visit, server, owner):
    id = f"phone/{HOSTILE}?#%&{'w' * 80}"
    owner.tell(id, "set_values", x=HOSTILE * 5)
    owner.gate(id, 'ask_user {"question": "<img src=x onerror=window.hacked=1>\\u202e?"}')
    page = visit(f"{server.link}&prefix=phone/", **PHONE)
    expect(page.locator("#rows .id")).to_have_text(id)
    assert fits(page)
    page.locator("#rows .id").tap()
    expect(page.locator("article")).to_contain_text("<img src=x onerror=window.hacked=1>\\u{202e}?")
    expect(page.frame_locator("iframe").locator("#transcript")).to_contain_text("window.hacked")
    press(page, "Answer…")
    page.keyboard.type(HOSTILE)
    press(page, "Send answer")
    expect(page.locator("article output")).to_have_text("Answered.")
    assert HOSTILE in owner.last_words(id)
    assert fits(page)
    assert [frame.locator("img").count() for frame in page.frames] == [0, 0]

    owner.tell(id, "submit", "hang")
    poll(page)
    expect(page.locator("#facts")).to_contain_text("tool 'hang'")
    press(page, "Stop")
    expect(page.locator("#stop")).to_have_text("Stop for good?")
    page.keyboard.press("Enter")
    expect(page.locator("#stopped")).to_have_text("Stopped.")
    assert not owner.tell(id, "status").unfinished


def test_the_timeline_grows_and_keeps_the_readers_place(visit, server, owner):
    for number in range(12):
        owner.tell("grow/1", "ask", f"hello {number}")
    page = visit(f"{server.link}&view=session&id=grow/1", viewport={"width": 1400, "height": 900})
    frame = page.frame_locator("iframe")
    transcript, last = frame.locator("#transcript"), frame.locator(".entry").last
    expect(last).to_be_in_viewport()
    owner.tell("grow/1", "ask", "followed")
    poll(page)
    expect(last).to_contain_text("got followed")
    expect(last).to_be_in_viewport()

    frame.locator("#find").fill("hello 2")
    page.keyboard.press("Enter")
    (time := frame.locator(".entry.selected button").first).focus()
    place, heading = transcript.evaluate("node => node.scrollTop"), frame.locator("#details h2").text_content()
    owner.tell("grow/1", "submit", "kettle", loop="order")
    owner.tell("grow/1", "ask", "not followed")
    poll(page)
    expect(transcript).to_contain_text("got not followed")
    expect(frame.locator("#whose option")).to_have_text(["desk", "order", "every loop"])
    expect(time).to_be_focused()
    expect(frame.locator("#find")).to_have_value("hello 2")
    expect(frame.locator("#details h2")).to_have_text(heading)
    assert transcript.evaluate("node => node.scrollTop") == place


def test_hooks_and_no_owner(visit, server, place):
    question = 'ask_user {"question": "How?"}'

    def answer(link, id):
        page = visit(f"{link}&view=session&id={id}")
        press(page, "Answer…")
        page.keyboard.type("quietly")
        page.keyboard.press("Control+Enter")
        return page

    with Owner.of(shop.hooked, place / "shop.db") as owner:
        for id in "hooks/rig", "hooks/unscreened":
            owner.gate(id, question)
        page = visit(f"{server.link}&view=session&id=hooks/rig")
        expect(page.get_by_role("button", name="Answer…")).to_be_disabled()
        expect(page.locator("article")).to_contain_text(re.compile("input hooks.*--rig, or with --unscreened"))
        with console(place, "--rig", "console.shop:hooked", "--asyncio") as other:
            expect(answer(other.link, "hooks/rig").locator("article output")).to_have_text("Answered.")
        assert "QUIETLY" in owner.last_words("hooks/rig")

    with console(place, "--unscreened") as other:
        output = (page := answer(other.link, "hooks/unscreened")).locator("article output")
        expect(output).to_contain_text("The command waits in its inbox")
        expect(page.locator("#facts")).to_contain_text(re.compile("a runtime to read its inbox.*Ownernone"))
        with Owner.of(shop.hooked, place / "shop.db") as owner:
            owner.run(owner.runtime.recover)
            assert "QUIETLY" in owner.last_words("hooks/unscreened")
            poll(page)
            expect(output).to_have_text("Answered.")


def test_only_this_machine_and_this_page_are_answered(visit, server):
    url, token = server.link.split("/console#token=")
    api, auth = visit(url).request, {"Authorization": f"Bearer {token}"}
    assert api.get(f"{url}/console/sessions", headers=auth | {"Host": "localhost:9"}).ok
    for header, kind in ({"Host": "evil.example"}, "foreign_host"), ({"Origin": "http://localhost:9"}, "cross_origin"):
        assert api.get(f"{url}/console/sessions", headers=auth | header).json()["kind"] == kind
    assert api.post(f"{url}/sessions/s/inputs", headers=auth, data={"input": "hi"}).status == 404
    policy = api.get(f"{url}/console").headers["content-security-policy"]
    assert policy.startswith("default-src 'none'")
    assert "unsafe" not in policy


def test_right_to_left_words_leave_the_numbers_in_their_order(visit, server, owner):
    owner.gate("rtl/1", 'refund {"order": 1, "note": ["\u05e9\u05dc\u05d5\u05dd 500 - 20"]}')
    page = visit(f"{server.link}&view=waiting&prefix=rtl/")
    lefts = page.locator(".exact").evaluate("""(block) => ["500", "20"].map((digits) => {
      const [nodes, range] = [document.createTreeWalker(block, NodeFilter.SHOW_TEXT), document.createRange()];
      while (!nodes.nextNode().data.includes(digits));
      const at = nodes.currentNode.data.indexOf(digits);
      range.setStart(nodes.currentNode, at);
      range.setEnd(nodes.currentNode, at + 1);
      return range.getBoundingClientRect().left;
    })""")
    assert lefts[0] < lefts[1]


def test_a_command_from_the_inbox_that_is_refused_says_why(visit, server, owner):
    owner.gate("refused/1")
    owner.tell("refused/1", "shutdown")
    page = visit(f"{server.link}&view=waiting&prefix=refused/")
    press(page, "Edit…")
    page.locator("textarea").fill('{"order": "lots"}')
    page.keyboard.press("Control+Enter")
    expect(page.locator("article output")).to_contain_text("waits in its inbox")
    owner.run(owner.runtime.session, "refused/1")
    expect(page.locator("article output")).to_contain_text(re.compile("It refused: .*cannot take those arguments"))


def test_the_transcript_opens_on_a_loop_that_has_something_to_read(visit, server, owner):
    owner.tell("unused/1", "submit", "one kettle", loop="order")
    page = visit(f"{server.link}&view=session&id=unused/1")
    expect(page.frame_locator("iframe").locator("#transcript")).to_contain_text("one kettle")
