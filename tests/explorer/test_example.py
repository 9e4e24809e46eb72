import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_example_finds_the_use_after_close_and_passes_once_mended(capsys):
    runpy.run_path(str(ROOT / "examples/explore_teardown.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "wrote 'buy milk' to a closed connection" in printed
    assert printed.index("session_resources") < printed.index("goes on from the pause 'write'")
    assert "Mended: all 2 orders pass" in printed


def test_the_manual_runs():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL)
    names = {}
    exec("\n".join(blocks), names)
    tests = [test for name, test in names.items() if name.startswith("test_")]
    assert len(tests) == 3
    for test in tests:
        test()
