from ._base import LooprigError, safe_text


class StoreError(LooprigError):
    """A store could not do what was asked.

    If `uncertain`, a write may have taken effect all the same. If `passing`, the same call may succeed later,
    as when a server is restarting.
    """

    passing = False  # for a subclass that does not call this constructor

    def __init__(
        self, message: str, cause: BaseException | None = None, *, uncertain: bool = False, passing: bool = False
    ) -> None:
        super().__init__(message, cause)
        self.uncertain, self.passing = uncertain, passing


class InboxFullError(LooprigError):
    """Too many commands wait for the session's owner. This one was not stored."""

    def __init__(self, session_id: str) -> None:
        super().__init__(f"the inbox of session {session_id!r} is full; retry once a runtime has caught up with it")
        self.session_id = session_id


class LeaseHeldError(LooprigError):
    """Another runtime, `holder`, owns the session."""

    def __init__(self, session_id: str, holder: str) -> None:
        super().__init__(f"session {session_id!r} is held by {holder}; shut it down there, or open it with wait=True")
        self.session_id, self.holder = session_id, holder


class LeaseLostError(LooprigError):
    """The lease with this `epoch` was released, taken over, or could not be renewed."""

    def __init__(self, session_id: str, epoch: int, cause: BaseException | None = None) -> None:
        why = f" ({safe_text(cause)})" if cause else ""
        super().__init__(f"the lease on session {session_id!r} (epoch {epoch}) is lost{why}", cause)
        self.session_id, self.epoch = session_id, epoch


class JournalLeaseLostError(LooprigError):
    """The session no longer owns its journal. Its `cause` is the `LeaseLostError`."""

    def __init__(self, cause: LeaseLostError) -> None:
        super().__init__(f"{cause}, so this runtime stores nothing more for it", cause)
        self.session_id, self.epoch = cause.session_id, cause.epoch


class JournalNotReadyError(LooprigError):
    """The opening `LeaseFence` was not acknowledged, so the session did not start."""

    def __init__(self, session_id: str, cause: BaseException) -> None:
        super().__init__(f"session {session_id!r} could not open its journal: {safe_text(cause)}", cause)
        self.session_id = session_id


class _WriteError(LooprigError):
    _outcome: str

    def __init__(self, subject: str, msg_id: str, expected: int, cause: BaseException) -> None:
        super().__init__(f"record {expected + 1} of session {subject!r} {self._outcome}: {safe_text(cause)}", cause)
        self.subject, self.msg_id, self.expected = subject, msg_id, expected


class AppendError(_WriteError):
    """A write definitely failed: the batch `msg_id`, after position `expected` of the session `subject`."""

    _outcome = "was not stored"


class AmbiguousAckError(_WriteError):
    """A write may or may not have happened. It has `AppendError`'s fields. Restore the session to find out."""

    _outcome = "may or may not be stored"


class RecordTooLargeError(LooprigError):
    """A record of `size` bytes had to go into a blob, and the blob could not be stored."""

    def __init__(self, subject: str, msg_id: str, size: int, cause: BaseException) -> None:
        super().__init__(
            f"a record of {size:,} bytes in session {subject!r} was not stored as a blob: {safe_text(cause)}",
            cause,
        )
        self.subject, self.msg_id, self.size = subject, msg_id, size


class _ReplayError(LooprigError):
    _problem: str

    def __init__(self, subject: str, seq: int, detail: str, cause: BaseException | None = None) -> None:
        super().__init__(f"record {seq} of session {subject!r} {self._problem}: {detail}", cause)
        self.subject, self.seq = subject, seq


class ReplayReadError(_ReplayError):
    """The record at `seq` in the session `subject` is missing, or the store failed to read it."""

    _problem = "cannot be read"


class ReplayDecodeError(_ReplayError):
    """The record at `seq` in the session `subject` is damaged."""

    _problem = "cannot be decoded"


class NewerFormatError(ReplayDecodeError):
    """The record at `seq` is in a format that only a later release can read. Nothing was changed."""

    _problem = "is in a newer format"


class BlobUnavailableError(_ReplayError):
    """The blob that the record at `seq` points to cannot be read."""

    _problem = "points to a blob that cannot be read"


class BlobIntegrityError(_ReplayError):
    """The blob that the record at `seq` points to does not match its SHA-256."""

    _problem = "points to a damaged blob"
