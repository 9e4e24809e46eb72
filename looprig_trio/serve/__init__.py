"""A runtime's sessions over HTTP. It needs the `serve` extra.

It owns routes, authorisation and what clients can do to a connection. It uses the public API alone, and reaches
sessions through refs, so any server on a store can answer any request.
"""

try:
    from ._access import bearer_token
    from ._ag_ui import PageTools
    from ._app import create_app
    from ._loopback import run_console
    from ._server import run_server
except ModuleNotFoundError as error:
    advice = f"{error.name!r} is missing: in a clone of looprig-trio, run pip install '.[serve]'"
    raise ModuleNotFoundError(advice, name=error.name) from None

__all__ = ["PageTools", "bearer_token", "create_app", "run_console", "run_server"]
