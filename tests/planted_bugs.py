"""Plant each bug of explorer/bugs.py in a copy of the source, and fail unless the explorer or the model catches it.

Arguments pick the bugs whose names contain one of them.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from explorer.bugs import BUGS

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ["looprig_trio", "actors/looprig_actors", "tests/explorer"]
FILES = ["pyproject.toml", "tests/support.py"]
TESTS = [f"tests/explorer/test_{name}.py" for name in ("scenarios", "model", "wedged")]
TIMEOUT = 600

# The runtime logs what crashes an actor, so these are looked for in the whole story.
BROKEN_PATCH = re.compile(r"\b(Syntax|Indentation|Import|ModuleNotFound|Name|UnboundLocal|Attribute|Type)Error\b")

CONFTEST = """
from pathlib import Path

import looprig_actors
import looprig_trio

for package in looprig_actors, looprig_trio:
    assert Path(package.__file__).is_relative_to(Path(__file__).parents[1]), f"{package} is not the copy"
"""


class NoVerdictError(Exception):
    """The tests hung, or could not run."""


def make_copy(copy):
    for name in PACKAGES:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in FILES:
        shutil.copy(ROOT / name, copy / name)
    (copy / "tests/conftest.py").write_text(CONFTEST)


def first_failure(copy, *options):
    """The name of the first test to fail and its message, or `None`."""
    report = copy / "report.xml"
    report.unlink(missing_ok=True)
    # No bytecode: it is matched by size and whole seconds, and so could outlive a bug.
    # No timeout of pytest's: it would look like a failure.
    command = [sys.executable, "-B", "-m", "pytest", "-xq", "--timeout=0", f"--junitxml={report}", *options, *TESTS]
    env = {
        **{name: value for name, value in os.environ.items() if not name.startswith(("LOOPRIG_MODEL_", "PYTEST_"))},
        "PYTHONPATH": os.pathsep.join([str(copy), str(copy / "actors")]),
        "LOOPRIG_MODEL_PHASES": "generate",
    }
    try:
        done = subprocess.run(command, cwd=copy, env=env, capture_output=True, text=True, timeout=TIMEOUT)
    except subprocess.TimeoutExpired:
        raise NoVerdictError(f"the tests did not end in {TIMEOUT} s") from None
    if done.returncode == 0:
        return None
    if done.returncode == 1 and report.exists():
        for case in ElementTree.parse(report).iterfind(".//testcase[failure]"):
            return case.get("name"), case.find("failure").get("message")
    raise NoVerdictError(f"pytest exited with {done.returncode}:\n{done.stdout}{done.stderr}")


def judge(copy, bug):
    """Returns a verdict, and the evidence."""
    path = copy / bug.path
    source = path.read_text("utf-8")
    path.write_text(bug.plant(source), "utf-8")
    try:
        failure = first_failure(copy, "-k", bug.test) or first_failure(copy, "-k", f"not {bug.test}")
    except NoVerdictError as error:
        return "NO VERDICT", str(error)
    finally:
        path.write_text(source, "utf-8")
    if failure is None:
        return "SURVIVED", "every test passes"
    test, message = failure
    headline = message.partition("\n")[0].rpartition("ExplorationError: ")[2]
    if bug.symptom not in headline or BROKEN_PATCH.search(message):
        return "WRONG REASON", f"{test}\nexpected {bug.symptom!r}, and got:\n{message}"
    return "caught", f"{test}\n{headline[:200]}"


def main(words):
    bugs = [bug for bug in BUGS if not words or any(word in bug.name for word in words)]
    if not bugs:
        return f"No bug's name contains any of {words}."
    caught = 0
    with tempfile.TemporaryDirectory(prefix="planted-bugs-") as directory:
        copy = Path(directory).resolve()
        make_copy(copy)
        if (failure := first_failure(copy)) is not None:
            return "With no bug planted, {} fails:\n{}".format(*failure)
        print("With no bug planted, every test passes.", flush=True)
        for bug in bugs:
            verdict, evidence = judge(copy, bug)
            caught += verdict == "caught"
            print(f"{verdict}: {bug.name}", *evidence.splitlines(), sep="\n    ", flush=True)
    print(f"{caught} of {len(bugs)} bugs are caught.")
    return int(caught < len(bugs))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
