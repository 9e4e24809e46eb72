"""The commands as one program, and how it ends."""

import io
import os
import re
import signal
import sys

import click

from ..errors import LeaseHeldError, LooprigError, StoreError, find
from ._chat import chat
from ._check import check
from ._commands import answer, complete, interrupt, schedule, send, unschedule, values
from ._delete import delete
from ._migrate import migrate
from ._retry import dismiss, retry
from ._sessions import sessions
from ._show import history, show, tail
from ._timeline import timeline
from ._verify import verify
from ._words import printable
from .console import console
from .serve import serve

# What may hold a password: a URL, one whose scheme is mistyped or left out, and libpq's keywords.
_URL = re.compile(r"[\w+.-]+://.*|[\w+.-]+:.+@.+[:/].*|.*\bpassword\s*=.*", re.IGNORECASE | re.DOTALL)


@click.group(
    commands=[
        *(chat, serve, console, sessions, show, tail, history, verify, timeline, delete, migrate),
        *(answer, complete, interrupt, send, values, schedule, unschedule),
        *(retry, dismiss, check),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="looprig-trio")
def looprig() -> None:
    """Talk to agents, serve them, and see what their sessions did."""


def run() -> int:
    """Run the command line, and return its exit status. A mistake gets one line; only a bug gets a traceback."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with looprig.make_context("looprig", sys.argv[1:]) as context:
            looprig.invoke(context)
        sys.stdout.flush()
    except BaseException as error:
        if (status := _explain(error)) is None:
            raise
        return status
    return 0


def _explain(error: BaseException) -> int | None:
    match error:
        case BaseExceptionGroup():
            return _explain(error.exceptions[0])
        case click.exceptions.Exit():
            return error.exit_code
        case SystemExit(code=int(status)):
            return status
        case KeyboardInterrupt():
            return 128 + signal.SIGINT
        case BrokenPipeError():
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it once more at exit
            return 128 + signal.SIGPIPE
        case click.exceptions.NoArgsIsHelpError():
            error.show()
            return error.exit_code
        case click.ClickException():
            _complain(error.format_message())
            return error.exit_code
        case LeaseHeldError():
            _complain(f"session {error.session_id!r} is in use by {error.holder}; stop it there first")
            return 1
        case LooprigError() | OSError() | ModuleNotFoundError():
            # Where a store is, and what its driver said, are in the cause alone.
            detail = str(trouble.cause or "") if (trouble := find(error, StoreError)) else ""
            _complain(f"{error} [{detail}]" if detail else str(error))
            return 1
    return None


def _complain(message: str) -> None:
    # A store's URL that is mistyped or misplaced comes back in a message: as a path, an id or an extra argument.
    for argument in *sys.argv[1:], os.environ.get("LOOPRIG_STORE", ""):
        if url := _URL.search(argument):
            for form in url[0], os.path.normpath(url[0]):
                message = message.replace(form, "<URL>").replace(repr(form)[1:-1], "<URL>")
    click.echo(f"looprig: {printable(' '.join(message.splitlines()))}", err=True)
