"""What is said to an agent before its first prompt: the greeting, logging in, and opening its conversation."""

import re
from collections.abc import Mapping
from typing import Any

import trio
from acp import PROTOCOL_VERSION, schema
from pydantic import BaseModel

from .._base.logs import log
from ..errors import ModelError
from ..protocols import ForeignTurn
from ._agent import Agent, M

_A_KEY = re.compile("key|token", re.IGNORECASE)


async def open_session(agent: Agent, turn: ForeignTurn) -> None:
    servers: list[Any] = []
    if (server := await turn.delegation_server()) is not None:
        (program, *args), env = server
        agent.secrets += env.values()
        variables = [schema.EnvVariable(name=name, value=value) for name, value in env.items()]
        servers.append(schema.McpServerStdio(name="looprig", command=program, args=args, env=variables))
    with trio.move_on_after(agent.engine.start_timeout):
        request = schema.InitializeRequest(protocol_version=PROTOCOL_VERSION)
        hello = await agent.ask("initialize", request, schema.InitializeResponse)
        if hello.protocol_version != PROTOCOL_VERSION:
            raise agent.error(f"speaks version {hello.protocol_version} of ACP, and this engine {PROTOCOL_VERSION}")
        agent.abilities = hello.agent_capabilities or agent.abilities
        offered = agent.raw_result.get("authMethods")
        if isinstance(offered, list):
            agent.logins = [way for way in offered if isinstance(way, dict) and isinstance(way.get("id"), str)]
        if agent.engine.auth is not None:
            await _authenticate(agent, agent.engine.auth)
        if turn.session_ref is None or not await _reload(agent, turn, turn.session_ref, servers):
            new = schema.NewSessionRequest(cwd=str(agent.cwd), mcp_servers=servers)
            made = await _ask_logged_in(agent, "session/new", new, schema.NewSessionResponse)
            agent.session_id = made.session_id
        return
    agent.end(f"did not start in {agent.engine.start_timeout:g} s (start_timeout)")
    await agent.gone.wait()
    raise agent.failure()


async def _reload(agent: Agent, turn: ForeignTurn, session_id: str, servers: list[Any]) -> bool:
    """Have the agent resume or load its earlier conversation. Returns whether it did.

    Nobody listens to the agent yet, so the history that it replays is dropped.
    """
    where: dict[str, Any] = {"session_id": session_id, "cwd": str(agent.cwd), "mcp_servers": servers}
    sessions = agent.abilities.session_capabilities
    ways: list[tuple[str, BaseModel, type[BaseModel]]] = []
    if sessions is not None and sessions.resume is not None:
        ways.append(("session/resume", schema.ResumeSessionRequest(**where), schema.ResumeSessionResponse))
    if ways or agent.abilities.load_session:  # some agents offer to resume, and can only load
        ways.append(("session/load", schema.LoadSessionRequest(**where), schema.LoadSessionResponse))
    why = agent.error("cannot reload a session")
    for method, request, kind in ways:
        try:
            await _ask_logged_in(agent, method, request, kind)
        except ModelError as error:
            if agent.ending or agent.wants_login:  # the conversation is still there, for a later turn
                raise
            why = error
        else:
            agent.session_id = session_id
            return True
    log.warning("session %r: the loop %r starts a new conversation, as %s", turn.session_id, turn.loop_id, why)
    agent.forgot = True
    return False


async def _ask_logged_in(agent: Agent, method: str, request: BaseModel, kind: type[M]) -> M:
    try:
        return await agent.ask(method, request, kind)
    except ModelError:
        if not (agent.wants_login and await try_logins(agent)):
            raise
    return await agent.ask(method, request, kind)


async def try_logins(agent: Agent) -> bool:
    """Try each usable way to log the agent in, until one is accepted. Returns whether there was any to try.

    Only repeating the refused request shows whether it worked.
    """
    chosen = [agent.engine.auth] if agent.engine.auth else _usable_logins(agent.logins, agent.engine.env)
    for id in chosen:
        try:
            await _authenticate(agent, id)
            break
        except ModelError as error:
            log.warning("the login %r failed: %s", id, error)
    return bool(chosen)


async def _authenticate(agent: Agent, id: str) -> None:
    await agent.ask("authenticate", schema.AuthenticateRequest(method_id=id), schema.AuthenticateResponse)


def _usable_logins(logins: list[dict[str, Any]], env: Mapping[str, str]) -> list[str]:
    """The ids of the logins that `env` has the key for, surest first. Any other may wait for a person at a browser."""
    given = {name for name, value in env.items() if value}
    keys = set(filter(_A_KEY.search, given))
    exact, likely = [], []
    for login in logins:
        id, variables = login["id"], login.get("vars")
        if login.get("type") == "terminal":
            continue
        if isinstance(variables, list) and variables:
            if all(isinstance(v, dict) and (v.get("optional") or str(v.get("name")) in given) for v in variables):
                exact.append(id)
        elif any(key == id.upper().replace("-", "_") or key in str(login) for key in keys):
            exact.append(id)
        elif (keys and _A_KEY.search(id)) or len(logins) == 1:
            likely.append(id)
    return exact + likely
