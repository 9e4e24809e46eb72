"""`chat`: one session, in a terminal or a pipe. Replies go to standard output, and all else to standard error.

It uses the public API alone. No text from a model, a tool or the store is printed before `_words` has made it safe.
"""

import sys

import click
import trio

from .._shared import deps_option, load_deps, load_rig


@click.command()
@click.argument("spec", metavar="MODULE:RIG")
@click.option(
    "--store",
    metavar="STORE",
    envvar="LOOPRIG_STORE",
    show_envvar=True,
    help="The path of a SQLite file, or a postgresql:// URL. Without it, nothing is kept.",
)
@click.option("--session", "id", metavar="ID", help="Resume this session, or create it under this id.")
@deps_option
def chat(spec: str, store: str | None, id: str | None, deps: str | None) -> None:
    """Talk to a rig. Ctrl-C interrupts a turn, Ctrl-D leaves, and /help lists the rest.

    In a pipe, each line is one input, or the answer to the gate that is open.
    """
    if id is not None and store is None:
        raise click.UsageError("--session needs --store, which is where sessions are kept")
    if sys.stdin is None:  # its descriptor would go to the next file opened, and we would wait on that
        raise click.UsageError("standard input is closed; chat needs a terminal, a pipe or a file")
    rig = load_rig(spec)
    from .conversation import converse  # here, so that the other commands do not wait for rich and prompt_toolkit

    if not trio.run(converse, rig, store, id, load_deps(deps)):
        raise click.exceptions.Exit(1)
