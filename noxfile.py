"""`uv run nox` runs the linters and the tests, and CI adds `types` and `docs`. `uv run nox -l` lists the rest."""

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "tests"]

PROJECT = nox.project.load_toml("pyproject.toml")


def install(session: nox.Session, *groups: str) -> None:
    session.install("--editable", ".[all]", *nox.project.dependency_groups(PROJECT, *groups))


def run_tests(session: nox.Session, *options: str) -> None:
    # A few tests take most of the time, so a worker that has run out takes over part of another's share.
    session.run("pytest", "--numprocesses=auto", "--dist=worksteal", *options, *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Ruff on everything, and the layer rules on the source."""
    install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")


@nox.session
def types(session: nox.Session) -> None:
    """Strict mypy on the source. Its first run takes a minute, most of it on the provider SDKs."""
    install(session, "lint")
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """The test suite, on every core. Arguments after `--` go to pytest."""
    install(session, "test")
    run_tests(session)


@nox.session
def quick(session: nox.Session) -> None:
    """The tests of the core, the contract and the stored format, in about half a minute."""
    install(session, "test")
    run_tests(session, "tests/core", "tests/contract", "tests/format")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/. A warning fails it, as does an export that its reference lacks."""
    install(session, "docs", "test")
    session.run("mkdocs", "build", env={"NO_MKDOCS_2_WARNING": "1"})
    session.run("pytest", "tests/built_site.py")


@nox.session
def coverage(session: nox.Session) -> None:
    """The test suite with branch coverage, which makes it much slower."""
    install(session, "test")
    run_tests(session, "--cov")


@nox.session(python=nox.project.python_versions(PROJECT)[0], reuse_venv=False)
def lowest(session: nox.Session) -> None:
    """The test suite on the oldest Python, with the lowest allowed version of each direct dependency."""
    extras = PROJECT["project"]["optional-dependencies"]
    direct = PROJECT["project"]["dependencies"] + [each for name in extras if name != "all" for each in extras[name]]
    # Exact pins, since a resolver that merely prefers old versions would pass over a bound that cannot be met.
    session.install(
        "--editable",
        ".[all]",
        *(requirement.replace(">=", "==", 1) for requirement in direct),
        *nox.project.dependency_groups(PROJECT, "test"),
    )
    run_tests(session)


@nox.session(python=nox.project.python_versions(PROJECT))
def versions(session: nox.Session) -> None:
    """The test suite on every supported Python."""
    install(session, "test")
    run_tests(session)


@nox.session
def model(session: nox.Session) -> None:
    """The Hypothesis model of a session, for long."""
    install(session, "test")
    session.run("pytest", "tests/explorer/test_model.py", "--timeout=0", env={"LOOPRIG_MODEL_EXAMPLES": "20000"})


@nox.session
def simulate(session: nox.Session) -> None:
    """A fleet of replicas under 20,000 faults, in a few minutes. `-- --help` lists the options."""
    install(session, "test")
    session.run("python", "tests/simulate.py", *session.posargs)


@nox.session
def planted_bugs(session: nox.Session) -> None:
    """Plant bugs in a copy of the source, one at a time. The explorer, the model or the simulator has to catch each."""
    install(session, "test")
    session.run("python", "tests/planted_bugs.py", *session.posargs)
