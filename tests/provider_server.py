"""A model provider on loopback. It speaks chat completions, Responses and Messages, and is as strict as any.

    async with provider_server(Status(429), Says(ToolCall("add", {"a": 1})), Says("Done.")) as server:
        model = server.model("openai")

Each request takes the next of `server.replies`, or else `server.default`. A reply may be a function of the
`Received` request. Leaving the block fails the test if a request was rejected.
"""

import base64
import itertools
import json
import re
from contextlib import asynccontextmanager, suppress

import attrs
import h11
import trio

from looprig_trio.messages import Reasoning, ToolCall
from looprig_trio.models._commons import commons

PROVIDERS = ("openai", "anthropic")
PROTOCOLS = (*PROVIDERS, "responses")
_CHAT_FIELDS = {"role", "content", "tool_calls", "tool_call_id"}
# How a stream can end, other than properly.
HANG, KEEP_ALIVES, DROP = "hang", "keep-alives", "drop"


@attrs.frozen
class Status:
    code: int
    body: object = attrs.Factory(lambda: {"error": {"message": "scripted failure"}})
    headers: dict = attrs.Factory(dict)


@attrs.frozen
class Stream:
    """Events just as given: a dict is sent as JSON, and bytes as they are."""

    events: list
    then: str | None = None


class Says:
    """A reply in any protocol, of `str`, `ToolCall` and `Reasoning`, which is redacted if it has no text.

    With `finish=False` its last events are left out, and `error` is sent in their place if given.
    """

    def __init__(self, *parts, truncated=False, finish=True, error=None, then=None):
        self.parts, self.truncated, self.error, self.then = parts, truncated, error, then
        self.finish = finish and not error and not then

    def stream(self, provider, ids):
        events, ending = _EVENTS[provider](self, ids)
        error = [{"type": "error", "error": self.error}] if self.error else []
        return Stream(events + (ending if self.finish else error), self.then)


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def _pieces(text):
    return [text[start : start + 4] for start in range(0, len(text), 4)]


def _openai_events(says, ids):
    events, calls = [chunk(role="assistant", content="")], 0
    for part in says.parts:
        if isinstance(part, ToolCall):
            head = {"index": calls, "id": part.id or f"call_{next(ids)}", "function": {"name": part.name}}
            rest = [{"index": calls, "function": {"arguments": text}} for text in _pieces(part.arguments_json)]
            events += [chunk(tool_calls=[fragment]) for fragment in (head, *rest)]
            calls += 1
        elif isinstance(part, Reasoning):
            events += [chunk(reasoning_content=text) for text in _pieces(part.text)]
        else:
            events += [chunk(content=text) for text in _pieces(part)]
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}
    reason = "length" if says.truncated else "tool_calls" if calls else "stop"
    return events, [chunk(reason), {"choices": [], "usage": usage}, b"data: [DONE]\n\n"]


def _anthropic_events(says, ids):
    usage = {"input_tokens": 5, "cache_creation_input_tokens": 1, "cache_read_input_tokens": 4}
    events, reason = [{"type": "message_start", "message": {"usage": usage}}, {"type": "ping"}], "end_turn"
    for index, part in enumerate(says.parts):
        if isinstance(part, ToolCall):
            block = {"type": "tool_use", "id": part.id or f"toolu_{next(ids)}", "name": part.name, "input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": t} for t in _pieces(part.arguments_json)]
            reason = "tool_use"
        elif isinstance(part, Reasoning) and not part.text:
            block, deltas = {"type": "redacted_thinking", "data": part.data}, []
        elif isinstance(part, Reasoning):
            block = {"type": "thinking", "thinking": "", "signature": ""}
            deltas = [{"type": "thinking_delta", "thinking": text} for text in _pieces(part.text)]
            deltas += [{"type": "signature_delta", "signature": part.data}] if part.data else []
        else:
            block = {"type": "text", "text": ""}
            deltas = [{"type": "text_delta", "text": text} for text in _pieces(part)]
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    stop = {"stop_reason": "max_tokens" if says.truncated else reason}
    ending = [{"type": "message_delta", "delta": stop, "usage": {"output_tokens": 5}}, {"type": "message_stop"}]
    return events, ending


def item_events(index, item, *deltas):
    """An item of the Responses API: its start, its deltas as (event type, text), and the whole of it."""
    head = {key: item[key] for key in ("type", "id", "name", "call_id", "phase") if key in item}
    return [
        {"type": "response.output_item.added", "output_index": index, "item": head},
        *({"type": f"response.{kind}.delta", "output_index": index, "delta": text} for kind, text in deltas),
        {"type": "response.output_item.done", "output_index": index, "item": item},
    ]


def _responses_events(says, ids):
    events, output = [{"type": "response.created", "response": {"status": "in_progress"}}], []
    for index, part in enumerate(says.parts):
        if isinstance(part, ToolCall):
            kind, text, call_id = "function_call_arguments", part.arguments_json, part.id or f"call_{next(ids)}"
            item = {"type": "function_call", "id": f"fc_{index}", "call_id": call_id, "name": part.name}
            item["arguments"] = text
        elif isinstance(part, Reasoning):
            kind, text = "reasoning_summary_text", part.text
            item = {"type": "reasoning", "id": f"rs_{index}", "encrypted_content": part.data or None}
            item["summary"] = [{"type": "summary_text", "text": text}] if text else []
        else:
            kind, text = "output_text", part
            item = {"type": "message", "id": f"msg_{index}", "role": "assistant", "status": "completed"}
            item["content"] = [{"type": "output_text", "text": text, "annotations": []}]
        events += item_events(index, item, *((kind, piece) for piece in _pieces(text)))
        output.append(item)
    status = "incomplete" if says.truncated else "completed"
    usage = {"input_tokens": 10, "output_tokens": 5, "input_tokens_details": {"cached_tokens": 4}}
    return events, [{"type": f"response.{status}", "response": {"status": status, "output": output, "usage": usage}}]


_EVENTS = {"openai": _openai_events, "anthropic": _anthropic_events, "responses": _responses_events}


def _check_name(name):
    assert re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name), f"invalid tool name {name!r}"


def _check_image(media_type, data):
    assert media_type in ("image/png", "image/jpeg", "image/gif", "image/webp"), "unsupported image type"
    mark = media_type.removeprefix("image/").upper().replace("JPEG", "JFIF").encode()
    assert mark in base64.b64decode(data, validate=True)[:12], "an image that is not what it is said to be"


def _check_file(file):
    assert file["filename"].endswith(".pdf"), "a file of unknown type"
    assert file["file_data"].startswith("data:application/pdf;base64,JVBER"), "no PDF"


def _check_parameters(schema):
    assert schema.get("type") == "object", "a schema's root must be an object"
    assert not schema.keys() & {"anyOf", "oneOf", "allOf"}, "alternatives at a schema's root"


def _check_strict(node, *, all_required):
    if "$ref" in node:
        assert len(node) == 1, "$ref with siblings"
    assert node.keys() & {"type", "anyOf", "$ref"}, "a schema with no type"
    assert not node.keys() & {"oneOf", "not", "prefixItems", "uniqueItems"}, "unsupported keyword"
    assert all_required or not node.keys() & {"minimum", "maximum", "maxLength"}, "unsupported keyword"
    if node.get("type") == "object":
        assert node.get("additionalProperties") is False, "an open object"
        assert not all_required or set(node.get("required", ())) == set(node["properties"]), "optional fields"
    children = [*node.get("properties", {}).values(), *node.get("$defs", {}).values(), *node.get("anyOf", ())]
    for child in children + ([node["items"]] if "items" in node else []):
        _check_strict(child, all_required=all_required)


def _check_openai(body):
    assert body.get("tools") != [], "empty tools"
    assert "tools" in body or not body.keys() & {"tool_choice", "parallel_tool_calls"}, "no tools to choose"
    for tool in body.get("tools", ()):
        _check_name(tool["function"]["name"])
        _check_parameters(tool["function"]["parameters"])
    if wanted := body.get("response_format", {}).get("json_schema"):
        _check_parameters(wanted["schema"])
        if wanted["strict"]:
            _check_strict(wanted["schema"], all_required=True)
    used, unanswered, before = set(), [], "system"
    for position, message in enumerate(body["messages"]):
        role, content = message["role"], message["content"]
        assert role == "assistant" or message.keys() <= _CHAT_FIELDS, "unknown field"
        assert role != "system" or position == 0, "a late system message"
        assert role in ("tool", "system") or role != before, "roles must alternate"
        assert role != "assistant" or before != "system", "the user speaks first"
        assert role == "tool" or not unanswered, "a call with no result"
        assert message.get("tool_calls") != [], "empty tool_calls"
        if role == "tool":
            assert message["tool_call_id"] in unanswered, "a result with no call"
            unanswered.remove(message["tool_call_id"])
        assert content or (content is None and "tool_calls" in message), "empty content"
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content or ():
            if part["type"] == "text":
                assert part["text"].strip(), "blank text"
                continue
            assert role == "user", "an image or a file outside a user's message"
            if part["type"] == "file":
                _check_file(part["file"])
            else:
                _check_image(*part["image_url"]["url"].removeprefix("data:").split(";base64,"))
        for call in message.get("tool_calls", ()):
            assert 0 < len(call["id"]) <= 40, "invalid call id"
            assert call["id"] not in used, "repeated call id"
            _check_name(call["function"]["name"])
            assert isinstance(_parse(call["function"]["arguments"]), dict), "arguments are no object"
            used.add(call["id"])
            unanswered.append(call["id"])
        before = role
    assert before in ("user", "tool"), "the user speaks last"
    assert not unanswered, "a call with no result"


def _check_input(content):
    for part in [{"type": "input_text", "text": content}] if isinstance(content, str) else content:
        if part["type"] == "input_text":
            assert part["text"].strip(), "blank text"
        elif part["type"] == "input_file":
            _check_file(part)
        else:
            _check_image(*part["image_url"].removeprefix("data:").split(";base64,"))


def _check_responses(body):
    assert body["store"] is False, "the journal is the history"
    assert "tools" in body or not body.keys() & {"tool_choice", "parallel_tool_calls"}, "no tools to choose"
    for tool in body.get("tools", ()):
        if tool["type"] == "function":
            _check_name(tool["name"])
            _check_parameters(tool["parameters"])
            assert tool["strict"] is False, "a tool is strict by default"
    wanted = body.get("text", {}).get("format")
    if wanted == {"type": "json_object"}:
        assert "json" in str(body["input"]).lower(), "JSON mode, and no word of it in the input"
    elif wanted:
        _check_parameters(wanted["schema"])
        if wanted["strict"]:
            _check_strict(wanted["schema"], all_required=True)
    used, unanswered = set(), []
    for item, following in itertools.pairwise([*body["input"], {}]):
        if item["type"] == "reasoning":
            assert item.get("encrypted_content") or item.get("content"), "reasoning that was not stored"
            assert "id" in following, "reasoning without the item that followed it"
        elif item["type"] == "function_call":
            assert 0 < len(item["call_id"]) <= 64, "invalid call id"
            assert item["call_id"] not in used, "repeated call id"
            _check_name(item["name"])
            assert isinstance(_parse(item["arguments"]), dict), "arguments are no object"
            used.add(item["call_id"])
            unanswered.append(item["call_id"])
        elif item["type"] == "function_call_output":
            unanswered.remove(item["call_id"])
            _check_input(item["output"])
        elif item.get("role") == "user":
            assert not unanswered, "a call with no result"
            _check_input(item["content"])
    assert not unanswered, "a call with no result"


def _check_block(block, used):
    if block["type"] == "text":
        assert block["text"].strip(), "blank text"
    elif block["type"] == "image":
        _check_image(block["source"]["media_type"], block["source"]["data"])
    elif block["type"] == "document":
        assert block["source"]["media_type"] == "application/pdf", "unsupported document type"
    elif block["type"] == "tool_use":
        assert re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", block["id"]), "invalid call id"
        assert block["id"] not in used, "repeated call id"
        assert isinstance(block["input"], dict), "input is no object"
        _check_name(block["name"])
        used.add(block["id"])
    elif block["type"] == "tool_result":
        for inner in block["content"]:
            assert inner["type"] == "text" or not block.get("is_error"), "an error with more than text"
            _check_block(inner, used)
    elif block["type"] in ("thinking", "redacted_thinking"):
        assert block["signature" if block["type"] == "thinking" else "data"], "unsigned thinking"
        assert "cache_control" not in block, "thinking cannot be marked for the cache"


def _check_anthropic(body):
    messages, thinking = body["messages"], body.get("thinking", {})
    assert body["max_tokens"] > thinking.get("budget_tokens", 0), "max_tokens is within the thinking budget"
    assert body.get("tools") or "tool_choice" not in body, "no tools to choose"
    for tool in body.get("tools", ()):
        _check_name(tool["name"])
        if "type" not in tool:  # which only the server's own tools have
            _check_parameters(tool["input_schema"])
            assert all(re.fullmatch(r"[\w.-]{1,64}", key) for key in tool["input_schema"].get("properties", ()))
    if wanted := body.get("output_config", {}).get("format"):
        _check_strict(wanted["schema"], all_required=False)
    blocks = [*body.get("system", ()), *(block for message in messages for block in message["content"])]
    assert sum("cache_control" in item for item in (*blocks, *body.get("tools", ()))) <= 4, "too many marks"
    used, unanswered, turn_start = set(), [], None
    for block in blocks:
        _check_block(block, used)
    assert body.get("tools") or not used, "calls in the history, and no tools"
    assert len(messages) % 2 or messages[-1]["content"][-1]["type"] == "server_tool_use", "the user speaks last"
    for message, role in zip(messages, itertools.cycle(("user", "assistant"))):
        content = message["content"]
        assert message["role"] == role, "roles must alternate"
        assert content, "empty content"
        answered = [block["tool_use_id"] for block in content if block["type"] == "tool_result"]
        assert sorted(answered) == sorted(unanswered), "calls and results differ"
        assert all(block["type"] == "tool_result" for block in content[: len(answered)]), "results come first"
        unanswered = [block["id"] for block in content if block["type"] == "tool_use"]
        assert unanswered or "thinking" not in content[-1]["type"], "an answer that ends in thinking"
        if role == "assistant":
            turn_start = turn_start or content[0]
        elif not answered:
            turn_start = None
    if thinking.get("type") == "enabled" and turn_start:
        assert "thinking" in turn_start["type"], "a turn with thinking must start with it"


_CHECKS = {"openai": _check_openai, "anthropic": _check_anthropic, "responses": _check_responses}


def _parse(text):
    value = json.loads(text)
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # refuses NaN and lone surrogates
    return value


@attrs.frozen
class Received:
    provider: str
    target: str
    headers: dict
    body: dict
    time: float


class ProviderServer:
    def __init__(self, port, replies):
        self.url = f"http://127.0.0.1:{port}"
        self.replies, self.default = list(replies), Says("Hello.")
        self.requests, self.rejected = [], []
        self.connections = self.open_connections = 0
        self._ids = itertools.count(1)
        self._chat_fields = set(_CHAT_FIELDS)  # and, in time, those of its own deltas

    def model(self, provider, **options):
        """An adapter that talks to this server."""
        if provider != "anthropic":
            from looprig_trio.models.openai import OpenAIModel, OpenAIResponsesModel

            adapter = OpenAIModel if provider == "openai" else OpenAIResponsesModel
            return adapter("mock-model", base_url=f"{self.url}/v1", **options)
        from looprig_trio.models.anthropic import AnthropicModel

        return AnthropicModel("mock-model", base_url=self.url, **options)

    async def wait_until(self, condition):
        with trio.fail_after(30):
            while not condition():  # noqa: ASYNC110
                await trio.sleep(0.005)

    def _reply_to(self, head, content):
        provider = "openai" if b"/chat/completions" in head.target else "anthropic"
        provider = "responses" if b"/responses" in head.target else provider
        try:
            body = _parse(content.decode())
            assert body["stream"] is True, "only streams are served"
            _CHECKS[provider](body)
            assert all(message.keys() <= self._chat_fields for message in body.get("messages", ())), "unknown field"
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            self.rejected.append(f"{error!r} in {content[:2000]!r}")
            return Status(400, {"error": {"type": "invalid_request_error", "message": repr(error)}})
        headers = {name.decode(): value.decode() for name, value in head.headers}
        self.requests.append(request := Received(provider, head.target.decode(), headers, body, trio.current_time()))
        reply = self.replies.pop(0) if self.replies else self.default
        reply = reply(request) if callable(reply) else reply
        reply = reply.stream(provider, self._ids) if isinstance(reply, Says) else reply
        for event in reply.events if isinstance(reply, Stream) else ():
            for choice in event.get("choices", ()) if isinstance(event, dict) else ():
                self._chat_fields.update(choice.get("delta", ()))
        return reply

    async def _serve(self, stream):
        self.connections += 1
        self.open_connections += 1
        http = h11.Connection(h11.SERVER)
        try:
            with suppress(trio.BrokenResourceError, h11.RemoteProtocolError):
                while request := await _receive(stream, http):
                    if not await _send(stream, http, self._reply_to(*request)):
                        break
                    http.start_next_cycle()
        finally:
            self.open_connections -= 1


async def _receive(stream, http):
    head, content = None, bytearray()
    while not isinstance(event := http.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            http.receive_data(await stream.receive_some())
        elif isinstance(event, h11.ConnectionClosed):
            return None
        elif isinstance(event, h11.Request):
            head = event
        else:
            content += event.data
    return head, bytes(content)


def _sse(event):
    if isinstance(event, bytes):
        return event
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


async def _send(stream, http, reply):
    """Whether the connection can be used again."""
    if isinstance(reply, Status):
        code, headers, then = reply.code, {"content-type": "application/json", **reply.headers}, None
        pieces = [reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()]
    else:
        code, headers, then = 200, {"content-type": "text/event-stream"}, reply.then
        pieces = [_sse(event) for event in reply.events]
    events = [h11.Response(status_code=code, headers=list(headers.items()))]
    events += [h11.Data(piece) for piece in pieces] + ([] if then else [h11.EndOfMessage()])
    await stream.send_all(b"".join(http.send(event) for event in events))
    if then == HANG:
        await stream.receive_some()
    while then == KEEP_ALIVES:
        idle = b": waiting\n\n" + _sse({"type": "ping"}) + _sse(chunk(content=""))
        await stream.send_all(http.send(h11.Data(idle)))
        await trio.sleep(0.01)
    return not then


@asynccontextmanager
async def provider_server(*replies):
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    server = ProviderServer(listeners[0].socket.getsockname()[1], replies)
    async with trio.open_nursery() as nursery:
        await nursery.start(trio.serve_listeners, server._serve, listeners)
        yield server
        nursery.cancel_scope.cancel()
    commons().holds.clear()  # a later server may get this port
    assert not server.rejected
