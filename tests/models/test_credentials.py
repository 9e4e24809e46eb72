"""Where the credentials of the environment go."""

import httpx2
import pytest

from looprig_trio.errors import ModelError
from looprig_trio.models.anthropic import AnthropicModel
from looprig_trio.models.openai import OpenAIModel
from provider_server import Says, Status, Stream, provider_server

SETTINGS = {
    "OPENAI_API_KEY": "private-key",
    "OPENAI_ADMIN_KEY": "private-admin",
    "OPENAI_ORG_ID": "private-organisation",
    "OPENAI_PROJECT_ID": "private-project",
    "OPENAI_CUSTOM_HEADERS": "X-Gateway-Token: private-header",
    "ANTHROPIC_API_KEY": "private-key",
    "ANTHROPIC_CUSTOM_HEADERS": "X-Gateway-Token: private-header",
}


@pytest.fixture(autouse=True)
def environment(no_provider_settings, monkeypatch):
    for name, value in SETTINGS.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def as_base_url(monkeypatch):
    def set_both(url):
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)

    return set_both


async def test_a_server_named_in_code_gets_nothing_from_the_environment(server, protocol, call, as_base_url):
    as_base_url(server.url[:-1])  # a prefix of it, and another origin
    await call(server.model(protocol))
    assert "private" not in str(server.requests[0].headers)


async def test_nor_does_it_get_a_token(server, call, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "private-token")
    await call(server.model("anthropic"))
    assert "private" not in str(server.requests[0].headers)


async def test_it_gets_the_key_that_is_passed_whatever_the_environment_says(server, provider, call, monkeypatch):
    monkeypatch.setenv(f"{provider.upper()}_CUSTOM_HEADERS", "Authorization: Bearer private-override")
    await call(server.model(provider, api_key="its-own"))
    assert "its-own" in str(server.requests[0].headers)
    assert "private" not in str(server.requests[0].headers)


async def test_the_environments_own_base_url_gets_them_even_if_named_in_code(server, protocol, call, as_base_url):
    as_base_url(server.url)
    await call(server.model(protocol))
    assert "private-key" in str(server.requests[0].headers)
    assert server.requests[0].headers["x-gateway-token"] == "private-header"


@pytest.mark.parametrize(
    ("url", "is_sent"),
    [
        (None, True),
        ("https://{}", True),
        ("HTTPS://{}:443/v1", True),
        ("https://eu.{}/v1", True),
        ("http://{}", False),
        ("https://{}:8443", False),
        ("https://{}.example.test", False),
        ("https://not{}", False),
        ("https://example.test/{}", False),
        ("https://{}@example.test", False),
    ],
)
async def test_the_provider_is_known_by_its_origin(provider, call, monkeypatch, url, is_sent):
    requests = []

    async def refuse_unsent(client, request, **_):
        requests.append(request)
        raise httpx2.ConnectError("nothing leaves this test")

    monkeypatch.setattr(httpx2.AsyncClient, "send", refuse_unsent)
    adapter = OpenAIModel if provider == "openai" else AnthropicModel
    with pytest.raises(ModelError, match="no answer"):
        await call(adapter("some-model", base_url=url and url.format(f"api.{provider}.com")))
    [request] = requests
    assert ("private" in str(request.headers.raw)) == is_sent


async def test_a_redirect_takes_credentials_only_within_the_origin(server, provider, call, as_base_url):
    as_base_url(server.url)
    path = "/v1/chat/completions" if provider == "openai" else "/v1/messages"
    async with provider_server() as other:
        server.replies += [Status(307, headers={"location": to}) for to in (f"{path}?again", other.url + path)]
        await call(server.model(provider))
    assert "private-key" in str(server.requests[1].headers)
    assert "private" not in str(other.requests[0].headers)


async def test_a_401_for_want_of_a_key_says_to_pass_one(server, provider, call):
    server.default = Status(401)
    with pytest.raises(ModelError, match="pass api_key="):
        await call(server.model(provider))


async def test_a_header_that_the_server_quotes_is_not_shown(server, provider, call, as_base_url):
    as_base_url(server.url)
    said = {"message": "private-header and private-key are wrong"}
    server.replies += [Status(403, {"error": said}), Says(error=said)]
    for _ in range(2):
        with pytest.raises(ModelError, match=r"\[key\] and \[key\] are wrong"):
            await call(server.model(provider))


async def test_a_librarys_words_go_to_the_log_alone_and_without_the_key(server, provider, call, monkeypatch, caplog):
    async def fail(*_, **__):
        raise httpx2.ProxyError("http://me:sesame@proxy refused its-own-key")

    monkeypatch.setattr(httpx2.AsyncClient, "send", fail)
    with pytest.raises(ModelError, match=r"no answer from 127.0.0.1:\d+: ProxyError$"):
        await call(server.model(provider, api_key="its-own-key"))
    assert "proxy refused [key]" in caplog.text


async def test_an_event_that_cannot_be_read_does_not_put_the_models_text_in_the_error(server, provider, call):
    server.default = Stream([b'data: {"text": "unscreened\n\n'])
    with pytest.raises(ModelError, match="malformed") as caught:
        await call(server.model(provider))
    assert "unscreened" not in str(caught.value)
