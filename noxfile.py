"""`uv run nox` runs what CI runs. `uv run nox -l` also lists the long sessions."""

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "tests"]

PROJECT = nox.project.load_toml("pyproject.toml")


def install(session: nox.Session, *groups: str) -> None:
    session.install("--editable", ".[all]", *nox.project.dependency_groups(PROJECT, *groups))


@nox.session
def lint(session: nox.Session) -> None:
    """Ruff on everything; strict mypy and the layer rules on the source."""
    install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def tests(session: nox.Session) -> None:
    """The test suite, with branch coverage. Arguments after `--` go to pytest."""
    install(session, "test")
    session.run("pytest", "--cov", *session.posargs)


@nox.session(python=nox.project.python_versions(PROJECT))
def versions(session: nox.Session) -> None:
    """The test suite on every supported Python."""
    install(session, "test")
    session.run("pytest", *session.posargs)


@nox.session
def model(session: nox.Session) -> None:
    """The Hypothesis model of a session, for long."""
    install(session, "test")
    session.run("pytest", "tests/explorer/test_model.py", "--timeout=0", env={"LOOPRIG_MODEL_EXAMPLES": "20000"})


@nox.session
def planted_bugs(session: nox.Session) -> None:
    """Plant bugs in a copy of the source, one at a time. The explorer and the model have to catch each."""
    install(session, "test")
    session.run("python", "tests/planted_bugs.py", *session.posargs)
