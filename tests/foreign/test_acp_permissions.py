"""What a foreign agent's gate shows, what `approve_always` covers, and how a denial ends."""

import json

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors
from support import running, until

DIFF = {"type": "diff", "path": "/w/notes.txt", "oldText": "old", "newText": "new"}
EDIT = {"title": "Write", "kind": "edit", "content": [DIFF]}


def request(announced, asked=(), then="say", id="t"):
    return f"request {json.dumps([id, announced, dict(asked), then])}"


async def answer(session, prompt, decision):
    ticket = await session.submit(prompt)
    await until(session.gates, 60)
    [gate] = session.gates()
    await session.answer(gate.id, decision)
    return gate, (await ticket.reply()).text


async def test_a_gate_shows_the_diff_and_the_paths_wherever_they_were_sent(vendor):
    places, unknown = [{"path": "/w/other.txt", "line": 3}], {"type": "from_the_future", "deletes": "all"}
    async with running(vendor.rig()) as session:
        gate, _ = await answer(session, request(EDIT, {"locations": places, "content": []}), "approve")
        assert gate.arguments == {"acp": {"content": [DIFF], "locations": places}}
        assert gate.requirements[0].description == "Let coder do this: Write (/w/notes.txt, /w/other.txt)"

        asked = {"rawInput": {"content": "mine"}, "content": [DIFF, unknown]}
        gate, _ = await answer(session, request({"title": "Write"}, asked), "approve")
        assert gate.arguments == {"content": "mine", "acp": {"content": [DIFF, unknown]}}

        gate, _ = await answer(session, request(EDIT, {"rawInput": {"acp": 1}}), "approve")
        assert gate.arguments == {"input": {"acp": 1}, "acp": {"content": [DIFF]}}


@pytest.mark.parametrize(
    ("ending", "text"),
    [
        ("stop cancelled", "part"),
        ("stop refusal", "part"),
        ("go_on stop cancelled", "\n\npart"),
        ("fail", ""),
        ("crash", ""),
    ],
)
async def test_a_denial_keeps_the_text_however_the_turn_ends(vendor, ending, text):
    async with running(vendor.rig()) as session:
        assert (await answer(session, request(EDIT, then=ending), "deny"))[1] == f"reject_once{text}"
        assert (await session.history())[-1].truncated
        assert (await session.ask("say next")).text == "next"


@pytest.mark.parametrize(
    ("decision", "ending"), [("approve", "stop cancelled"), ("approve", "fail"), ("deny", "go_on fail")]
)
async def test_a_failure_that_no_denial_explains_is_still_one(vendor, decision, ending):
    async with running(vendor.rig()) as session:
        with pytest.raises(errors.TurnFailedError):
            await answer(session, request(EDIT, then=ending), decision)


async def test_approve_always_covers_the_same_request_and_no_other(vendor):
    def command(text, id):
        return request({"title": "Run", "kind": "execute", "rawInput": {"command": text, "call_id": id}}, id=id)

    def mcp(server):
        return request({"title": "Approve MCP tool call", "rawInput": {"server_name": server}})

    cases = [
        (command("ls", "1"), command("ls", "2"), command("rm x", "3")),
        (mcp("docs"), mcp("docs"), mcp("db")),
        (request(EDIT), request(EDIT, id="2"), request({**EDIT, "content": [{**DIFF, "newText": "worse"}]})),
    ]
    async with running(vendor.rig()) as session:
        for first, same, other in cases:
            assert (await answer(session, first, "approve_always"))[1] == "allow_once"
            with trio.fail_after(30):
                assert (await session.ask(same)).text == "allow_once"
            assert (await answer(session, other, "deny"))[1] == "reject_once"
        for _ in range(2):  # it says nothing of what it would do
            assert (await answer(session, request({"title": "", "kind": "execute"}), "approve_always"))[
                1
            ] == "allow_once"


@pytest.mark.parametrize("policy", [{"agent.call": "deny"}, lambda requirement: 1 / 0], ids=["denies", "fails"])
async def test_what_the_policy_denies_is_rejected_with_no_gate(vendor, policy):
    by_a_person = vendor.rig()
    async with running(by_a_person) as session:
        _, rejected = await answer(session, request(EDIT), "deny")
    async with running(lr.Rig(*by_a_person.loops, engines=by_a_person.engines, access=policy)) as session:
        assert (await session.ask(request(EDIT))).text == rejected


async def test_what_the_policy_allows_still_waits_for_a_person(vendor):
    rig = vendor.rig()
    async with running(lr.Rig(*rig.loops, engines=rig.engines, access=lambda requirement: "allow")) as session:
        gate, _ = await answer(session, request(EDIT), "approve")
    assert gate.summary == "Write"
