import pytest

import looprig_trio as lr
from looprig_trio.errors import InvalidArgumentError
from looprig_trio.testing import FunctionModel

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/gif;base64,R0lG"}}
FILE = {"type": "file", "file": {"filename": "a.pdf", "file_data": "data:application/pdf;base64,JVBE"}}
CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "Look."}, IMAGE, FILE]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "2"},
    lr.AssistantMessage("Two."),
]
USE = {"type": "tool_use", "id": "c", "name": "add", "input": {"a": 1}}
CLAUDE = [
    CHAT[0],
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, USE]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "2"}]},
    {"role": "assistant", "content": "Two."},
]


async def opened_with(history):
    rig = lr.Rig(lr.Loop("a", model=FunctionModel(lambda _: "Fine.")))
    async with lr.open_runtime(rig, store=lr.MemoryStore()) as runtime:
        return await (await runtime.session(history=history)).history()


@pytest.mark.parametrize("history", [CHAT, CLAUDE])
async def test_dicts_become_messages(history):
    asked, called, result, answer = await opened_with(history)
    pdf = lr.Document(b"%PD", "application/pdf", name="a.pdf")
    assert asked == lr.UserMessage(["Look.", lr.Image(b"GIF", "image/gif"), pdf])
    [call] = called.content
    assert (call.name, call.arguments, result.call_id) == ("add", {"a": 1}, call.id)
    assert (result.text, answer.text) == ("2", "Two.")


@pytest.mark.parametrize(
    ("item", "problem"),
    [
        ({"role": "system", "content": "Be brief."}, "instructions"),
        ({"content": "Who?"}, "lacks the field 'role'"),
        ({"role": "user", "content": 3}, "must be text"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": "https://a.example/a.png"}]}, "downloaded"),
        ({"role": "user", "content": [{"type": "input_audio"}]}, "input_audio"),
        ({"role": "assistant", "tool_calls": ["add"]}, "not a message"),
        ({"role": "tool", "tool_call_id": "other", "content": "2"}, "answers no call"),
        ("Hello", "is a str"),
    ],
)
async def test_what_cannot_be_read_is_named(item, problem):
    with pytest.raises(InvalidArgumentError, match=rf"history\[4\].*{problem}"):
        await opened_with([*CHAT, item])
