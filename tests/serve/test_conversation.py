import base64
import json
import time

import pytest
import trio

import looprig_trio as lr
from serve import desk
from serve.helpers import make_rig, problem, serving
from support import names

ORIGIN = "https://app.example.com"
SECRET = "a secret of some length"


def beside(reply, word):
    return str(reply).replace("/reply", f"/{word}")


async def test_a_delayed_input_shows_its_due_time_and_can_be_cancelled():
    async with serving() as http:
        later, soon = await http.submit("later", delay=3600), await http.submit("soon", delay=0.05)
        assert (await http.read(soon))["text"] == "got soon"
        [wait] = (await http.read("/sessions/s/status"))["waits"]
        assert (wait["kind"], wait["due"]) == ("delayed_input", pytest.approx(time.time() + 3600, abs=120))
        for _ in range(2):
            assert (await http.post(beside(later, "cancel"))).json()["state"] == "interrupted"
        assert (await http.post(beside(soon, "cancel"))).json()["state"] == "done"
        assert problem(await http.post("/sessions/s/inputs/1/cancel")) == (404, "input_not_found")
        for delay in -1, True, "1", 10**400:
            assert problem(await http.post("/sessions/s/inputs", json={"input": "x", "delay": delay}))[0] == 400


async def test_only_a_failed_turn_can_be_retried():
    async with serving() as http:
        done, failed = await http.submit("hi"), await http.submit("fail")
        assert (await http.read(failed))["state"] == "failed"
        assert (await http.post(beside(failed, "retry"))).status_code == 202
        assert "TurnRetried" in names(await http.runtime.read_events("s"))
        assert problem(await http.post(beside(done, "retry"))) == (409, "retry")


async def test_a_webhook_completes_a_parked_call_and_waiting_for_the_reply_restores_nothing(store):
    async with serving(desk.rig, store) as http:
        reply = await http.submit("order")
        [wait] = (await http.status_when(lambda status: status["state"] == "waiting_on_result"))["waits"]
        await http.post("/sessions/s/shutdown")
        parked = await http.read("/sessions/s/status")
        assert (await http.get(f"{reply}?wait=0.4")).status_code == 202
        assert await http.read("/sessions/s/status") == parked
        path = f"/sessions/s/calls/{wait['id']}/complete"
        for body in {}, {"result": 1, "error": "x"}, {"error": 1}:
            assert problem(await http.post(path, json=body)) == (400, "invalid_argument")
        for _ in range(2):
            assert (await http.post(path, json={"result": {"shipped": True}})).status_code == 200
        assert (await http.read(reply))["text"] == 'got {"shipped": true}'
        assert problem(await http.post(path, json={"error": "lost"})) == (409, "already_completed")
        assert problem(await http.post("/sessions/s/calls/1/complete", json={"result": 1})) == (409, "not_open")


async def test_hooks_edited_approvals_handoffs_and_documents():
    async with serving(desk.rig) as http:
        refused = await http.post("/sessions/s/inputs", json={"input": "forbidden"})
        assert (problem(refused), refused.json()["detail"]) == ((422, "guard"), "not that word")

        reply = await http.submit("refund")
        [gate] = (await http.status_when(lambda status: status["gates"]))["gates"]
        path = f"/sessions/s/gates/{gate['id']}"
        bad = await http.post(path, json={"decision": "approve", "arguments": {"amount": "much"}})
        assert problem(bad) == (400, "action_invalid")
        await http.post(path, json={"decision": "approve", "arguments": {"amount": 3}})
        assert "refunded 3" in (await http.read(reply))["text"]

        assert (await http.ask("billing"))["loop"] == "billing"
        pdf = {"type": "Document", "data": base64.b64encode(b"%PDF").decode(), "media_type": "application/pdf"}
        await http.ask(["read", {**pdf, "name": "a.pdf"}])
        sent = (await http.read("/sessions/s/history"))["messages"][-2]
        assert (sent["type"], sent["content"][1]) == ("UserMessage", {**pdf, "name": "a.pdf"})


async def test_a_fork_is_authorised_for_both_sessions():
    seen = []

    async def authorize(request):
        await request.body()
        seen.append((request.path_params["id"], request.url.path))
        return request.path_params["id"].startswith("ann:")

    async with serving(authorize=authorize) as http:
        await http.ask("one", "ann:1")
        second = await http.ask("two", "ann:1")
        await (await http.runtime.session("bob:1")).ask("private")
        seen.clear()
        forked = await http.post("/sessions/ann:1/fork", json={"id": "ann:2", "before": second["input_id"]})
        assert seen == [("ann:1", "/sessions/ann:1/fork"), ("ann:2", "/sessions/ann:2/fork")]
        assert (forked.status_code, (await http.read(forked.headers["location"]))["id"]) == (201, "ann:2")
        assert len((await http.read("/sessions/ann:2/history"))["messages"]) == 2
        for source, body in ("ann:1", {"id": "bob:2"}), ("ann:1", {}), ("bob:1", {"id": "ann:3"}):
            assert problem(await http.post(f"/sessions/{source}/fork", json=body)) == (401, "unauthorized")
        assert problem(await http.post("/sessions/ann:1/fork", json={"id": "ann:2"})) == (400, "invalid_argument")
        assert [status.id for status in await http.runtime.list_sessions()] == ["ann:1", "ann:2", "bob:1"]


async def test_the_timeline_is_behind_authorisation():
    async with serving() as http:
        await http.ask("hello \ud800")
        page = await http.get("/sessions/s/timeline")
        assert (page.headers["content-type"], "got hello" in page.text) == ("text/html; charset=utf-8", True)
        assert page.headers["content-security-policy"].startswith("default-src 'none'")
        assert problem(await http.get("/sessions/s/timeline", headers={"Authorization": ""}))[0] == 401
        assert problem(await http.get("/sessions/t/timeline")) == (404, "session_not_found")


@pytest.mark.parametrize("options", [{}, {"token_secret": SECRET}])
async def test_a_read_token_reads_one_session_on_any_server_until_it_expires(options, monkeypatch):
    store = lr.MemoryStore()
    async with serving(store=store, **options) as first, serving(store=store, **options) as second:
        for id in "s", "t":
            await first.ask("hi", id)
        made = (await first.post("/sessions/s/read-token")).json()
        token = {"read_token": made["read_token"]}
        del second.headers["Authorization"]
        async with second.events(params=token) as events:
            assert (await events.until("TurnDone"))[-1]["data"]["text"] == "got hi"
        for method, path in ("GET", "t/events"), ("GET", "s/status"), ("POST", "s/inputs"), ("POST", "s/read-token"):
            assert problem(await second.request(method, f"/sessions/{path}", params=token))[0] == 401
        for changed in "", "é", "9" + made["read_token"], made["read_token"][:-1]:
            assert problem(await second.get("/sessions/s/events", params={"read_token": changed}))[0] == 401
        monkeypatch.setattr(time, "time", lambda: made["expires_at"])
        assert "expired" in (await second.get("/sessions/s/events", params=token)).json()["detail"]


async def test_a_read_token_needs_a_secret_and_the_right_to_read():
    async with serving(authorize=lambda request: True) as http:
        assert problem(await http.post("/sessions/s/read-token")) == (501, "no_token_secret")
    async with serving(authorize=lambda request: request.method == "POST", token_secret=SECRET) as http:
        assert problem(await http.post("/sessions/s/read-token")) == (401, "unauthorized")


async def test_cors_is_off_until_origins_are_named():
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}

    async def allowed(http, origin):
        preflight = await http.options("/sessions/s/inputs", headers={"Origin": origin, "Authorization": "", **asking})
        refusal = await http.get("/sessions/s/status", headers={"Origin": origin})
        return [response.headers.get("access-control-allow-origin") for response in (preflight, refusal)]

    async with serving() as http:
        assert await allowed(http, ORIGIN) == [None, None]
        for origins in ["*"], ["null"], ORIGIN, [f"{ORIGIN}/"]:
            with pytest.raises(lr.errors.DefinitionError, match="cors_origins"):
                lr.serve.create_app(http.runtime, authorize=bool, cors_origins=origins)
    async with serving(cors_origins=[ORIGIN]) as http:
        assert await allowed(http, ORIGIN) == [ORIGIN, ORIGIN]
        assert await allowed(http, "https://other.example.com") == [None, None]


async def test_too_many_parts_or_values_are_413():
    async with serving(make_rig(input_parts=3)) as http:
        for body in {"input": ["a"] * 4}, {"input": "x", "context": [[]] * 600_000}:
            assert problem(await http.post("/sessions/s/inputs", content=json.dumps(body))) == (413, "input_too_large")
        assert await http.runtime.list_sessions() == []
        assert (await http.ask('[,"' * 400_000))["state"] == "done"


async def test_a_full_inbox_says_to_retry():
    class Full(lr.MemoryStore):
        async def post(self, session_id, *arguments, **options):
            raise lr.errors.InboxFullError(session_id)

    store = Full()
    async with serving(store=store) as http, lr.open_runtime(make_rig(), store=store) as owner:
        await owner.session("s")
        full = await http.post("/sessions/s/inputs", json={"input": "x"})
    assert (problem(full), full.headers["retry-after"]) == ((429, "inbox_full"), "1")


async def test_a_task_of_the_runtime_outlasts_its_sessions_by_no_more_than_linger(autojump_clock, caplog):
    seen = []

    async def report():
        await runtime.wait_stopped()
        seen.append((runtime.closing, (await runtime.status("s")).state, await runtime.live_session("s")))
        await trio.sleep_forever()

    async def fail():
        raise ValueError("no good")

    async with lr.open_runtime(make_rig(), store=lr.MemoryStore()) as runtime:
        assert await runtime.session("s") is await runtime.live_session("s")
        runtime.start_task(report, linger=3)
        runtime.start_task(fail)
        leaving = trio.current_time()
    assert (seen, trio.current_time() - leaving) == ([(True, "stopped", None)], pytest.approx(3))
    assert "no good" in caplog.text
    with pytest.raises(lr.errors.SessionError, match="closing"):
        runtime.start_task(report)
