"""An MCP server on stdio with no SDK, so it starts at once and can be as wrong as published ones are.

Its argument is JSON, with any of: `hello` (more fields for `initialize`), `newest` (it has no `initialize`), `tools`,
`pages` (for each cursor, a tool and the next), `echo` (a call gives its arguments back) and
`unknown` ("exit" or "ignore", for a method that it does not know).
A call's arguments say what it does: `result`, `die`, `error` (it is refused with that), and `tools` (a new list).
"""

import json
import sys

settings = json.loads(sys.argv[1])
tools = settings.get("tools", ["t"])


def send(**message):
    if "result" in message and settings.get("newest"):
        message["result"] |= {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


for line in sys.stdin:
    message = json.loads(line)
    method, arguments = message.get("method"), message.get("params", {}).get("arguments", {})
    if "id" not in message:
        continue
    if method == "server/discover" and settings.get("newest"):
        send(id=message["id"], result={"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}})
    elif method == "initialize" and not settings.get("newest"):
        hello = {
            "protocolVersion": "2024-11-05",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "", "version": ""},
        }
        send(id=message["id"], result=hello | settings.get("hello", {}))
    elif method == "tools/list" and "pages" in settings:
        if page := settings["pages"].get(message.get("params", {}).get("cursor", "first")):
            send(id=message["id"], result={"tools": [{"name": page[0]}], "nextCursor": page[1]})
        else:
            send(id=message["id"], error={"code": -32602, "message": "Invalid cursor"})
    elif "die" in arguments:
        sys.exit(1)
    elif method == "tools/list" and tools is not None:
        listed = [
            {"name": tool, "inputSchema": {"type": "object"}} if isinstance(tool, str) else tool for tool in tools
        ]
        send(id=message["id"], result={"tools": listed})
    elif "error" in arguments:
        send(id=message["id"], error=arguments["error"])
    elif method == "tools/call":
        if "tools" in arguments:
            tools = arguments["tools"]
            send(method="notifications/tools/list_changed")
        ran = {"content": [{"type": "text", "text": f"ran {message['params']['name']}"}]}
        if settings.get("echo"):
            ran["content"][0]["text"] = json.dumps(arguments)
        send(id=message["id"], result=arguments.get("result", ran))
    elif settings.get("unknown") == "exit":
        sys.exit("ValidationError")
    elif settings.get("unknown") != "ignore":
        send(id=message["id"], error={"code": -32601, "message": "Method not found"})
