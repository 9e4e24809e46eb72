"""Filters, trouble and other rigs' sessions, and what the console lists for whom."""

import time

import pytest
from starlette.exceptions import HTTPException

import looprig_trio as lr
from looprig_trio.serve._console import visible
from looprig_trio.testing import FunctionModel
from serve.helpers import gated, obey, problem, serving


async def pages(client, path="/sessions", **query):
    found, after = [], ""
    while after is not None:
        page = (await client.get(path, params=query | {"after": after})).json()
        found.append([each["id"] for each in page["sessions"]])
        after = page["next"]
    return found


async def create(client, *ids):
    for id in ids:
        await client.runtime.ref(id).set_values(id=id)
        time.sleep(0.001)


async def test_filters_and_dismissal():
    async with serving() as client:
        await create(client, "a/1", "a/2", "b:1")
        await client.ask("fail", id="a/1")
        await client.submit("gated x", id="a/2")
        await client.status_when(lambda status: status["gates"], "a/2")
        for query, ids in [
            ({"prefix": "a/"}, ["a/1", "a/2"]),
            ({"rig": "other"}, []),
            ({"rig": "main", "where": '{"id": "b:1"}'}, ["b:1"]),
            ({"has_gates": "true"}, ["a/2"]),
            ({"has_gates": "false", "has_trouble": "false"}, ["b:1"]),
            ({"order": "updated"}, ["a/2", "a/1", "b:1"]),
        ]:
            assert await pages(client, **query) == [ids], query
        for query in "where=[]", "where={", 'where={"a":[]}', 'where={"a":NaN}', "has_gates=1", "order=x":
            assert problem(await client.get(f"/sessions?{query}")) == (400, "invalid_argument"), query
        for after in "a/1", "nan:a", "1:", "1:%00":
            assert problem(await client.get(f"/sessions?order=updated&after={after}")) == (400, "invalid_argument")

        status = await client.read("/sessions/a/1/status")
        [trouble] = status["trouble"]
        assert (status["rig"], trouble["kind"], trouble["is_step"]) == ("main", "failed_turn", False)
        assert isinstance(status["usage_by_model"], dict)
        for was_there in True, False:
            response = await client.post(f"/sessions/a/1/trouble/{trouble['id']}/dismiss")
            assert response.json() == {"dismissed": was_there}


async def test_a_cursor_outlasts_its_session():
    async with serving() as client:
        await create(client, "a", "b:1", "c")
        after = (await client.read("/sessions?order=updated&limit=2"))["next"]
        await client.runtime.ref("b:1").delete()
        page = (await client.get("/sessions", params={"order": "updated", "after": after})).json()
        assert [each["id"] for each in page["sessions"]] == ["a"]


async def test_another_rigs_session_gets_the_command_in_its_inbox():
    store = lr.MemoryStore()
    async with lr.open_runtime(
        lr.Rig(lr.Loop("other", model=FunctionModel(obey), tools=[gated])), store=store
    ) as other:
        await other.ref("s").ask("hi")
    async with serving(store=store) as client:
        assert problem(await client.post("/sessions/s/inputs", json={"input": "again"})) == (409, "no_owner")
        status = await client.read("/sessions/s/status")
        assert (status["rig"], status["has_mail"], status["holder"]) == ("other", True, None)
        assert problem(await client.post("/sessions/s/fork")) == (409, "other_rig")


async def test_a_tenants_pages_are_whole_and_bounded_and_name_nobody_else(monkeypatch):
    monkeypatch.setattr(visible, "_LOOKED_AT", 4)
    asked = []

    def authorize(request):
        asked.append(request.url.path)
        return request.url.path.startswith(("/sessions/acme/", "/console/sessions"))

    async with serving(authorize=authorize) as client:
        await create(client, "acme/1", *(f"globex/{n}" for n in range(9)), "acme/2", "acme/3", "acme/4", "globex/9")
        found = await pages(client, "/console/sessions", limit=2)
        assert [id for page in found for id in page] == ["acme/4", "acme/3", "acme/2", "acme/1"]
        assert [] in found
        asked.clear()
        first = await client.get("/console/sessions")
        assert "globex" not in first.text
        assert len(asked) == 4 + 3
        assert await pages(client, "/console/sessions", prefix="glob") == [[]]
        assert problem(await client.get("/console/session?id=globex/1")) == (401, "unauthorized")


@pytest.mark.parametrize(
    "authorize",
    [
        lambda request: "id" in request.path_params,
        lambda request: request.path_params.get("id", "").startswith("chat-"),
        lambda request: request.url.path != "/sessions",
    ],
)
async def test_ids_that_are_secrets_are_not_listed(authorize):
    async with serving(authorize=authorize) as client:
        await create(client, "chat-unguessable")
        assert problem(await client.get("/console/sessions")) == (401, "unauthorized")
    async with serving(console=False) as client:
        assert problem(await client.get("/console")) == (404, "not_found")


@pytest.mark.parametrize(
    ("status", "headers", "page", "list"),
    [
        (403, {}, 200, 403),
        (303, {"Location": "/login"}, 303, 303),
        (401, {"WWW-Authenticate": "Basic"}, 401, 401),
        (503, {}, 503, 503),
    ],
)
async def test_the_page_gets_only_a_refusal_that_a_browser_can_act_on(status, headers, page, list):
    def authorize(request):
        raise HTTPException(status, "no", headers)

    async with serving(authorize=authorize) as client:
        await create(client, "hidden")
        assert (await client.get("/console")).status_code == page
        response = await client.get("/console/sessions")
        assert (response.status_code, "hidden" in response.text) == (list, False)
