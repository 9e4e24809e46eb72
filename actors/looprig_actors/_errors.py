class ActorError(Exception):
    """The base of the kernel's errors."""


class MailboxFullError(ActorError):
    """`tell_nowait` found no room."""


class ActorExitedError(ActorError):
    """The actor ended before it took the message or answered it. If it crashed, that is the cause."""

    def __init__(self, name: str, crash: BaseException | None = None) -> None:
        super().__init__(f"actor {name!r} has {'crashed' if crash else 'exited'}")
        self.name = name
        self.__cause__ = crash
