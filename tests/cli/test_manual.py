import os
import re
import subprocess
from pathlib import Path

from cli.conftest import LOOPRIG

MANUAL = Path(__file__).parents[2] / "docs/cli.md"


def shape(line):
    return re.sub(r'(?<="holder": ")[^"]+|\d+', "0", line)


def test_the_commands_of_the_manual_print_what_it_says(tmp_path):
    app, script = (
        "".join(re.findall(rf"^```{language}\n(.*?)^```$", MANUAL.read_text(), re.DOTALL | re.MULTILINE))
        for language in ("python", "sh")
    )
    (tmp_path / "app.py").write_text(app)
    env = {**os.environ, "PATH": f"{LOOPRIG.parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    for line in re.findall(r"^# (.*)", script, re.MULTILINE):
        assert all(piece in shape(done.stdout) for piece in shape(line).split("...")), line
    assert "Refund order 17." in (tmp_path / "demo.html").read_text()
