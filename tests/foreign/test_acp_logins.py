"""Agents that want `authenticate`."""

import json

import pytest

import looprig_trio as lr
from looprig_trio import errors
from support import running

BROWSER = {"id": "oauth-personal", "name": "Log in with a browser"}
TERMINAL = {"id": "setup-key", "name": "Set up", "type": "terminal"}
OTHER_VARIABLE = {"id": "other", "name": "Other", "type": "env_var", "vars": [{"name": "OTHER_KEY"}]}
VARIABLE = {**OTHER_VARIABLE, "id": "mine", "vars": [{"name": "MY_KEY"}, {"name": "REGION", "optional": True}]}


def rig_of(vendor, logins, at="new", env=(("MY_KEY", "k"),), **options):
    return vendor.rig(env={"AGENT_LOGINS": json.dumps(logins), "AGENT_LOGIN_FOR": at, **dict(env)}, **options)


@pytest.mark.parametrize(
    ("logins", "at", "tried"),
    [
        ([BROWSER, OTHER_VARIABLE, VARIABLE], "new", ["mine"]),
        ([BROWSER, VARIABLE], "prompt", ["mine"]),
        ([BROWSER, VARIABLE], "", []),
        ([BROWSER, {"id": "some-key", "name": "?"}, {"id": "my-key", "name": "?"}], "new", ["my-key"]),
        ([BROWSER, {"id": "direct", "name": "?", "description": "Set MY_KEY"}], "new", ["direct"]),
        (
            [TERMINAL, {"id": "expired-key", "name": "?"}, {"id": "api-key", "name": "?"}],
            "new",
            ["expired-key", "api-key"],
        ),
        ([{"id": "stored", "name": "The only way"}], "new", ["stored"]),
    ],
)
async def test_an_agent_that_asks_is_logged_in_with_the_key_that_it_was_given(vendor, logins, at, tried):
    async with running(rig_of(vendor, logins, at)) as session:
        assert (await session.ask("say hello")).text == "hello"
    assert (vendor.noted("login"), vendor.noted("prompt")) == (tried, ["say hello"])


async def test_a_login_that_needs_a_person_is_used_only_if_it_is_named(vendor, caplog):
    logins = [BROWSER, TERMINAL, OTHER_VARIABLE]
    async with running(rig_of(vendor, logins)) as session:
        with pytest.raises(errors.TurnFailedError, match=r"set auth to one of \['oauth-personal', "):
            await session.ask("say hello")
    assert vendor.noted("login") == []
    async with running(rig_of(vendor, logins, auth="oauth-personal")) as session:
        assert (await session.ask("say hello")).text == "hello"
    async with running(rig_of(vendor, logins, auth="expired-key")) as session:
        with pytest.raises(errors.TurnFailedError, match="answered authenticate with an error"):
            await session.ask("say hello")
    assert "the key has expired" in caplog.text


async def test_being_logged_out_does_not_lose_the_conversation(vendor):
    store = lr.MemoryStore()
    async with running(rig_of(vendor, [VARIABLE], "load"), store) as session:
        await session.ask("say one")
    async with running(rig_of(vendor, [VARIABLE], "load", env={}), store) as session:
        with pytest.raises(errors.TurnFailedError, match="Log in"):
            await session.ask("say two")
    async with running(rig_of(vendor, [VARIABLE], "load"), store) as session:
        assert (await session.ask("recall")).text == "say one"
