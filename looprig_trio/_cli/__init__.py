"""The `looprig` command. It owns flags, words and exit statuses, and uses the public API alone."""

import sys


def main() -> None:
    try:
        import click  # noqa: F401
    except ModuleNotFoundError:
        sys.exit("looprig: 'click' is missing: in a clone of looprig-trio, run pip install '.[cli]'")
    from ._app import run

    sys.exit(run())
