"""`looprig serve`: a rig's sessions over HTTP, on Hypercorn."""

import asyncio
import gc
import os
import secrets
import socket

import click
import trio

import looprig_trio as lr

from ._shared import deps_option, load_deps, load_rig, store_option
from ._terminal import log_safely

_BACKLOG = 1024
_GC_THRESHOLD = 50_000  # with Python's default, the collector takes about half the time of a burst of conversations


@click.command()
@click.argument("spec", metavar="MODULE:RIG")
@store_option
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option(
    "--grace",
    type=click.FloatRange(0),
    default=5,
    show_default=True,
    metavar="SECONDS",
    help="How long running tools get after SIGTERM.",
)
@click.option(
    "--idle-timeout",
    type=click.FloatRange(0, min_open=True),
    default=300,
    show_default=True,
    metavar="SECONDS",
    help="How long a session that nobody uses stays open.",
)
@click.option(
    "--cors-origin",
    "origins",
    multiple=True,
    metavar="ORIGIN",
    help="Let this origin's pages call it. May be repeated.",
)
@click.option(
    "--page-sees", multiple=True, metavar="KEY", help="Show this value to AG-UI pages, as state. May be repeated."
)
@click.option(
    "--page-changes", multiple=True, metavar="KEY", help="Show them this value, and let them set it. May be repeated."
)
@deps_option
@click.option("--asyncio", "on_asyncio", is_flag=True, help="Run the rig's tools, models, hooks and deps on asyncio.")
def serve(
    spec: str,
    store: str,
    host: str,
    port: int,
    grace: float,
    idle_timeout: float,
    origins: tuple[str, ...],
    page_sees: tuple[str, ...],
    page_changes: tuple[str, ...],
    deps: str | None,
    on_asyncio: bool,
) -> None:
    """Serve a rig's sessions over HTTP.

    Requests need `Authorization: Bearer` with the token in LOOPRIG_TOKEN. If none is set, one is made and printed.
    """
    from ..serve import bearer_token, create_app, run_server  # here, since it needs an extra that other commands do not

    gc.set_threshold(_GC_THRESHOLD)  # first, so that the rig's module can set another
    rig, make_deps = load_rig(spec), load_deps(deps)
    log_safely()
    # Out of the environment, or a command that the agent runs could approve its own gates.
    given = os.environ.pop("LOOPRIG_TOKEN", "").strip()
    token = given or secrets.token_urlsafe(32)
    authorize = bearer_token(token)

    @lr.aio.runs_on_trio
    async def answer_requests(runtime: lr.Runtime, listener: socket.socket) -> None:
        app = create_app(
            runtime, authorize=authorize, cors_origins=origins, page_sees=page_sees, page_changes=page_changes
        )
        click.echo(f"Serving on {url_of(listener)}" + ("" if given else f"\nLOOPRIG_TOKEN={token}"))
        await run_server(app, listener)

    async def run(listener: socket.socket) -> None:
        opening = (lr.aio.open_runtime if on_asyncio else lr.open_runtime)(
            rig, store=store, deps=make_deps, grace=grace, idle_timeout=idle_timeout, handle_signals=True
        )
        async with opening as runtime:
            await answer_requests(runtime, listener)

    with listen(host, port) as listener:
        if on_asyncio:
            asyncio.run(run(listener))
        else:
            trio.run(run, listener)


def listen(host: str, port: int) -> socket.socket:
    """Open the listening socket.

    It is called before the store is opened, so that a server which cannot start takes no session from one that can.
    """
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise click.ClickException(f"cannot listen on {host!r}, port {port}: {error}") from error


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
