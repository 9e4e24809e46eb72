class ActorError(Exception):
    """The base of the kernel's errors. It is raised itself when an actor would wait for itself."""


class MailboxFullError(ActorError):
    """Raised by `tell_nowait` when the mailbox has no room."""


class ActorExitedError(ActorError):
    """The actor ended, or began to, before it took the message or answered it. If it crashed, that is the cause."""

    def __init__(self, name: str, crash: BaseException | None = None, *, running: bool = False) -> None:
        state = "takes no more mail" if running else "has crashed" if crash else "has exited"
        super().__init__(f"actor {name!r} {state}")
        self.name = name
        self.__cause__ = crash
