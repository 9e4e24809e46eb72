"""The codec's quick ways of reading give what `json` and the classes' own constructors would."""

import json
import math
import zlib

import attrs
import pytest

import looprig_trio as lr
from looprig_trio import event as ev
from looprig_trio._journal import codec
from looprig_trio._journal.constructors import is_plain

TURN = {"seq": 1, "loop": "main", "loop_id": "main", "turn_id": "t"}


def read(record):
    return codec.to_event(codec.unseal(record, "s", 1), "s", 1)


def written_by_json(fields):
    body = json.dumps(fields).encode()[:-1]
    return body + b',"crc":"%08x"}' % zlib.crc32(body)


@pytest.mark.parametrize(
    "event",
    [
        ev.TurnDone(**TURN, text="half a pair: \ud83d, and the other: \ude00"),
        ev.LeaseFence(seq=1, epoch=2**64 + 1, holder="h"),
        ev.LeaseFence(seq=1, epoch=-(10**40) - 1, holder="h"),
        ev.ModelReplied(**TURN, message=lr.AssistantMessage(["a", lr.ToolCall("f")]), usage=lr.Usage(3)),
        ev.ToolCallCompleted(**TURN, tool="f", result=lr.ToolResult("c", lr.Image(b"\0"), status="error")),
        ev.GateResolved(**TURN, gate_id="g", covers=(("kind", "match"),)),
    ],
    ids=lambda event: type(event).__name__,
)
def test_an_event_is_read_as_it_was_written(event):
    fields = codec.to_fields(event)
    assert read(codec.seal(fields)) == read(written_by_json(fields)) == event


def test_a_number_that_only_python_writes_is_read():
    assert read(written_by_json(codec.to_fields(ev.TurnStarted(**TURN, at=math.inf)))).at == math.inf


def test_what_is_read_is_frozen():
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        read(codec.seal(codec.to_fields(ev.TurnStarted(**TURN)))).seq = 2


@pytest.mark.parametrize(
    "message", [{}, {"content": 3}, {"content": [{"type": "ToolCall", "name": "f"}]}, {"content": [{"type": "Other"}]}]
)
def test_a_message_that_its_class_would_refuse_is_refused(message):
    fields = codec.to_fields(ev.OutputRejected(**TURN, message=lr.UserMessage("a"))) | {"message": message}
    with pytest.raises(lr.errors.ReplayDecodeError, match="not a valid OutputRejected"):
        read(codec.seal(fields))


@pytest.mark.parametrize("record", [b"", b"[]", b"{}", b'{"v":"2"}', b'{"v":2,"a":"\xff"}', b"[" * 100_000], ids=len)
def test_other_bytes_are_not_a_record(record):
    with pytest.raises(lr.errors.ReplayDecodeError, match="not a record"):
        read(record)


def test_a_class_whose_init_does_more_gets_no_generated_constructor():
    @attrs.frozen
    class WithFactory:
        items: list = attrs.Factory(list)

    @attrs.frozen
    class WithHook:
        def __attrs_post_init__(self): ...

    assert [is_plain(kind) for kind in (ev.TurnDone, WithFactory, WithHook)] == [True, False, False]
