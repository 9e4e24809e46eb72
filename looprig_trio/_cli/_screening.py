"""The flags that say how a session's hooks get to see the text or the result that a command sends."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any, NamedTuple

import click
import trio

import looprig_trio as lr

from ._reading import with_client
from ._shared import deps_option, load_deps, load_rig, other_rig
from ._terminal import log_safely

_OPTIONS = [
    click.option("--rig", metavar="MODULE:RIG", help="The session's rig, whose hooks see it before it is stored."),
    deps_option,
    click.option("--asyncio", "on_asyncio", is_flag=True, help="Run the rig's hooks and deps on asyncio."),
    click.option(
        "--unscreened",
        is_flag=True,
        help="Send it though the session has hooks. It lies in the store as it is, until the owner applies them.",
    ),
]


class Screening(NamedTuple):
    """The rig whose hooks a command applies, if it has one."""

    rig: lr.Rig | None = None
    deps: Callable[[str], Any] | None = None
    on_asyncio: bool = False

    def with_client(self, store: str, id: str, job: Callable[[lr.Client], Awaitable[None]]) -> None:
        """Run a job for the session `id`, with a client that has the rig. It owns no session."""
        if (rig := self.rig) is None:
            with_client(store, job)
            return

        @lr.aio.runs_on_trio
        async def checked(client: lr.Client) -> None:
            # A client would act as if it had no rig, and ask for the flag that was just given.
            if (name := (await client.status(id)).rig) not in (None, rig.name):
                raise other_rig(id, name, rig)
            await job(client)

        async def main() -> None:
            async with (lr.aio.connect if self.on_asyncio else lr.connect)(store, rig=rig, deps=self.deps) as client:
                await checked(client)

        log_safely()  # only the log says why a hook failed
        if self.on_asyncio:
            asyncio.run(main())
        else:
            trio.run(main)


def screening_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags to a command, which gets `screening` and `unscreened`."""

    @wraps(command)
    def screened(rig: str | None, deps: str | None, on_asyncio: bool, **others: Any) -> None:
        if rig is None and (deps is not None or on_asyncio):
            raise click.UsageError("--deps and --asyncio are for the hooks of a --rig")
        if rig is not None and others["unscreened"]:
            raise click.UsageError("give --rig or --unscreened, and not both")
        command(screening=Screening(None if rig is None else load_rig(rig), load_deps(deps), on_asyncio), **others)

    decorated: Callable[..., None] = screened
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
