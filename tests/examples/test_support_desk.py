import runpy
from pathlib import Path

import trio

from looprig_trio import event
from restarts import of
from support import journal

EXAMPLE = Path(__file__).parents[2] / "examples" / "support_desk.py"


def test_it_tells_the_whole_story_and_leaves_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert [line.strip() for line in capsys.readouterr().out.splitlines() if line.startswith(" ")] == [
        "stored as: You charged my card [card] twice for order 1042.",
        "triage hands the customer to billing",
        "billing asks for approval: Refund 80 euros for order 1042",
        "a slip of the finger, 4000 euros, does not get past the policy",
        "approved, for 40 euros",
        "the bank has the order, and the session waits for its webhook",
        "billing says: Sorry about that. 40 euros are on their way back to you.",
        "billing says: Has the money reached your account?",
    ]
    assert list(tmp_path.iterdir()) == []


def test_the_card_is_in_no_file_and_the_result_counts_once(tmp_path):
    trio.run(runpy.run_path(str(EXAMPLE))["main"], tmp_path / "desk.db")
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir() if path.is_file())
    assert (b"[card]" in stored, b"4111 1111" in stored) == (True, False)
    assert len(of(event.ResultReceived, trio.run(journal, tmp_path / "desk.db", "customer-7"))) == 1
