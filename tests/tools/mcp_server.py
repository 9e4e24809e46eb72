"""A real MCP server for the tests: `mcp_server.py DIRECTORY [PORT]`. It notes what happens to it in DIRECTORY.

Over HTTP it speaks only the newest protocol, unless DIRECTORY has a file `legacy` or `sse`.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import pydantic

pydantic.BaseModel.model_config["defer_build"] = True  # halves the time that the SDK takes to import

from mcp import types  # noqa: E402
from mcp.server import Server  # noqa: E402
from mcp.server.sse import SseServerTransport  # noqa: E402
from mcp.server.stdio import stdio_server  # noqa: E402
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged  # noqa: E402
from mcp.shared.exceptions import MCPError  # noqa: E402

notes = Path(sys.argv[1])
NAMES = ["echo", "die", "hang", "hanging", "fail", "refuse", "picture", "data", "spawn", "a.b", "a_b", "é" * 80]
STUBBORN = "trap '' TERM HUP; echo $$; exec sleep 120"
hanging = set()
changes = InMemorySubscriptionBus()


def note(name, text):
    with (notes / name).open("a") as file:
        print(text, file=file)


def text(value, **more):
    return types.CallToolResult(content=[types.TextContent(text=str(value))], **more)


async def list_tools(ctx, params):
    start = int(params.cursor) if params and params.cursor else 0
    tools = [types.Tool(name=name, input_schema={"type": "object"}) for name in NAMES[start : start + 5]]
    return types.ListToolsResult(tools=tools, next_cursor=str(start + 5) if start + 5 < len(NAMES) else None)


async def call_tool(ctx, params):
    note("calls", params.name)
    match params.name:
        case "echo" if "add" in params.arguments:
            NAMES.append(params.arguments["add"])
            await changes.publish(ToolsListChanged())  # only a client on the newest protocol hears this
        case "echo":
            await ctx.session.report_progress(1, 2)
            return text(params.arguments["text"] * params.arguments.get("times", 1))
        case "die":
            os._exit(1)
        case "hang":
            hanging.add(token := object())
            try:
                await anyio.sleep_forever()
            finally:
                hanging.remove(token)
        case "hanging":
            return text(len(hanging))
        case "fail":
            return text("no such city", is_error=True)
        case "refuse":
            raise MCPError(types.INVALID_PARAMS, "city is required")
        case "picture":
            kinds = "image/png", "image/svg+xml"
            return types.CallToolResult(content=[types.ImageContent(data="cG5n", mime_type=kind) for kind in kinds])
        case "data":
            return text(params.arguments["text"], structured_content={"degrees": 21})
        case "spawn":
            child = subprocess.Popen(["sh", "-c", STUBBORN], stdout=subprocess.PIPE)
            note("pids", int(child.stdout.readline()))
    return text(f"{params.name} {os.environ.get('GIVEN')} {os.environ.get('SECRET_KEY')}")


server = Server(
    "test", on_list_tools=list_tools, on_call_tool=call_tool, on_subscriptions_listen=ListenHandler(changes)
)


async def serve_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def sse_app():
    transport = SseServerTransport("/messages")

    async def app(scope, receive, send):
        if scope["type"] != "http":
            return
        if scope["path"] == "/messages":
            await transport.handle_post_message(scope, receive, send)
        elif scope["method"] == "GET":
            async with transport.connect_sse(scope, receive, send) as streams:
                await server.run(*streams, server.create_initialization_options())
        else:
            await refuse(send, 405)

    return app


async def refuse(send, status):
    await send({"type": "http.response.start", "status": status})
    await send({"type": "http.response.body"})


def serve_http(port):
    import uvicorn

    inner = sse_app() if (notes / "sse").exists() else server.streamable_http_app()
    newest = not ((notes / "sse").exists() or (notes / "legacy").exists())

    async def app(scope, receive, send):
        headers, status = dict(scope.get("headers", ())), None
        if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer right":
            status = 401
        elif scope["type"] == "http" and (b"mcp-method" in headers) != newest:
            status = 400
        elif scope["type"] == "http" and (notes / "status").exists():
            status = int((notes / "status").read_text())
        if status is None:
            return await inner(scope, receive, send)
        return await refuse(send, status)

    listener = socket.create_server(("127.0.0.1", port))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])


note("pids", os.getpid())
if len(sys.argv) > 2:
    serve_http(int(sys.argv[2]))
else:
    print("a banner that is no message", flush=True)
    anyio.run(serve_stdio)
