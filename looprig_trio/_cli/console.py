"""`looprig console`: the operator's page for a store, on loopback."""

import asyncio
import secrets
import socket

import click
import trio

import looprig_trio as lr

from ._shared import deps_option, load_deps, load_rig, store_option
from ._terminal import log_safely
from .serve import listen, url_of


@click.command()
@store_option
@click.option("--port", type=click.IntRange(0, 65535), default=8100, show_default=True, help="0 takes a free one.")
@click.option("--rig", "spec", metavar="MODULE:RIG", help="Apply this rig's hooks to what is sent to its sessions.")
@deps_option
@click.option("--asyncio", "on_asyncio", is_flag=True, help="Run the rig's hooks and deps on asyncio.")
@click.option(
    "--unscreened",
    is_flag=True,
    help="Send text and results though a session has hooks. They lie in the store as they are, until its owner "
    "applies them.",
)
def console(store: str, port: int, spec: str | None, deps: str | None, on_asyncio: bool, unscreened: bool) -> None:
    """Serve a page of the sessions, what waits for a person, and the trouble.

    It listens on 127.0.0.1, behind a token that it prints. It never runs a session.
    """
    from ..serve import run_console  # here, since it needs an extra that other commands do not

    if spec is None and (deps or on_asyncio):
        raise click.UsageError("--deps and --asyncio need --rig")
    rig, make_deps, token = load_rig(spec) if spec else None, load_deps(deps), secrets.token_urlsafe(32)
    log_safely()

    async def run(listener: socket.socket) -> None:
        async with (lr.aio.connect if on_asyncio else lr.connect)(store, rig=rig, deps=make_deps) as client:
            # In the fragment, which a browser sends to no server.
            click.echo(f"The console is at {url_of(listener)}/console#token={token}")
            await run_console(client, listener, token=token, unscreened=unscreened)

    with listen("127.0.0.1", port) as listener:
        if on_asyncio:
            asyncio.run(run(listener))
        else:
            trio.run(run, listener)
