"""Servers that take less than the protocol allows, and say so in their own words."""

import dataclasses
import itertools
import json

import pytest

import looprig_trio as lr
from looprig_trio.errors import ModelError
from looprig_trio.messages import AssistantMessage, Image, ToolCall, ToolResult, UserMessage
from looprig_trio.models import Fallback
from provider_server import DROP, Says, Status, provider_server

STEP = [UserMessage("Go"), AssistantMessage(ToolCall("add", {"a": 7}, id="c1")), ToolResult("c1", "eight")]
ADD = lr.protocols.Tool(name="add", description="Add.", schema={"type": "object"}, run=None)
NUMBER = {"type": "integer"}
NO_SCHEMA = "This response_format type is unavailable now"
WANTS_TOOLS = "The toolConfig field must be defined when using toolUse and toolResult content blocks."
NO_CHOICE = "litellm.UnsupportedParamsError: Bedrock doesn't support tool_choice=none."
ORDER = "Unexpected role 'user' after role 'tool'"
ALTERNATE = "conversation roles must alternate user and assistant roles except for tool calls and results."


def refusal(message, status=400, **fields):
    return Status(status, {"error": {"message": message, **fields}}, {"x-should-retry": "false"})


def format_of(request):
    body = request.body
    wanted = body.get("response_format") or (body.get("text") or body.get("output_config") or {}).get("format")
    return wanted and wanted["type"]


def roles(request):
    """As a gateway to chat completions would have them."""
    found = []
    for item in request.body.get("messages") or request.body["input"]:
        blocks = item["content"] if request.provider == "anthropic" else [item]
        for block in blocks:
            is_result = block.get("type") in ("tool_result", "function_call_output")
            found.append("tool" if is_result else item.get("role", "assistant"))
    return found


def has_user_after_result(request):
    return ("tool", "user") in itertools.pairwise(roles(request))


def three(request):
    return Says('{"value": 3}' if format_of(request) else "3")


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (400, NO_SCHEMA),
        (400, "This model does not support response format `json_schema`."),
        (400, "'response_format.type' : value is not one of the allowed values ['text','json_object']"),
        (400, "Invalid parameter: 'text.format' of type 'json_schema' is not supported with model version `x`."),
        (422, {"detail": [{"loc": ["body", "response_format", "type"], "msg": "Input should be 'text'"}]}),
        (405, "json_schema response format is not supported for model: x"),
        (404, "No endpoints found that can handle the requested parameters."),
        (500, "Structured outputs are not supported by this backend"),
    ],
)
async def test_a_server_that_takes_no_schema_is_asked_for_json(server, caller, status, said):
    server.default = lambda request: refusal(said, status) if format_of(request) == "json_schema" else three(request)
    async with server.model("openai"):
        for call in caller(), caller():
            assert (await call(server.model("openai"), output_schema=NUMBER)).message.text == call.text == "3"
    assert list(map(format_of, server.requests)) == ["json_schema", "json_object", "json_object"]
    assert '"value"' in server.requests[-1].body["messages"][0]["content"]


async def test_a_server_that_takes_no_format_is_asked_in_words(server, protocol, caller):
    no = refusal("Unsupported value.", param="output_config" if protocol == "anthropic" else "response_format")
    server.default = lambda request: no if format_of(request) else three(request)
    async with server.model(protocol) as model:
        for call in caller(), caller():
            assert (await call(model, output_schema=NUMBER)).message.text == call.text == "3"
    between = [] if protocol == "anthropic" else ["json_object"]
    assert list(map(format_of, server.requests)) == ["json_schema", *between, None, None]
    assert "integer" in str(server.requests[-1].body)


@pytest.mark.parametrize(
    "no",
    [
        refusal("The compiled grammar is too large. Simplify your tool schemas or reduce the number of strict tools."),
        refusal("The provided JSON schema contains features not supported by xgrammar."),
        refusal("Invalid schema for response_format 'answer': In context=(), 'if' is not permitted."),
        Says(error={"message": "JSON schema conversion failed"}),
        refusal("The grammar worker has died", 500),
        refusal("Schema is too complex for compilation."),
        refusal("The specified schema produces a constraint that has too many states for serving."),
        refusal("Grammar compilation timed out."),
        refusal('Grammar error: Unimplemented keys: ["uniqueItems"]'),
        refusal("output_format: for 'array' type, 'minItems' values other than 0 or 1 are not supported"),
    ],
)
async def test_one_schema_that_is_refused_says_nothing_of_the_next(server, call, no):
    server.replies.append(no)
    server.default = three
    async with server.model("openai") as model:
        for _ in range(2):
            assert (await call(model, output_schema=NUMBER)).message.text == "3"
    assert list(map(format_of, server.requests)) == ["json_schema", "json_object", "json_schema"]


async def test_a_format_that_is_refused_beside_tools_is_still_used_without_them(server, call):
    no = refusal("Function calling with a response mime type: 'application/json' is unsupported")
    server.default = lambda request: no if format_of(request) and "tools" in request.body else three(request)
    async with server.model("openai", schema_beside_tools=True) as model:
        for tools in [ADD], [], [ADD]:
            assert (await call(model, output_schema=NUMBER, tools=tools)).message.text == "3"
    assert list(map(format_of, server.requests)) == ["json_schema", None, "json_schema", None]


@pytest.mark.parametrize("protocol", ["openai", "responses"])
@pytest.mark.parametrize("said", [WANTS_TOOLS, "Anthropic doesn't support tool calling without `tools=` param"])
async def test_old_calls_get_stand_ins_that_may_not_be_called(server, protocol, call, said):
    server.default = lambda request: Says("Fine.") if "tools" in request.body else refusal(said)
    async with server.model(protocol, extra_body={"tool_choice": "required"}) as model:
        for tools in [], [], [ADD]:
            await call(model, *STEP, tools=tools)
    assert [request.body.get("tool_choice") for request in server.requests] == [None, "none", "none", "required"]


@pytest.mark.parametrize("heeds", [True, False])
async def test_old_calls_become_text_if_the_server_cannot_be_told_to_call_nothing(server, protocol, heeds):
    def gateway(request):
        if "tool" not in roles(request):
            return Says("Fine.")
        if "tools" not in request.body:
            return refusal(WANTS_TOOLS)
        return refusal(NO_CHOICE) if heeds else Says(ToolCall("add"))

    server.default = gateway
    async with lr.open_runtime(lr.Rig(lr.Loop("a", model=server.model(protocol))), store=lr.MemoryStore()) as runtime:
        session = await runtime.session(history=STEP)
        assert (await session.ask("And?")).text == "Fine."
        assert [message.role for message in await session.history()][3:] == ["user", "assistant"]
    assert all(word in json.dumps(server.requests[-1].body) for word in ("Called add", "7", "eight"))


@pytest.mark.parametrize(
    "no",
    [
        refusal(ORDER),
        refusal(f"Jinja Exception: After the optional system message, {ALTERNATE}", 500),
        refusal("Conversation blocks and tool result blocks cannot be provided in the same turn."),
        Says(error={"message": f"Error rendering prompt with jinja template: {ALTERNATE}"}),
    ],
)
async def test_a_reply_is_put_between_a_result_and_the_user(server, protocol, call, no):
    server.default = lambda request: no if has_user_after_result(request) else Says("Fine.")
    async with server.model(protocol) as model:
        for _ in range(2):
            assert (await call(model, *STEP, UserMessage("Stop"))).message.text == "Fine."
        await call(model, *STEP)
    assert [roles(request)[-2:] for request in server.requests[1:]] == [["assistant", "user"]] * 2 + [
        ["assistant", "tool"]
    ]


async def test_a_results_image_still_reaches_such_a_server(server, call):
    server.default = lambda request: refusal(ORDER) if has_user_after_result(request) else Says("Fine.")
    image = Image(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1\x08\2\0\0\0" + bytes(16))
    await call(server.model("openai"), *STEP[:2], ToolResult("c1", image), tools=[ADD])
    assert server.requests[-1].body["messages"][-1]["content"][-1]["type"] == "image_url"


async def test_all_of_them_at_once_in_a_turn_and_in_a_summary(server, protocol):
    @dataclasses.dataclass
    class Verdict:
        spam: bool

    def strict(request):
        rules = [
            (has_user_after_result(request), ORDER),
            (format_of(request), NO_SCHEMA),
            ("tool" in roles(request) and "tools" not in request.body, WANTS_TOOLS),
            ("tool_choice" in request.body, NO_CHOICE),
        ]
        return next((refusal(said) for broken, said in rules if broken), Says('{"spam": true}'))

    server.default = strict
    rig = lr.Rig(lr.Loop("a", model=server.model(protocol), output=Verdict), limits=lr.Limits(model_retries=0))
    async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        session = await runtime.session(history=[UserMessage("Long. " * 2000), *STEP[1:]])
        assert (await session.ask("Spam?")).output == Verdict(spam=True)
        asked = len(server.requests)
        assert (await session.ask("Sure?")).output == Verdict(spam=True)
        await session.compact()
    assert len(server.requests) == asked + 2


@pytest.mark.parametrize(
    "no",
    [
        refusal("temperature must be at most 2"),
        refusal("Invalid JSON schema for function 'add'"),
        refusal("Generated JSON does not match the JSON schema", code="json_validate_failed"),
        refusal("With this response_format the prompt is too long"),
        refusal("output_config.effort: Extra inputs are not permitted"),
        refusal(NO_SCHEMA, 403),
        refusal(ORDER),
        refusal(WANTS_TOOLS),
        Says("Half", error={"message": NO_SCHEMA}),
    ],
)
async def test_a_failure_that_is_about_something_else_changes_nothing(server, call, no):
    server.default = no
    with pytest.raises(ModelError):
        await call(server.model("openai"), output_schema=NUMBER)
    assert len(server.requests) == 1


async def test_changes_that_did_not_help_are_forgotten(server, call):
    server.replies += [refusal("seed: bad value, in {'response_format': ...}")] * 3
    async with server.model("openai") as model:
        with pytest.raises(ModelError, match="seed"):
            await call(model, output_schema=NUMBER)
        await call(model, output_schema=NUMBER)
    assert list(map(format_of, server.requests)) == ["json_schema", "json_object", None, "json_schema"]


def quota(name):
    return {"message": "You exceeded your current quota.", "details": [{"violations": [{"quotaId": name}]}]}


async def test_what_waiting_cannot_mend_is_not_retryable(server, protocol, call):
    cases = [
        ({"type": "rate_limit_error", "details": {"error_code": "contract_spend_limit_reached"}}, False),
        ({"type": "rate_limit_error", "error_code": "enforced_spend_limit_reached"}, False),
        ({"code": "credit_balance_exhausted"}, False),
        ({"type": "usage_limit_reached"}, False),
        ({"type": "exceeded_current_quota_error"}, False),
        ({"message": "Your billing account has exceeded its monthly spending cap."}, False),
        ({"message": "Provider returned error", "metadata": {"raw": '{"code": "insufficient_quota"}'}}, False),
        ({"message": "Rate limit exceeded: free-models-per-day."}, False),
        ({"message": "Weekly usage limit reached."}, False),
        ({"message": "See https://example.com/error-code#token-limit", "code": "insufficient_quota"}, True),
        ({"message": "You exceeded your limit of concurrent requests.", "type": "INSUFFICIENT QUOTA"}, True),
        (quota("GenerateRequestsPerDayPerProjectPerModel"), False),
        (quota("GenerateRequestsPerMinutePerProjectPerModel"), True),
        ({"type": "rate_limit_error", "error_code": "ramp_limit_exceeded"}, True),
        ({"message": "Rate limit reached. Upgrade at /settings/billing", "code": "rate_limit_exceeded"}, True),
    ]
    async with server.model(protocol) as model:
        for error, retryable in cases:
            for server.default in Status(429, {"error": error}), Says("Half", error=error):
                with pytest.raises(ModelError) as caught:
                    await call(model)
                assert caught.value.retryable == retryable, error


async def test_the_wait_that_gemini_asks_for_in_the_body_counts(server, call):
    server.default = Status(429, [{"error": {"message": "Slow down.", "details": [{}, {"retryDelay": "26.5s"}]}}])
    async with server.model("openai") as model:
        with pytest.raises(ModelError) as caught:
            await call(model)
    assert caught.value.retry_after == 26.5


async def test_the_servers_word_on_retrying_counts_for_more_than_its_status(server, protocol, call):
    no = {"x-should-retry": "false", "retry-after": "30"}
    cases = [
        (Status(429, headers=no), False),  # which holds back none of the later ones
        (Status(529, headers=no), False),
        (Status(200, b"data: {}\n\n", no), False),
        (Status(400, headers={"x-should-retry": "true"}), True),
        (Says("Half", then=DROP), True),
    ]
    async with server.model(protocol) as model:
        for server.default, retryable in cases:
            with pytest.raises(ModelError) as caught:
                await call(model)
            assert (caught.value.retryable, caught.value.retry_after) == (retryable, None)
    assert len(server.requests) == len(cases)


async def test_a_retry_of_a_fallback_passes_over_the_model_that_said_not_to(server):
    server.default = Status(429, {"error": {"code": "insufficient_quota"}})
    async with provider_server(Status(503, headers={"retry-after": "0"})) as other:
        rig = lr.Rig(lr.Loop("a", model=Fallback(server.model("openai"), other.model("anthropic"))))
        async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
            session = await runtime.session()
            assert (await session.ask("Go")).text == "Hello."
            assert (len(server.requests), len(other.requests)) == (1, 2)
            await session.ask("Again")
    assert len(server.requests) == 2
