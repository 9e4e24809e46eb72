"""`run_server`, and what a site's clients can learn or do."""

import socket
from contextlib import asynccontextmanager

import pytest
import trio
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route, WebSocketRoute

import looprig_trio as lr
from looprig_trio.serve import bearer_token, create_app, run_server
from serve.helpers import TOKEN, Client, problem, read_all, rig, serving

WEBSOCKET = (
    "Connection: Upgrade",
    "Upgrade: websocket",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Key: MDEyMzQ1Njc4OWFiY2RlZg==",
)


@asynccontextmanager
async def served(app):
    listener = socket.create_server(("127.0.0.1", 0))
    async with trio.open_nursery() as nursery, Client(f"http://127.0.0.1:{listener.getsockname()[1]}") as http:
        nursery.start_soon(run_server, app, listener)
        yield http
        nursery.cancel_scope.cancel()


async def test_a_site_has_its_lifespan_and_websockets_and_outlives_odd_requests():
    steps = []

    @asynccontextmanager
    async def lifespan(site):
        yield {"greeting": "hello"}
        await trio.sleep(0.01)
        steps.append("closed")

    async def page(request):
        return PlainTextResponse(request.state.greeting)

    async def talk(websocket):
        await websocket.accept()
        await websocket.send_text(websocket.state.greeting)
        await trio.sleep_forever()

    async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        agent = Mount("/agent", create_app(runtime, authorize=bearer_token(TOKEN)))
        async with served(
            Starlette(routes=[Route("/", page), WebSocketRoute("/", talk), agent], lifespan=lifespan)
        ) as http:
            for headers in (*WEBSOCKET, "Sec-WebSocket-Protocol: é"), ("Upgrade: h2c", "HTTP2-Settings: x"):
                async with http.raw("GET /agent/health", *headers) as odd:
                    await read_all(odd)
            async with await trio.open_tcp_stream("127.0.0.1", http.base_url.port) as odd:
                await odd.send_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes(range(256)))
                await odd.send_eof()
                await read_all(odd)
            assert (await http.get("/")).text == "hello"
            assert await http.read("/agent/health") == {"status": "ok"}
            async with http.raw("GET /", *WEBSOCKET) as websocket:
                heard = b""
                while b"hello" not in heard:
                    heard += await websocket.receive_some()
        assert steps == ["closed"]


async def test_a_bare_app_is_served_and_a_client_that_reads_nothing_does_not_hold_up_the_end():
    async def flood(scope, receive, send):
        if scope["type"] == "http":
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body", "body": bytes(50_000_000)})

    with trio.fail_after(30), socket.socket() as stalled:
        async with served(flood) as http:
            stalled.connect(("127.0.0.1", http.base_url.port))
            stalled.sendall(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n")
            await trio.lowlevel.wait_readable(stalled)
            await trio.sleep(0.1)


async def test_a_lifespan_that_fails_to_start_is_raised():
    @asynccontextmanager
    async def lifespan(site):
        raise ZeroDivisionError
        yield

    with pytest.raises(ExceptionGroup) as caught:
        await run_server(Starlette(lifespan=lifespan), socket.create_server(("127.0.0.1", 0)))
    assert caught.group_contains(Exception, match="ZeroDivisionError")


async def test_the_app_itself_is_served_until_its_runtime_has_closed():
    with trio.fail_after(30):
        async with trio.open_nursery() as nursery, lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
            app = create_app(runtime, authorize=bearer_token(TOKEN))
            nursery.start_soon(run_server, app, socket.create_server(("127.0.0.1", 0)))


@pytest.mark.parametrize("kind", [RuntimeError, lr.errors.StoreError])
async def test_a_stores_own_words_reach_the_log_and_no_client(kind, monkeypatch, caplog):
    async def fail(*_, **__):
        raise kind("db.internal refused")

    store = lr.MemoryStore()
    async with serving(store=store) as http:
        await http.ask("hi")
        monkeypatch.setattr(store, "read", fail)
        async with http.events() as events:
            [last] = await events.until()
        assert last["event"] == "Problem"
        monkeypatch.setattr(store, "list_sessions", fail)
        answers = [await http.get(path) for path in ("/health", "/sessions/s/timeline")]
        monkeypatch.undo()
    assert [answer.status_code for answer in answers] == [503, 500]
    assert "db.internal" not in str([last, *(answer.text for answer in answers)])
    failures = [message for message in caplog.messages if message.startswith("a request failed")]
    assert ["db.internal refused" in message for message in failures] == [True] * 3


async def test_a_page_of_another_origin_cannot_post_with_its_users_cookie():
    async with serving(authorize=lambda _: True, cors_origins=["https://friend.test"]) as http:

        async def post(**headers):
            return await http.post("/sessions/s/inputs", content='{"input": "hi"}', headers=headers)

        assert (await post(origin="https://other.test")).status_code == 202  # no browser adds a bearer token by itself
        del http.headers["authorization"]
        for origin in "https://other.test", "null":
            assert problem(await post(origin=origin)) == (403, "cross_origin")
        for origin in "https://friend.test", f"http://127.0.0.1:{http.base_url.port}":
            assert (await post(origin=origin)).status_code == 202
        assert (await post(origin="https://proxy.test", **{"sec-fetch-site": "same-origin"})).status_code == 202
