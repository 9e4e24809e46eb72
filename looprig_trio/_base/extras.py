from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports of an optional dependency, so that a missing one names the command to install it.

    The command gives a path, since the package is on no index and its name would find nothing, or a stranger's code.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name!r} is missing: in a clone of looprig-trio, run pip install '.[{extra}]'",
            name=error.name,
        ) from None
