"""The example as its users run it: a process, on real files."""

import json
import os
import pty
import re
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import trio

from forked import Forked
from looprig_trio import ToolCall
from provider_server import Says, Status, provider_server

EXAMPLE = Path(__file__).parents[2] / "examples" / "review_team.py"
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}
ENVIRONMENT |= {"PYTHONUTF8": "1", "TERM": "xterm", "PYTHONWARNINGS": "default::SyntaxWarning"}

# Presses Ctrl-C, for the whole process group as a terminal does, when a reviewer is first seen to report.
WITH_CTRL_C = f"""
import os, runpy, signal, sys

def write(text, write=sys.stderr.write):
    if "report_findings" in text:
        del sys.stderr.write
        os.killpg(0, signal.SIGINT)
    return write(text)

sys.stderr.write = write
sys.argv[0] = {str(EXAMPLE)!r}
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)


def run(*command, **options):
    options = {"env": ENVIRONMENT, "capture_output": True, "encoding": "utf-8", "timeout": 150, **options}
    return subprocess.run(command, start_new_session=True, **options)


def review(*arguments, **options):
    return run(sys.executable, EXAMPLE, *arguments, **options)


def review_over_http(project, url):
    """Forked, since importing the OpenAI SDK takes longer than the review."""
    out, err = Path("../out").resolve(), Path("../err").resolve()
    process = Forked(EXAMPLE, project, "--model", "mock-model", "--base-url", url, out=out, err=err, env=ENVIRONMENT)
    try:
        return subprocess.CompletedProcess(
            process.args, process.wait(150), out.read_text("utf-8"), err.read_text("utf-8")
        )
    finally:
        process.kill()


def findings(done, status=0):
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout.splitlines()


def test_findings_come_ranked_on_stdout_and_progress_on_stderr(project):
    write(
        project,
        {
            "app.py": "x = 1  # TODO: name it\n",
            "docs/notes.txt": b"\xef\xbb\xbfTODO first\r\nTODOS and todo are not marks\r\n\tFIXME last",
            "pkg/zoo.py": "x = 1\ndef f(:  # FIXME\n",
            "Image.png": b"\x89PNG\0\0 TODO",
        },
    )
    before = sorted(project.rglob("*"))
    done = review(project)
    assert findings(done) == [
        "pkg/zoo.py:2: SyntaxError: invalid syntax",
        "docs/notes.txt:3: FIXME last",
        "pkg/zoo.py:2: def f(:  # FIXME",
        "app.py:1: x = 1  # TODO: name it",
        "docs/notes.txt:1: TODO first",
    ]
    for said in "offline", "title: Review of project", "reviewer 2: search_files", "5 findings", "binary file (1)":
        assert said in done.stderr
    assert "\x1b" not in done.stderr
    assert sorted(project.rglob("*")) == before


def test_files_of_secrets_are_skipped_and_counted(project):
    write(project, {".env": "KEY=hunter2  # TODO rotate\n", "app.py": "# TODO name it\n"})
    (project / "settings.py").symlink_to(".env")
    done = review(project)
    assert findings(done) == ["app.py:1: # TODO name it"]
    assert "file that may hold secrets (1)" in done.stderr


def test_python_files_are_read_as_python_reads_them(project):
    write(
        project,
        {
            "bom.py": b"\xef\xbb\xbfx = 1\r\n",
            "coding.py": b"# coding: latin-1\nx = '\xe9'\n",
            "warns.py": "x = '\\d'\nassert (x is 1, 'always')\n",
            "empty.py": "",
            "OLD.PY": "x = 1\nbreak\n",
            "form_feed.py": "\f\nx = 1\n\f# TODO three\nreturn\n",
            "nul.py": b"x = 1\r\ny = '\0'\n",
            "no_such_coding.py": "# coding: klingon\n",
            "brackets.py": "x = " + "(" * 5000 + ")" * 5000,
            "minuses.py": "x = " + "-" * 100_000 + "1",
        },
    )
    done = review(project)
    assert findings(done) == [
        "OLD.PY:2: SyntaxError: 'break' outside loop",
        "brackets.py:1: SyntaxError: too many nested parentheses",
        "form_feed.py:4: SyntaxError: 'return' outside function",
        "minuses.py:1: SyntaxError: nested too deeply for Python to compile",
        "no_such_coding.py:1: SyntaxError: unknown encoding: klingon",
        "nul.py:2: SyntaxError: source code cannot contain null bytes",
        "form_feed.py:3: # TODO three",
    ]
    assert "Warning" not in done.stderr


def test_names_and_text_cannot_forge_a_line_or_drive_the_terminal(project):
    names = ["two\nlines.py", "a.py:1: fine", "back\\nslash", "-é [x] *.txt", os.fsdecode(b"\xff.py")]
    write(project, dict.fromkeys(names, "# TODO\n"))
    write(project, {"text": "TODO \x1b[2J\x07\u2028b.py:1: \u202ex", "long": "x" * 9000 + " TODO"})
    assert findings(review(project)) == [
        "-é [x] *.txt:1: # TODO",
        r"a.py\x3a1: fine:1: # TODO",
        r"back\\nslash:1: # TODO",
        f"long:1: {'x' * 99} TODO [part of a long line]",
        r"text:1: TODO \x1b[2J\x07\u2028b.py:1: \u202ex",
        r"two\nlines.py:1: # TODO",
        r"\udcff.py:1: # TODO",
    ]


def test_it_stays_inside_the_directory_and_out_of_what_is_not_source(project, tmp_path):
    skipped = [".git/a", "node_modules/b.js", "my env/pyvenv.cfg", "my env/bin/c.py", "../outside/d.py"]
    write(project, dict.fromkeys([*skipped, "venv/__init__.py", "folder.py/e"], "# TODO\n"))
    for name, target in {"loop": "loop", "up": ".", "out": tmp_path / "outside", "f.py": "../outside/d.py"}.items():
        (project / name).symlink_to(target)
    os.mkfifo(project / "fifo.py")
    assert findings(review(project)) == ["folder.py/e:1: # TODO", "venv/__init__.py:1: # TODO"]


def test_a_second_run_reviews_afresh_and_never_its_own_store(project):
    assert findings(review(".", cwd=project)) == []
    for word in "one", "two":
        write(project, {"a.txt": f"TODO {word}"})
        assert findings(review(".", cwd=project)) == [f"a.txt:1: TODO {word}"]
    assert sorted(path.name for path in project.iterdir()) == ["a.txt", "review_team.db"]


def test_run_from_deeper_inside_the_directory_it_writes_nothing_there(project, tmp_path):
    write(project, {"sub/a.txt": "TODO"})
    done = review("..", cwd=project / "sub", env=ENVIRONMENT | {"TMPDIR": str(tmp_path)})
    assert findings(done) == ["sub/a.txt:1: TODO"]
    assert [path.name for path in project.rglob("*")] == ["sub", "a.txt"]


def test_thousands_of_findings_come_once_each_across_a_ctrl_c(tmp_path):
    project = tmp_path / "it's a\x1b $dir\n"
    names = [f"{'d' * 60}{number % 7}/{'amz_'[number % 4]}{number}.py" for number in range(3000)]
    write(project, dict.fromkeys(names, "# TODO\n(\n") | {"many.txt": f"FIXME {'x' * 80}\n" * 5000})
    stopped = run(sys.executable, "-c", WITH_CTRL_C, project)
    assert findings(stopped, 130) == []
    assert re.search(r"stopped cleanly.*reason: signal.*loop_drain", stopped.stderr, re.DOTALL)
    assert "\x1b" not in stopped.stderr

    resumed = run("bash", "-c", stopped.stderr.splitlines()[-1], cwd=tmp_path)
    expected = [f"{name}:{end}" for name in names for end in ("1: # TODO", "2: SyntaxError: '(' was never closed")]
    expected += [f"many.txt:{line}: FIXME {'x' * 80}" for line in range(1, 5001)]
    assert sorted(findings(resumed)) == sorted(expected)
    assert resumed.stderr.startswith("Resuming")
    assert "lead: start_agent" not in resumed.stderr

    mistaken = review(".", "--resume", stopped.stderr.split()[2])
    assert (mistaken.returncode, mistaken.stdout) == (2, "")
    assert "That run reviews another directory" in mistaken.stderr


def test_a_terminal_gets_a_tree(tmp_path):
    project = tmp_path / "[red]\x1b]0;x\x07"
    write(project, {"a.txt": "TODO"})
    ours, theirs = pty.openpty()
    command = [sys.executable, EXAMPLE, project]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=theirs) as process:
        os.close(theirs)
        screen = b""
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # how a closed terminal ends
            while chunk := terminal.read(4096):
                screen += chunk
        assert process.stdout.read() == b"a.txt:1: TODO\n"
    shown = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", screen.decode())
    assert r"Review of [red]\x1b]0;x\x07" in shown
    assert re.search(r"└── reviewer 2 .* done", shown)
    assert "\x1b" not in shown


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["no\nwhere"], r"Cannot review no\nwhere: No such file or directory."),
        ([EXAMPLE], "Not a directory"),
        ([".", "--model", "some-model"], "OPENAI_API_KEY"),
        ([".", "--base-url", "http://127.0.0.1:1"], "needs --model"),
        ([".", "--model", "some-model", "--base-url", "nonsense"], "must start with http"),
        ([".", "--resume", "never-was"], "never-was"),
        ([".", "--store", "."], "stopped"),
    ],
)
def test_a_mistake_gets_one_line(arguments, said):
    done = review(*arguments)
    [line] = done.stderr.splitlines()
    assert said in line
    assert done.returncode
    assert not done.stdout


def test_a_dead_server_gets_one_line(project):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unanswered.getsockname()[1]}"
        done = review_over_http(project, f"http://{address}/v1")
    assert findings(done, 1) == []
    _starting, line = done.stderr.splitlines()
    assert "the lead failed" in line
    assert address in line


def found(path, text):
    return {"path": path, "line": 1, "text": text}


LEAD = [Says(*(ToolCall("start_agent", {"agent": "reviewer", "task": task}) for task in "ab")), Says("Two\x1b looked.")]
REVIEWER = [
    Says(ToolCall("check_syntax", {"paths": ["a.py"]}), ToolCall("check_syntax", {"paths": ["../secret.py"]})),
    Says(ToolCall("report_findings", {"findings": [found("../secret.py", "outside")]})),
    Says(ToolCall("report_findings", {"findings": [found("a.py", "a note"), found("./b.py", "a bug\nc.py:1: x")]})),
    Says("Done."),
]
FOUND = ["a.py:1: a note", r"b.py:1: a bug\nc.py:1: x"]


async def review_with_a_model(project, **changes):
    """The server tells the parts by their instructions, and each part's step by the length of its conversation."""
    parts = {"lead": LEAD, "reviewer": REVIEWER, "title": [Says("A title")], "rank": [Says('{"severities": [3, 1]}')]}
    openings = {"You lead": "lead", "You review": "reviewer", "Give a": "title", "You get": "rank"}

    def reply(request):
        messages = request.body["messages"]
        part = openings[" ".join(messages[0]["content"].split()[:2])]
        return (parts | changes)[part][sum(message["role"] == "assistant" for message in messages)]

    write(project, {"a.py": "(", "b.py": "", "../secret.py": "("})
    async with provider_server() as server:
        server.default = reply
        done = await trio.to_thread.run_sync(review_over_http, project, f"{server.url}/v1")
    return done, [message for request in server.requests for message in request.body["messages"]]


async def test_a_real_model_drives_the_same_confined_tools(project):
    done, messages = await review_with_a_model(project)
    assert findings(done) == FOUND[::-1]
    assert "offline" not in done.stderr
    assert "title: A title\n" in done.stderr
    assert done.stderr.endswith("2 findings. Two\\x1b looked.\n")
    results = {message["content"] for message in messages if message["role"] == "tool"}
    error = found("a.py", "SyntaxError: '(' was never closed")
    assert json.dumps({"errors": [error], "skipped": {}}) in results
    assert all("Outside the root directory" in result for result in results if "secret" in result)


@pytest.mark.parametrize(
    ("changes", "said", "expected"),
    [
        ({"title": [Status(400)]}, "The run has no title", FOUND[::-1]),
        ({"rank": [Says('{"severities": [1]}')]}, "not all ranked", FOUND),
        ({"reviewer": [*REVIEWER[:-1], Status(400)]}, "the reviewer failed", FOUND[::-1]),
        ({"lead": [LEAD[0], Status(400)]}, "the lead failed", FOUND[::-1]),
        ({"lead": [Says("All is well.")]}, "Nothing was reviewed", []),
    ],
)
async def test_a_part_that_fails_is_named_and_loses_no_finding(project, changes, said, expected):
    done, _ = await review_with_a_model(project, **changes)
    assert findings(done, 1) == expected
    assert said in done.stderr
