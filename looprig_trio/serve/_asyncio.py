"""What an asyncio server, such as uvicorn, needs of an app that runs on Trio as the guest of its loop."""

import signal

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..aio import on_asyncio, runs_on_trio

FROM_ASYNCIO = "looprig.from_asyncio"
"""The key in the scope of a request that came through `answer_on_trio`."""

_CLIENT_LEFT = 499  # as nginx logs it


async def answer_on_trio(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Have `app` answer on Trio, while the server's `receive` and `send` stay on asyncio."""
    scope[FROM_ASYNCIO], begun = True, False

    async def note_and_send(message: Message) -> None:
        nonlocal begun
        begun = True
        await send(message)

    @runs_on_trio
    async def answer_a_request() -> None:
        await app(scope, on_asyncio(receive), on_asyncio(note_and_send))

    await answer_a_request()
    if not begun:  # which a site's `@app.middleware` would log as an error
        await Response(status_code=_CLIENT_LEFT)(scope, receive, send)


def uvicorn_server() -> object | None:
    """The `Server` of uvicorn, if that handles this process's signals.

    ASGI has no message that says that a server waits for its responses to end. This one's `should_exit` does.
    """
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return server if hasattr(server, "should_exit") else None
