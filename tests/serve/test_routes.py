import base64
import json
from urllib.parse import quote

import pytest
import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.routing import Mount

import looprig_trio as lr
import team
from looprig_trio.serve import bearer_token, create_app
from serve.helpers import TOKEN, Client, listen, make_rig, problem, read_all, rig, serving
from support import names, until


async def test_an_input_is_stored_before_the_202_and_its_reply_can_be_fetched(store):
    async with serving(store=store) as http:
        assert problem(await http.get("/sessions/s/status")) == (404, "session_not_found")
        accepted = await http.post("/sessions/s/inputs", json={"input": "hello"})
        assert "InputAccepted" in names(await http.runtime.read_events("s"))
        assert accepted.status_code == 202
        assert await http.read(accepted.headers["location"]) == {
            "session_id": "s",
            "input_id": accepted.json()["input_id"],
            "state": "done",
            "text": "got hello",
            "usage": {f"{kind}_tokens": 0 for kind in ("input", "output", "cached", "cache_write", "reasoning")},
            "truncated": False,
        }
        status = await http.read("/sessions/s/status")
        assert (status["state"], status["gates"], status["usage"]["input_tokens"]) == ("idle", [], 0)
        assert status["last_seq"] == len(await http.runtime.read_events("s"))
        assert await http.read("/health") == {"status": "ok"}


async def test_an_idempotency_key_gives_one_turn_also_after_a_restart(store):
    answers = []
    for _ in range(2):
        async with serving(store=store) as http:
            for input in "one", "one", "other":
                answers.append(
                    await http.post("/sessions/s/inputs", json={"input": input}, headers={"Idempotency-Key": "k"})
                )
            assert problem(answers.pop()) == (422, "key_conflict")
            assert names(await http.runtime.read_events("s")).count("InputAccepted") == 1
    assert len({(answer.status_code, answer.text) for answer in answers}) == 1


async def test_images_context_and_any_text_arrive_unchanged():
    image, text = bytes(range(256)), "line\r\n\ndata: x\u2028\ud800\0é"
    part = {"type": "image", "media_type": "image/png", "data": base64.encodebytes(image).decode()}
    async with serving() as http:
        reply = await http.ask([text, part, {"type": "text", "text": "!"}], context={"user": [1]}, loop="main")
        assert reply["text"] == f"got {text}!"
        [accepted] = [event for event in await http.runtime.read_events("s") if hasattr(event, "context")]
        assert accepted.message == lr.UserMessage([text, lr.Image(image), "!"])
        assert accepted.context == {"user": [1]}
        async with http.events() as events:
            sent = (await events.until("InputAccepted"))[-1]["data"]["message"]["content"]
        assert (await http.ask(sent, "copy"))["text"] == reply["text"]
        with_bom = await http.post("/sessions/s/inputs", content=b'\xef\xbb\xbf{"input":\r\n"hi"}\r\n')
        assert (await http.read(with_bom.headers["location"]))["text"] == "got hi"


def image(**fields):
    return json.dumps({"input": [{"type": "image", "media_type": "image/png", "data": "eA==", **fields}]})


BAD_BODIES = {
    "": "needs the field 'input'",
    "{": "not JSON",
    b'{"input": "\xff"}': "not JSON in UTF-8",
    "[]": "must be a JSON object",
    '{"input": null}': "needs the field 'input'",
    '{"input": 1}': "input must be text, a list of parts, or a JSON object",
    '{"input": {"n": 1e999}}': "input cannot be stored",
    '{"input": ""}': "input is empty",
    '{"input": []}': "input is empty",
    '{"input": [1]}': "input[0] must be text",
    '{"input": [{"type": []}]}': "input[0] must be text",
    '{"input": [{"type": "text", "text": 1}]}': "text must be text",
    '{"input": "x", "steer": "no"}': "steer must be true or false",
    '{"input": "x", "\\ud800": 1}': "has no field",
    '{"input": "x", "context": NaN}': "NaN",
    '{"input": "x", "context": 1e999}': "context cannot be stored",
    '{"input": "x", "context": %s}' % ("9" * 5000): "not JSON",
    '{"input": "x", "context": %s}' % ("[" * 101 + "]" * 101): "more than 100 levels",
    "[" * 100_000: "nested too deeply",
    image(data="é"): "not base64",
    image(data=""): "data is empty",
    image(media_type="text/html"): "media_type",
}


async def test_a_bad_input_is_refused_by_name_and_creates_nothing():
    async with serving() as http:
        for body, words in BAD_BODIES.items():
            response = await http.post("/sessions/s/inputs", content=body)
            assert problem(response) == (400, "invalid_argument"), body[:80]
            assert words in response.json()["detail"]
        assert problem(await http.post("/sessions/s/inputs", json={"input": "x", "loop": "?"})) == (
            404,
            "loop_not_found",
        )
        assert await http.read("/sessions") == {"sessions": [], "next": None}


async def test_bad_parameters_are_refused():
    async with serving() as http:
        reply = await http.submit("hi")
        paths = ["/sessions?limit=0", "/sessions?limit=²", "/sessions?state=odd", "/sessions?after=%00"]
        paths += [f"{reply}?wait=nan", f"{reply}?wait=-1", "/sessions/s/events?after=-1", "/sessions/s/events?after=99"]
        paths += [f"/sessions/{id}/status" for id in ("", "%00", "%FF", "%ED%A0%80", "x" * 201)]
        for path in paths:
            assert problem(await http.get(path)) == (400, "invalid_argument"), path
        assert problem(await http.get("/sessions/s/events", headers={"Last-Event-ID": "x"}))[0] == 400
        for grace in True, "1", -1, 10**400:
            assert problem(await http.post("/sessions/s/shutdown", json={"grace": grace}))[0] == 400


async def test_odd_ids_name_their_own_sessions_and_are_listed_in_pages(store):
    odd = sorted(["a b", "a/b", "a/gates", "a/status", "../x", "100%", "a%2Fb", "é?#'\"<"])
    async with serving(store=store) as http:
        for id in odd:
            assert (await http.ask(id, quote(id, safe="")))["text"] == f"got {id}"
            assert (await http.read(f"/sessions/{quote(id, safe='')}/status"))["id"] == id
        first = await http.read("/sessions?limit=4&state=idle")
        second = await http.read(f"/sessions?limit=4&after={quote(first['next'])}")
        assert [status["id"] for status in first["sessions"] + second["sessions"]] == odd
        assert second["next"] is None
        assert problem(await http.post("/sessions/%2E%2E/inputs", json={"input": "x"})) == (400, "invalid_argument")


async def test_unknown_paths_methods_and_ids_are_problems():
    async with serving() as http:
        assert problem(await http.get("/sessions/")) == (404, "not_found")
        wrong = await http.get("/sessions/s/inputs")
        assert (problem(wrong), wrong.headers["allow"]) == ((405, "method_not_allowed"), "POST")
        for path in "events", "inputs/1/reply":
            assert problem(await http.get(f"/sessions/s/{path}")) == (404, "session_not_found")
        for path, body in ("interrupt", {}), ("shutdown", {}), ("gates/1", {"decision": "deny"}):
            assert problem(await http.post(f"/sessions/s/{path}", json=body)) == (404, "session_not_found")
        await http.ask("hi")
        assert problem(await http.get("/sessions/s/inputs/1/reply")) == (404, "input_not_found")


async def test_every_request_needs_the_token():
    async with serving() as http:
        for header in b"", b"Bearer", b"Bearer wrong", b"Bearer \xff", f"Basic {TOKEN}", f"Bearer {TOKEN}x":
            for method, path in ("GET", "/health"), ("POST", "/sessions/s/inputs"), ("GET", "/nowhere"):
                response = await http.request(method, path, json={"input": "x"}, headers={"Authorization": header})
                assert (problem(response), response.headers["www-authenticate"]) == ((401, "unauthorized"), "Bearer")
        assert (await http.get("/sessions", headers={"Authorization": f"bearer {TOKEN}"})).json()["sessions"] == []


async def test_authorize_sees_the_id_and_anything_but_true_refuses(caplog):
    async def authorize(request):
        if request.path_params["id"] == "theirs":
            raise HTTPException(403, "not yours")
        return {"mine": True, "vague": "yes"}[request.path_params["id"]]

    async with serving(authorize=authorize) as http:
        assert (await http.ask("hi", "mine"))["state"] == "done"
        assert problem(await http.get("/sessions/theirs/status")) == (403, "forbidden")
        assert problem(await http.get("/sessions/vague/status")) == (401, "unauthorized")
        crashed = await http.get("/sessions/secret/status")
    assert problem(crashed) == (500, "internal")
    assert "secret" not in crashed.text
    assert "KeyError: 'secret'" in caplog.text


async def test_bad_options_are_named():
    async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        for name in "authorize", "recover_every", "keep_alive", "client_timeout", "max_body":
            with pytest.raises(lr.errors.DefinitionError, match=name):
                create_app(runtime, **{"authorize": bool, name: 0})
    with pytest.raises(lr.errors.DefinitionError, match="token"):
        bearer_token(" ")


async def test_too_much_is_413_before_it_has_all_been_sent():
    async with serving(make_rig(input_bytes=1000)) as http:
        assert problem(await http.post("/sessions/s/inputs", json={"input": "x" * 1001})) == (413, "input_too_large")
        endless = ("Content-Length: 1000000000000", b""), ("Transfer-Encoding: chunked", b"ffffff\r\n" + b"x" * 9000)
        for header, start in endless:
            async with http.raw("POST /sessions/s/inputs", header, body=start) as stream:
                assert (await stream.receive_some()).startswith(b"HTTP/1.1 413")
        # Like urllib, this client reads nothing until it has sent everything.
        length = "Content-Length: 8000000"
        async with http.raw("POST /sessions/s/inputs", length, "Connection: close", body=b"x" * 8_000_000) as stream:
            assert b'"kind":"input_too_large"' in await read_all(stream)
        assert await http.runtime.list_sessions() == []
        assert (await http.ask("x" * 1000))["state"] == "done"


async def test_a_body_that_stops_is_408_and_one_that_is_cut_off_stores_nothing():
    async with serving(client_timeout=2) as http:
        async with http.raw("POST /sessions/s/inputs", "Content-Length: 99", body=b'{"input": "x"}'):
            pass
        async with http.raw("POST /sessions/s/inputs", "Content-Length: 99", body=b'{"input": "x"}') as stream:
            assert (await stream.receive_some()).startswith(b"HTTP/1.1 408")
        assert await http.runtime.list_sessions() == []


async def test_a_full_queue_is_429_and_an_interrupt_lets_the_queue_go_on(tmp_path):
    async with serving(make_rig(queued_inputs=1)) as http:
        running, queued = await http.submit(f"polite {tmp_path}/go"), await http.submit("next")
        full = await http.post("/sessions/s/inputs", json={"input": "more"})
        assert (problem(full), full.headers["retry-after"]) == ((429, "queue_full"), "1")
        pending = await http.get(f"{running}?wait=0")
        assert (pending.status_code, pending.json()["state"]) == (202, "pending")
        assert (await http.post("/sessions/s/interrupt")).json() == {"interrupted": True}
        assert (await http.read(running))["state"] == "interrupted"
        assert (await http.read(queued))["text"] == "got next"
        assert (await http.post("/sessions/s/interrupt")).json() == {"interrupted": False}
        failed = await http.ask("fail")
        assert (failed["state"], failed["reason"]) == ("failed", "model_error")


async def test_clients_that_leave_cancel_nothing(tmp_path):
    body = json.dumps({"input": f"polite {tmp_path}/go"}).encode()
    async with serving() as http:
        async with http.raw("POST /sessions/s/inputs", f"Content-Length: {len(body)}", body=body):
            pass
        await until((tmp_path / "go.started").exists)
        async with http.events() as events:
            reply = f"/sessions/s/inputs/{(await events.until('InputAccepted'))[-1]['data']['input_id']}/reply"
        async with http.raw(f"GET {reply}"):
            await http.read("/health")
        (tmp_path / "go").touch()
        assert (await http.read(reply))["text"] == "got released"


async def test_a_gate_is_answered_after_its_session_has_been_parked(store):
    async with serving(store=store, idle_timeout=0.2) as http:
        reply = await http.submit("gated here")
        status = await http.status_when(lambda status: status["holder"] is None)
        [gate] = status["gates"]
        assert (status["state"], gate["tool"], gate["arguments"]) == ("waiting_on_gate", "gated", {"path": "here"})
        path = f"/sessions/s/gates/{gate['id']}"
        assert problem(await http.post(path, json={"decision": "maybe"})) == (400, "action_invalid")
        assert problem(await http.post(f"{path}0", json={"decision": "deny"})) == (404, "not_found")
        for _ in range(2):
            assert (await http.post(path, json={"decision": "approve", "by": "me"})).json() == {"decision": "approve"}
        assert problem(await http.post(path, json={"decision": "deny"})) == (409, "already_decided")
        assert (await http.read(reply))["text"] == "got allowed"


async def test_every_route_works_on_a_server_that_does_not_own_the_session(store, tmp_path):
    async with serving(store=store) as http, lr.open_runtime(rig, store=store) as other:
        ticket = await (await other.session("s")).submit(f"polite {tmp_path}/go")
        holder = (await http.read("/sessions/s/status"))["holder"]
        assert (await http.get(f"/sessions/s/inputs/{ticket.id}/reply?wait=0.2")).status_code == 202
        (tmp_path / "go").touch()
        assert (await http.read(f"/sessions/s/inputs/{ticket.id}/reply"))["text"] == "got released"

        gated = await http.submit("gated here")
        [gate] = (await http.status_when(lambda status: status["gates"]))["gates"]
        assert problem(await http.post("/sessions/s/gates/1", json={"decision": "deny"})) == (404, "not_found")
        await http.post(f"/sessions/s/gates/{gate['id']}", json={"decision": "approve"})
        assert (await http.read(gated))["text"] == "got allowed"

        running, queued = await http.submit(f"polite {tmp_path}/never"), await http.submit("next")
        assert (await http.post(str(queued).replace("/reply", "/cancel"))).json()["state"] == "interrupted"
        assert (await http.post("/sessions/s/interrupt")).json() == {"interrupted": True}
        assert (await http.read(running))["state"] == "interrupted"
        assert (await http.read("/sessions/s/history"))["messages"][3]["content"][0]["text"] == "got released"
        assert (await http.read("/sessions/s/status"))["holder"] == holder
        report = (await http.post("/sessions/s/shutdown")).json()["report"]
        assert (report["reason"], report["steps"][0]["name"]) == ("shutdown", "latch")


async def test_shutdown_reports_and_reads_do_not_restore():
    async with serving() as http:
        reply = await http.submit("hi")
        await http.read(reply)
        report = (await http.post("/sessions/s/shutdown", json={"grace": 1})).json()["report"]
        assert (report["reason"], report["stragglers"], report["steps"][0]["name"]) == ("shutdown", [], "latch")
        stopped = await http.read("/sessions/s/status")
        assert (stopped["state"], stopped["holder"]) == ("stopped", None)
        assert (await http.post("/sessions/s/shutdown")).json() == {"report": None}
        assert (await http.post("/sessions/s/interrupt")).json() == {"interrupted": False}
        assert (await http.read(reply))["text"] == "got hi"
        assert await http.read("/sessions/s/status") == stopped


async def test_a_shutdown_that_times_out_names_the_straggler(tmp_path):
    async with serving(make_rig(shutdown=lr.ShutdownTimeouts(loop_drain=0.1)), recover_every=600) as http:
        reply = await http.submit(f"shielded {tmp_path}/go")
        await until((tmp_path / "go.started").exists)
        response = await http.post("/sessions/s/shutdown")
        (tmp_path / "go.started").unlink()
        interrupted = await http.post("/sessions/s/interrupt")
        (tmp_path / "go").touch()
        assert problem(response) == (500, "context_done")
        assert response.json()["report"]["stragglers"] == ["shielded"]
        assert interrupted.json() == {"interrupted": True}
        assert (await http.read(reply))["state"] == "interrupted"
        assert not (tmp_path / "go.started").exists()  # restoring it for the interrupt did not run the tool again


async def test_a_mounted_app_recovers_at_start_and_at_intervals_and_past_a_failing_store(tmp_path, caplog):
    class Flaky(lr.MemoryStore):
        broken = False

        async def list_sessions(self, **options):
            if self.broken:
                raise OSError("the disk is away")
            return await super().list_sessions(**options)

    store = Flaky()

    async def leave_unfinished(id):
        async with lr.open_runtime(rig, store=store) as other:
            await (await other.session(id)).submit(f"polite {tmp_path}/{id}")
        (tmp_path / id).touch()

    await leave_unfinished("early")
    async with lr.open_runtime(rig, store=store) as runtime, trio.open_nursery() as nursery:
        app = create_app(runtime, authorize=bearer_token(TOKEN), recover_every=0.02)
        async with Client(await listen(nursery, Starlette(routes=[Mount("/v1", app)])) + "/v1") as http:
            await http.status_when(lambda status: status["state"] == "idle", "early")
            store.broken = True
            await leave_unfinished("late")
            await until(lambda: "the disk is away" in caplog.text)
            assert problem(await http.get("/health")) == (503, "store")
            store.broken = False
            await http.status_when(lambda status: status["state"] == "idle", "late")
            assert (await http.ask("hi"))["text"] == "got hi"
        nursery.cancel_scope.cancel()


async def test_history_and_interrupt_reach_one_child_and_a_mistake_stops_nothing():
    async with serving(team.rig) as http:
        reply = await http.submit("ask coder deploy & ask coder deploy")
        first, second = (await http.status_when(lambda status: len(status["gates"]) == 2))["children"]
        assert (first["loop"], first["parent_id"]) == ("coder", "lead")
        [task, _] = (await http.read(f"/sessions/s/history?loop={first['id']}"))["messages"]
        assert task["content"][0]["text"] == "deploy"
        refusals = {
            "nobody": (404, "loop_not_found"),
            "coder": (400, "invalid_argument"),
            "": (400, "invalid_argument"),
        }
        for loop, refusal in refusals.items():
            assert problem(await http.get(f"/sessions/s/history?loop={loop}")) == refusal
            assert problem(await http.post("/sessions/s/interrupt", json={"loop": loop})) == refusal
        assert problem(await http.post("/sessions/s/interrupt", json={"loop_id": first["id"]}))[0] == 400
        assert (await http.post("/sessions/s/interrupt", json={"loop": first["id"]})).json() == {"interrupted": True}
        assert (await http.read("/sessions/s/status"))["children"] == [second]
        assert (await http.post(f"/sessions/s/interrupt?loop={second['id']}")).json() == {"interrupted": True}
        assert (await http.read(reply))["state"] == "done"
