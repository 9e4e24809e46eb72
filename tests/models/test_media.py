import base64
import json
import struct

import pytest

import looprig_trio as lr
from looprig_trio.errors import ModelError
from looprig_trio.messages import AssistantMessage, Document, Image, ToolCall, ToolResult, UserMessage
from provider_server import Says, Status

PDF = Document(b"%PDF-1.7 ...", "application/octet-stream", name="report")


def png(width, height=1):
    return Image(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height))


def of_each_format(side):
    webp = b"RIFF\0\0\0\0WEBP"
    return [
        png(1, side),
        Image(b"\xff\xd8\xff\xe0\0\7JFIF\0\xff\xff\xc2\0\x11\x08" + struct.pack(">HH", side, 1)),
        Image(b"GIF89a" + struct.pack("<HH", side, 1)),
        Image(webp + b"VP8 " + bytes(10) + struct.pack("<HH", side, 1)),
        Image(webp + b"VP8L" + bytes(5) + struct.pack("<I", (side - 1) << 14)),
        Image(webp + b"VP8X" + bytes(8) + (side - 1).to_bytes(3, "little") * 2),
    ]


def step(*content):
    return [AssistantMessage(ToolCall("look", id="c")), ToolResult("c", content)]


def were_sent(server, parts):
    sent = json.dumps(server.requests[-1].body)
    return [base64.b64encode(part.data).decode() in sent for part in parts]


async def test_each_is_sent_as_what_its_bytes_are(server, protocol, call):
    good = [*of_each_format(8000), PDF, Document(png(5).data, "image/gif"), Image(b"%PDF-2.0")]
    bad = [Image(b"BM, a bitmap"), Document(b"PK zipped", "application/zip"), Document(b"no", "application/pdf")]
    text = Document("naïve,1".encode(), "text/csv", name="rows.csv")
    async with server.model(protocol) as model:
        for history in ([UserMessage([*good, *bad, text])], [UserMessage("Go"), *step(*good, *bad, text)]):
            await call(model, *history)
            assert were_sent(server, good + bad) == [True] * len(good) + [False] * len(bad)
            sent = str(server.requests[-1].body)
            assert sent.count("cannot be shown") == len(bad)
            assert all(words in sent for words in ("report", "rows.csv", "naïve,1"))


async def test_what_is_too_much_for_claude_becomes_a_note(server, call):
    async with server.model("anthropic") as model:
        too_large = [*of_each_format(8001), Image(png(1).data + bytes(4 * 2**20))]
        await call(model, UserMessage(too_large))
        assert not any(were_sent(server, too_large))
        assert str(server.requests[-1].body).count("8001 pixels") == 6
        for first_side, kept in ((100, 100), (2001, 20)):
            images = [png(first_side + n) for n in range(102)]
            history = [UserMessage("Go"), *(message for image in images for message in step(image))]
            for end in (-4, -2, None):
                await call(model, *history[:end])
            assert were_sent(server, images) == [False] * (102 - kept) + [True] * kept


async def test_an_image_that_the_server_refuses_does_not_end_the_session(server, call):
    corrupt, good = png(1), png(2)

    def looks(_):
        refused = were_sent(server, [corrupt])[0]
        return Status(400, {"error": {"message": "Could not process image"}}) if refused else Says("Seen.")

    server.default = looks
    async with server.model("anthropic") as model:
        with pytest.raises(ModelError, match="Could not process image"):
            await call(model, UserMessage(corrupt))
        history = [UserMessage("Go"), *step(corrupt)]
        assert (await call(model, *history)).message.text == "Seen."
        assert "the provider refused it" in str(server.requests[-1].body)
        await call(model, *history, *step(good))
        assert were_sent(server, [corrupt, good]) == [False, True]


async def test_a_document_is_stored_with_its_session(server, tmp_path):
    for said in (["Read this.", PDF], "And?"):
        rig = lr.Rig(lr.Loop("a", model=server.model("responses")))
        async with lr.open_runtime(rig, store=tmp_path / "db") as runtime:
            session = await runtime.session("s")
            await session.ask(said)
            assert (await session.history())[0].content[1] == PDF
        assert were_sent(server, [PDF]) == [True]


def test_a_document_takes_bytes():
    with pytest.raises(TypeError, match="a Document takes bytes"):
        Document("report.pdf", "application/pdf")


async def test_text_in_another_encoding_is_read_by_its_charset_and_never_garbled(server, protocol, call):
    labelled = Document("naïve".encode("latin-1"), "text/csv; charset=ISO-8859-1")
    async with server.model(protocol) as model:
        await call(model, UserMessage([labelled, Document("café".encode("utf-16"), "text/csv")]))
    sent = str(server.requests[-1].body)
    assert ("naïve" in sent, "not text in UTF-8" in sent, "\ufffd" in sent) == (True, True, False)
