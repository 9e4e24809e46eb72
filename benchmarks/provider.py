"""A loopback server that streams chat completions. Run alone, it prints its URL and serves until Ctrl-C."""

import json
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from workloads import DELTA

# A real provider's deltas arrive one to a read. Sent in a burst, they would share the cost of waking the client.
DELTA_INTERVAL = 0.001


def reply_to(messages):
    """The deltas of the reply, and its finish reason."""
    last = messages[-1]
    if last["role"] == "tool":
        return [{"content": f"{last['content']}, after {len(messages)} messages"}], "stop"
    if last["content"].startswith("stream "):
        return [{"content": DELTA}] * int(last["content"].removeprefix("stream ")), "stop"
    function = {"name": "add", "arguments": '{"a":1,"b":2}'}
    call = {"index": 0, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
    return [{"tool_calls": [call]}], "tool_calls"


def chunk(choices, **more):
    fields = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "mock"}
    return json.dumps(fields | {"choices": choices} | more)


def choice(delta, finish_reason=None):
    return chunk([{"index": 0, "delta": delta, "finish_reason": finish_reason}])


def framed(*events):
    body = "".join(f"data: {event}\n\n" for event in events).encode()
    return b"%x\r\n%s\r\n" % (len(body), body)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        deltas, reason = reply_to(json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"])
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        self.wfile.write(framed(choice({"role": "assistant", "content": ""})))
        for delta in deltas:
            time.sleep(DELTA_INTERVAL)
            self.wfile.write(framed(choice(delta)))
        usage = {"prompt_tokens": 1, "completion_tokens": len(deltas), "total_tokens": 1 + len(deltas)}
        self.wfile.write(framed(choice({}, reason), chunk([], usage=usage), "[DONE]") + b"0\r\n\r\n")

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass


@contextmanager
def provider():
    """The URL of a server that lasts for the block."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


if __name__ == "__main__":
    with provider() as url, suppress(KeyboardInterrupt):
        print(url, flush=True)
        threading.Event().wait()
