from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports of an optional dependency, so that a missing one names the command to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name!r} is missing: run pip install 'looprig-trio[{extra}]' (in a checkout, '.[{extra}]')",
            name=error.name,
        ) from None
