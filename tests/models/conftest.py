import os

import pytest

from looprig_trio.messages import UserMessage
from looprig_trio.protocols import ModelRequest
from provider_server import PROTOCOLS, PROVIDERS, provider_server


@pytest.fixture(autouse=True)
def no_provider_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_")):
            monkeypatch.delenv(name)


@pytest.fixture(params=PROVIDERS)
def provider(request):
    return request.param


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture
async def server():
    async with provider_server() as server:
        yield server


class Caller:
    """Calls `respond` as the runtime would, and keeps what was emitted."""

    def __init__(self):
        self.emitted = []

    @property
    def text(self):
        return "".join(delta for delta in self.emitted if isinstance(delta, str))

    async def __call__(self, model, *messages, **fields):
        async def emit(delta):
            self.emitted.append(delta)

        return await model.respond(ModelRequest(messages=messages or [UserMessage("Hi")], **fields), emit)


@pytest.fixture(scope="session")
def caller():
    return Caller


@pytest.fixture
def call():
    return Caller()
