import email.utils
import time
import traceback

import pytest
import trio

from looprig_trio.errors import DefinitionError, ModelError
from looprig_trio.models.anthropic import AnthropicModel
from looprig_trio.models.openai import OpenAIModel
from provider_server import ProviderServer, Says, Status

KEY = "sk-0123456789abcdef"


@pytest.fixture
def failure(server, provider, call):
    async def failure(reply, **options):
        server.default = reply
        with pytest.raises(ModelError, match="mock-model") as caught:
            await call(server.model(provider, **options))
        assert len(server.requests) == 1
        return caught.value

    return failure


@pytest.mark.parametrize(
    ("status", "retryable"), [(400, False), (401, False), (404, False), (408, True), (429, True), (529, True)]
)
async def test_a_status_says_whether_to_try_again(failure, status, retryable):
    error = await failure(Status(status))
    assert (error.status, error.retryable, error.too_long, error.retry_after) == (
        status,
        retryable,
        False,
        None,
    )
    assert f"HTTP {status}" in str(error)
    assert "scripted failure" in str(error)


async def test_a_spent_quota_is_final(failure):
    assert not (await failure(Status(429, {"error": {"code": "insufficient_quota"}}))).retryable


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "7", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        *(({"retry-after": odd}, None) for odd in ("nan", "-1", "soon")),
    ],
)
async def test_retry_after(failure, headers, seconds):
    assert (await failure(Status(429, headers=headers))).retry_after == seconds


async def test_retry_after_a_date(failure):
    date = email.utils.formatdate(time.time() + 1000, usegmt=True)
    assert 800 < (await failure(Status(503, headers={"retry-after": date}))).retry_after <= 1000


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, {"error": {"message": "Too much.", "code": "context_length_exceeded"}}),
        (400, {"type": "error", "error": {"message": "prompt is too long: 210000 tokens > 200000 maximum"}}),
        (500, {"error": {"code": 500, "message": "the request exceeds the available context size"}}),
        (400, {"object": "error", "message": "This model's maximum context length is 4096 tokens."}),
        (
            400,
            {"error": {"message": "The prompt (length 9000) is longer than the maximum model length of 4096"}},
        ),
        (413, b"<html>Too large</html>"),
    ],
)
async def test_context_overflow(failure, status, body):
    error = await failure(Status(status, body))
    assert error.too_long
    assert not error.retryable


@pytest.mark.parametrize(
    ("event", "retryable", "too_long"),
    [
        ({"type": "overloaded_error", "message": "Busy"}, True, False),
        ({"type": "invalid_request_error", "message": "Busy"}, False, False),
        ({"code": 403, "message": "Busy"}, False, False),
        ({"type": "exceed_context_size_error", "message": "Busy"}, False, True),
        ("Busy", True, False),
    ],
)
async def test_an_error_inside_a_stream(failure, event, retryable, too_long):
    error = await failure(Says("Half", error=event))
    assert (error.retryable, error.too_long) == (retryable, too_long)
    assert "Busy" in str(error)


@pytest.mark.parametrize(
    ("body", "said"),
    [(b"<html>Sign in</html>", "check base_url"), ({"error": "No such route"}, "No such route")],
)
async def test_a_200_that_is_no_stream(failure, body, said):
    assert said in str(await failure(Status(200, body)))


@pytest.mark.parametrize("in_stream", [False, True])
async def test_errors_are_one_short_line_without_the_key(failure, in_stream):
    said = {"message": f"Bad key {KEY}\n\x1b[2J" + "x" * 50_000}
    error = await failure(Says(error=said) if in_stream else Status(401, {"error": said}), api_key=f"{KEY}\n")
    assert KEY not in "".join(traceback.format_exception(error)) + repr(error)
    assert str(error).isprintable()
    assert len(str(error)) < 1100


async def test_a_key_that_is_no_header_is_not_shown(server, provider, call):
    with pytest.raises(ModelError) as caught:
        await call(server.model(provider, api_key=f"{KEY}\nmore"))
    assert KEY not in str(caught.value)


async def test_no_server(provider, call):
    with trio.socket.socket() as not_listening:
        await not_listening.bind(("127.0.0.1", 0))
        port = not_listening.getsockname()[1]
        with pytest.raises(ModelError, match=f"no answer from 127.0.0.1:{port}") as caught:
            await call(ProviderServer(port, ()).model(provider))
    assert caught.value.retryable


@pytest.mark.parametrize("adapter", [OpenAIModel, AnthropicModel])
@pytest.mark.parametrize(
    "options",
    [
        {"name": ""},
        {"base_url": "localhost:1"},
        {"client": object()},
        {"extra_body": {"a": object()}},
        {"max_stream_bytes": 0},
    ],
)
def test_bad_options_name_the_field(adapter, options):
    with pytest.raises(DefinitionError) as caught:
        adapter(**{"name": "some-model", **options})
    assert [caught.value.field] == list(options)


def test_bad_thinking_settings():
    with pytest.raises(DefinitionError, match="thinking: must be"):
        AnthropicModel("some-model", thinking=True)
    with pytest.raises(DefinitionError, match="max_tokens: must be over 2000"):
        AnthropicModel("some-model", thinking={"type": "enabled", "budget_tokens": 2000}, max_tokens=2000)
