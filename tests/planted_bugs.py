"""Plant bugs in a copy of the source, one at a time, and fail unless each is caught.

Those of explorer/bugs.py are for the explorer or the model, and most of fleet/bugs.py for the simulator.

Arguments pick the bugs whose names contain one of them.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from explorer.bugs import BUGS
from fleet.bugs import BUGS as FLEET_BUGS

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ["looprig_trio", "actors/looprig_actors", "tests/explorer", "tests/fleet", "tests/replicas"]
FILES = ["pyproject.toml", "tests/support.py", "tests/simulate.py"]
TESTS = [f"tests/explorer/test_{name}.py" for name in ("scenarios", "model", "wedged")]
TESTS += ["tests/replicas/test_failover.py"]
TIMEOUT, FLEET_TIMEOUT = 600, 1800

# The runtime makes results and reports of exceptions, so a patch that has gone stale could pass for a caught bug.
# Hence the planted file is traced, and the errors that such a patch raises are written down.
CONFTEST = """
import os
import sys
from pathlib import Path

import looprig_actors
import looprig_trio

for package in looprig_actors, looprig_trio:
    assert Path(package.__file__).is_relative_to(Path(__file__).parents[1]), f"{package} is not the copy"


def trace(frame, event, argument):
    if event == "exception" and issubclass(argument[0], NameError | AttributeError | TypeError | ImportError):
        Path("stale.txt").write_text(f"line {frame.f_lineno}: {argument[1]!r}")
    if frame.f_code.co_filename == PLANTED:
        frame.f_trace_lines = False
        return trace


if PLANTED := os.environ["PLANTED"]:
    sys.settrace(trace)
"""


class NoVerdictError(Exception):
    """The tests hung or could not run, or the patch no longer works."""


def make_copy(copy):
    for name in PACKAGES:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in FILES:
        shutil.copy(ROOT / name, copy / name)
    (copy / "tests/conftest.py").write_text(CONFTEST)


def run_in(copy, command, timeout, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("LOOPRIG_MODEL_", "PYTEST_"))}
    env |= variables | {"PYTHONPATH": os.pathsep.join([str(copy), str(copy / "actors")])}
    try:
        return subprocess.run(command, cwd=copy, env=env, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        raise NoVerdictError(f"the tests did not end in {timeout} s") from None


def first_broken_promise(copy, symptom, first_seed):
    """The first seed of the simulator that shows the symptom and what it says, or `None`."""
    command = [sys.executable, "-B", "tests/simulate.py", "--find", symptom, "--first", first_seed]
    done = run_in(copy, command, FLEET_TIMEOUT)
    if done.returncode and not done.stdout.startswith("seed "):
        raise NoVerdictError(f"the simulator exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return tuple(done.stdout.split(": ", 1)) if done.returncode else None


def first_failure(copy, *options, planted=""):
    """The name of the first test to fail and its message, or `None`."""
    report, stale = copy / "report.xml", copy / "stale.txt"
    report.unlink(missing_ok=True)
    stale.unlink(missing_ok=True)
    # No bytecode: it is matched by size and whole seconds, and so could outlive a bug.
    # No timeout of pytest's: it would look like a failure.
    command = [sys.executable, "-B", "-m", "pytest", "-xq", "--timeout=0", f"--junitxml={report}", *options, *TESTS]
    done = run_in(copy, command, TIMEOUT, LOOPRIG_MODEL_PHASES="generate", PLANTED=str(planted))
    if stale.exists():
        raise NoVerdictError(f"the patch is broken, at {stale.read_text()}")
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
        if bug.test.isdigit():  # a seed
            failure = first_broken_promise(copy, bug.symptom, bug.test)
        else:
            failure = first_failure(copy, "-k", bug.test, planted=path)
            failure = failure or first_failure(copy, "-k", f"not {bug.test}", planted=path)
    except NoVerdictError as error:
        return "NO VERDICT", str(error)
    finally:
        path.write_text(source, "utf-8")
    if failure is None:
        return "SURVIVED", "every test passes"
    test, message = failure
    headline = message.partition("\n")[0].rpartition("ExplorationError: ")[2]
    if bug.symptom not in headline:
        return "WRONG REASON", f"{test}\nexpected {bug.symptom!r}, and got:\n{message}"
    return "caught", f"{test}\n{headline[:200]}"


def main(words):
    bugs = [bug for bug in BUGS + FLEET_BUGS if not words or any(word in bug.name for word in words)]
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
