"""The options, the command that resumes a run, and mistakes as single lines."""

import argparse
import logging
import os
import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import looprig_trio as lr

from .display import say

STORE = "review_team.db"
SHOWN_ELSEWHERE = ("retry", "model_client", "turn_failed")


@dataclass(frozen=True)
class Options:
    directory: Path
    store: Path
    model: str | None
    base_url: str | None
    resume: str | None


def parse(description: str) -> Options:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", metavar="DIR", help="what to review; its files are only read")
    parser.add_argument("--model", metavar="NAME", help="a model at OpenAI, with the key in OPENAI_API_KEY")
    parser.add_argument(
        "--base-url",
        metavar="URL",
        help="another chat-completions server for --model; if it needs the key, set OPENAI_BASE_URL instead",
    )
    parser.add_argument("--store", metavar="FILE", help=f"where runs are kept (default: {STORE})")
    parser.add_argument("--resume", metavar="RUN", help="carry on with a run that was stopped or killed")
    given = parser.parse_args()
    try:
        os.scandir(given.directory).close()
    except OSError as error:
        refuse(f"Cannot review {given.directory}: {error.strerror}.")
    if given.base_url and not given.model:
        refuse("--base-url needs --model NAME.")
    if given.model and not (given.base_url or os.getenv("OPENAI_BASE_URL") or os.getenv("OPENAI_API_KEY", "").strip()):
        refuse("--model needs a key in OPENAI_API_KEY, or a server of your own in --base-url.")
    directory = Path(given.directory).resolve()
    store = Path(given.store).absolute() if given.store else default_store(directory)
    return Options(directory, store, given.model, given.base_url, given.resume)


def default_store(directory: Path) -> Path:
    """In the current directory, unless that lies deeper inside the one under review."""
    if directory not in Path.cwd().parents:
        return Path.cwd() / STORE
    if Path(tempfile.gettempdir()).resolve().is_relative_to(directory):
        refuse(f"The run would be stored inside {directory}. Choose a place with --store FILE.")
    return Path(tempfile.mkdtemp(prefix="review-team-")) / STORE


def to_resume(options: Options, run: str) -> str:
    """It works from any directory."""
    words = [sys.executable, os.path.abspath(sys.argv[0]), str(options.directory)]
    flags = {"model": options.model, "base-url": options.base_url, "store": options.store, "resume": run}
    return " ".join(map(quote, words + [f"--{flag}={value}" for flag, value in flags.items() if value]))


def quote(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # shlex would pass a control character to the terminal as it is.
    return (
        "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\{b:03o}" for b in os.fsencode(word)) + "'"
    )


def refuse(message: str, status: int = 2) -> NoReturn:
    say(message)
    sys.exit(status)


@contextmanager
def plain_errors() -> Iterator[None]:
    # The runtime logs each retry and failed turn, which the display and the findings tell of already.
    logging.getLogger("looprig_trio").addFilter(lambda record: getattr(record, "event", "") not in SHOWN_ELSEWHERE)
    try:
        yield
    except KeyboardInterrupt:  # before the runtime opened, or after it closed
        sys.exit(130)
    except Exception as error:
        if lr.errors.find(error, lr.errors.KeyConflictError):
            refuse("That run reviews another directory. Leave out --resume to start a new one.")
        if (known := lr.errors.find(error, lr.errors.LooprigError)) is None:
            raise
        refuse(f"The review stopped: {known}", 1)
