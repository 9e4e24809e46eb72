from pathlib import Path

from serve.helpers import Client, Server

EXAMPLE = Path(__file__).parents[2] / "examples" / "embed_in_service.py"


async def test_an_order_cut_off_by_sigterm_is_finished_by_the_next_start(tmp_path):
    with Server(tmp_path, EXAMPLE, "--port", "0", "--packing-seconds", "600") as first:
        async with Client(await first.url() + "/agent") as http:
            reply = (await http.submit("teapot")).path
            async with http.events() as events, http.raw("GET /agent/sessions/s/events"):
                await events.until("ToolCallStarted")
                first.terminate()
                assert (await events.until())[-1]["event"] == "SessionStopped"
                assert (await first.status(), first.log) == (143, "")
    with Server(tmp_path, EXAMPLE, "--port", "0", "--packing-seconds", "0") as second:
        async with Client(await second.url()) as http:
            assert (await http.read(reply))["text"] == "Your teapot is packed."
            assert await http.read("/packed") == {"packed": 1}
