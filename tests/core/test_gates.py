import time

import pytest
import trio

import looprig_trio as lr
from looprig_trio import errors, event
from looprig_trio.tools import Candidate, Request, Requirement, ask_user
from support import Script, call, journal, results, running, until


def need(match="a", kind="mail.send", **fields):
    return Requirement(kind=kind, match=match, description="Send mail", **fields)


def rule(match="a", kind="mail.send", **fields):
    return Candidate(kind=kind, match=match, description="Always", **fields)


def describe_mail(to, ctx):
    return Request(requirements=[need(to, candidates=[rule(to.partition("@")[2])])], summary=f"Mail {to}")


describe_mail.__annotations__["ctx"] = lr.ToolContext


class Office:
    def __init__(self):
        self.sent = []

        async def send(to: str) -> str:
            self.sent.append(to)
            return "sent"

        self.tools = [
            lr.tool(name="approved", approval=True)(send),
            lr.tool(name="mail", prepare=describe_mail)(send),
            lr.tool(name="free")(send),
            ask_user,
        ]

    def rig(self, *replies, **options):
        return lr.Rig(lr.Loop("main", model=Script(*replies), tools=self.tools), **options)


@pytest.fixture
def office():
    return Office()


async def test_a_gate_outlives_shutdown_and_ungated_calls_run_once_without_waiting(office, autojump_clock):
    store, rig = lr.MemoryStore(), office.rig([call("approved", to="boss"), call("free", to="team")])
    async with running(rig, store) as session:
        await session.submit("go")
        await until(session.gates)
        await trio.sleep(1)
        assert office.sent == ["team"]
    async with lr.open_runtime(rig, store=store) as runtime:
        status = await runtime.status("s")
        [gate] = status.gates
        assert (status.state, gate.tool, gate.arguments) == ("waiting_on_gate", "approved", {"to": "boss"})
        assert await runtime.recover() == []
        session = await runtime.session("s")
        gate.arguments["to"] = "changed"
        await session.answer(gate.id, "approve", by="ada", reason="fine")
        await session.wait_idle()
    assert office.sent == ["team", "boss"]
    assert [(e.by, e.reason) for e in await journal(store) if isinstance(e, event.GateResolved)] == [("ada", "fine")]


async def test_gates_in_parent_and_child_open_together_and_are_answered_in_any_order(office, autojump_clock):
    first = [call("approved", to="one"), call("start_agent", agent="child", task="t")]
    rig = lr.Rig(
        lr.Loop("main", model=Script(first), tools=office.tools, delegates=["child"]),
        lr.Loop("child", model=Script(call("approved", to="two")), tools=office.tools),
    )
    store = lr.MemoryStore()
    async with lr.open_runtime(rig, store=store) as runtime:
        session = await runtime.session("s")
        await session.submit("go")
        await until(lambda: len(session.gates()) == 2)
        assert (await runtime.status("s")).state == "waiting_on_gate"
        gates = {gate.loop: gate for gate in session.gates()}
        await session.answer(gates["child"].id, "approve")
        await trio.sleep(1)
    async with running(rig, store) as session:
        await session.answer(gates["main"].id, "deny", reason="too rude")
        await session.wait_idle()
        denied, delegated = await results(session)
    assert (office.sent, denied.status, "too rude" in denied.text, delegated.status) == (["two"], "denied", True, "ok")


async def test_the_first_decision_wins(office, autojump_clock):
    async with running(office.rig(call("approved", to="x"))) as session:
        await session.submit("go")
        await until(session.gates)
        [gate] = session.gates()
        for gate_id, decision, kind in ("nope", "approve", "not_found"), (gate.id, "yes", "action_invalid"):
            with pytest.raises(errors.GateError, match=kind):
                await session.answer(gate_id, decision)
        with pytest.raises(errors.InvalidArgumentError, match=r"gate\.id"):
            await session.answer(gate, "approve")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.answer, gate.id, "approve")
            nursery.start_soon(session.answer, gate.id, "approve")
        with pytest.raises(errors.GateError, match="already_decided"):
            await session.answer(gate.id, "deny")
        await session.wait_idle()
    assert office.sent == ["x"]


async def test_approve_always_covers_the_candidates_for_good_and_nothing_more(office, autojump_clock):
    store = lr.MemoryStore()
    batch = [call("mail", to=to) for to in ("a@*", "b@*", "c@home")]
    rig = office.rig(batch, "done", [call("mail", to="d@*"), call("mail", to="e@home")])
    async with running(rig, store) as session:
        await session.submit("go")
        await until(lambda: len(session.gates()) == 3)
        await session.answer(next(g.id for g in session.gates() if g.summary == "Mail a@*"), "approve_always")
        [gate] = session.gates()
        await session.answer(gate.id, "approve")
        await session.wait_idle()
    async with running(rig, store) as session:
        await session.submit("again")
        await trio.sleep(1)
        assert [gate.arguments for gate in session.gates()] == [{"to": "e@home"}]
    assert sorted(office.sent) == ["a@*", "b@*", "c@home", "d@*"]


async def test_approve_always_with_no_prepare_covers_the_tool(office, autojump_clock):
    async with running(office.rig(call("approved", to="a"), call("approved", to="b"))) as session:
        ticket = await session.submit("go")
        await until(session.gates)
        await session.answer(session.gates()[0].id, "approve_always")
        await ticket.reply()
    assert office.sent == ["a", "b"]


async def allow(requirement):
    return "allow"


@pytest.mark.parametrize(
    ("access", "status"),
    [
        ({"mail.send": "allow"}, "ok"),
        (allow, "ok"),
        ({"mail.send": "deny"}, "denied"),
        (lambda requirement: 1 / 0, "denied"),
        (lambda requirement: True, "denied"),
    ],
)
async def test_the_policy_decides_and_one_that_breaks_denies(office, access, status, autojump_clock):
    async with running(office.rig(call("mail", to="a@b"), access=access)) as session:
        await session.ask("go")
        assert [result.status for result in await results(session)] == [status]
    assert len(office.sent) == (status == "ok")


async def test_a_deny_wins_even_over_an_earlier_approval(office, autojump_clock):
    store = lr.MemoryStore()
    async with running(office.rig(call("mail", to="a@b")), store) as session:
        await session.submit("go")
        await until(session.gates)
    async with running(office.rig(access={"mail.send": "deny"}), store) as session:
        await session.answer(session.gates()[0].id, "approve")
        await session.wait_idle()
    assert office.sent == []


async def test_grants_cover_only_what_was_approved_and_a_changed_request_asks_again(autojump_clock):
    targets, grants = ["old", "new", "new"], []

    async def prepare(ctx: lr.ToolContext):
        needs = [need(kind, kind, grant_class="c", grant_target=targets[0]) for kind in ("gated", "allowed")]
        del targets[0]
        binding = {"command": "x", "working_directory": "/", "expires_at_unix_milli": 1}
        return Request(requirements=needs, execution_id=ctx.call_id, **binding)

    @lr.tool(prepare=prepare)
    async def act(ctx: lr.ToolContext):
        grants.extend((grant.grant_target, grant.execution_id == ctx.call_id) for grant in ctx.grants)

    rig = lr.Rig(lr.Loop("main", model=Script(call("act")), tools=[act]), access={"allowed": "allow"})
    async with running(rig) as session:
        await session.submit("go")
        for target in "old", "new":
            await until(session.gates)
            [gate] = session.gates()
            assert [requirement.grant_target for requirement in gate.requirements] == [target]
            await session.answer(gate.id, "approve")
        await session.wait_idle()
    assert grants == [("new", True)]


@pytest.mark.parametrize(
    "prepare",
    [lambda: 1 / 0, lambda: None, lambda: Request(execution_id="other"), lambda: Request(summary=" "), "hang"],
)
async def test_a_call_that_cannot_be_prepared_is_an_error_and_does_not_run(prepare, autojump_clock):
    async def run_prepare():
        return await trio.sleep_forever() if prepare == "hang" else prepare()

    @lr.tool(prepare=run_prepare)
    async def act():
        raise AssertionError

    async with running(lr.Loop("main", model=Script(call("act")), tools=[act])) as session:
        await session.ask("go")
        [result] = await results(session)
    assert (result.status, result.text[:8], "AssertionError" in result.text) == ("error", "Not run:", False)


async def test_nobody_is_asked_about_bad_arguments(office, autojump_clock):
    async with running(office.rig(call("approved", to=1))) as session:
        await session.ask("go")
        assert "Invalid arguments" in (await results(session))[0].text


async def test_interrupting_closes_gates(office, autojump_clock):
    async with running(office.rig(call("approved", to="x"))) as session:
        await session.submit("go")
        await until(session.gates)
        [gate] = session.gates()
        await session.interrupt()
        with pytest.raises(errors.GateError, match="closed"):
            await session.answer(gate.id, "approve")
        assert (session.gates(), [result.status for result in await results(session)]) == ([], ["not_started"])


async def test_a_timeout_denies_and_survives_a_restart(office, monkeypatch, autojump_clock):
    store = lr.MemoryStore()
    rig = office.rig(call("approved", to="x"), call("approved", to="y"), limits=lr.Limits(gate_timeout=100))
    async with running(rig, store) as session:
        await session.submit("go")
        await trio.sleep(150)
        assert [gate.arguments for gate in session.gates()] == [{"to": "y"}]
    async with lr.open_runtime(rig, store=store) as runtime:
        assert await runtime.recover() == []
        monkeypatch.setattr(time, "time", lambda now=time.time(): now + 101)  # noqa: B008
        [session] = await runtime.recover()
        assert session.gates() == []
        await session.wait_idle()
        assert [result.status for result in await results(session)] == ["denied", "denied"]


async def test_a_question_is_as_durable_as_a_gate(office, autojump_clock):
    store, rig = lr.MemoryStore(), office.rig(call("ask_user", question="Which colour?"))
    async with running(rig, store) as session:
        await session.submit("go")
        await until(session.gates)
    async with running(rig, store) as session:
        [gate] = session.gates()
        assert (gate.question, gate.arguments) == (True, {"question": "Which colour?"})
        with pytest.raises(errors.GateError, match="text="):
            await session.answer(gate.id, "approve")
        await session.answer(gate.id, "approve", text="blue")
        await session.wait_idle()
        assert [result.text for result in await results(session)] == ["blue"]


GRANT = {"grant_class": "c", "grant_target": "secret"}


@pytest.mark.parametrize(
    ("fields", "kind", "where"),
    [
        ({"summary": "secret\0"}, "invalid_field", "summary"),
        ({"requirements": [need(" secret")]}, "invalid_field", "requirements[0].match"),
        ({"requirements": [need(candidates=[rule(**GRANT)])]}, "invalid_field", "requirements[0].candidates[0].grant"),
        ({"requirements": [need("secret")] * 2}, "duplicate_requirement", "requirements[1]"),
        ({"requirements": [need(candidates=[rule()] * 2)]}, "duplicate_candidate", "requirements[0].candidates[1]"),
        ({"requirements": [need(grant_class="secret")]}, "duplicate_grant_pair", "requirements[0]"),
        ({"requirements": [need("secret", "command.execute")]}, "invalid_command_grant", "requirements[0]"),
        ({"requirements": [need(**GRANT)]}, "missing_grant_binding", "execution_id"),
    ],
)
async def test_a_malformed_request_names_the_place_and_never_the_value(fields, kind, where, autojump_clock):
    with pytest.raises(errors.RequestValidationError) as caught:
        Request(**fields)
    assert (caught.value.kind, caught.value.field) == (kind, where)
    assert "secret" not in repr((caught.value, vars(caught.value)))
