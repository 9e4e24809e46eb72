import runpy
import signal
from pathlib import Path

import pytest

import looprig_trio as lr
from forked import Forked

PROGRAM = Path(__file__).with_name("desk.py")


async def test_hooks_a_handoff_a_fork_an_edit_and_the_budget_survive_a_kill(tmp_path):
    process = Forked(PROGRAM, tmp_path, out=tmp_path / "out", err=tmp_path / "err")
    try:
        assert process.wait(120) == -signal.SIGKILL, (tmp_path / "err").read_text()
    finally:
        process.kill()

    rig = runpy.run_path(str(PROGRAM))["make_rig"](tmp_path / "bank", dies=False)
    async with lr.open_runtime(rig, store=tmp_path / "desk.db") as runtime:
        ref = runtime.ref("s")
        assert (await ref.ask("Refund it.", key="second")).loop == "billing"
        assert (await ref.ask("Card 4111-1111 was charged twice.", key="first")).text == "done"
        assert (await ref.history())[-2].text.endswith("refunded to card [card]")
        with pytest.raises(lr.errors.TurnFailedError, match="40 tokens are spent"):
            await ref.ask("One more thing.")
        await ref.delete()
        assert (await runtime.ref("fork").ask("Hello?")).loop == "billing"
    assert (tmp_path / "bank").read_text().split() == ["50", "50"]
    assert not [path for path in tmp_path.iterdir() if path.is_file() and b"4111-1111" in path.read_bytes()]
