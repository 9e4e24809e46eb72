"""Every closed set of strings. The values are stored and sent, so none may change."""

from enum import StrEnum, auto


class SessionErrorKind(StrEnum):
    """What a `SessionError` is about."""

    ID_GENERATION_FAILED = auto()
    LOOP_ID_GENERATION_FAILED = auto()
    LOOP_EXITED = auto()
    LOOP_NOT_FOUND = auto()
    EVENT_CHANNEL_CLOSED = auto()
    CONTEXT_DONE = auto()
    SESSION_CLOSING = auto()
    SESSION_FAULTED = auto()
    LOOP_DEPTH_EXCEEDED = auto()
    LOOP_QUOTA_EXCEEDED = auto()
    FOREIGN_BUILDER_MISSING = auto()
    COMPACTION_UNSUPPORTED = auto()
    DELEGATE_INTENT_APPEND_FAILED = auto()
    DELEGATE_ADMISSION_COMMIT_FAILED = auto()


class RejectReason(StrEnum):
    """Why a loop refused an input."""

    QUEUE_FULL = auto()
    SHUTTING_DOWN = auto()
    INTERNAL = auto()
    FOLLOW_UP_LIMIT = auto()


class TurnFailureReason(StrEnum):
    """Why a turn failed."""

    MODEL_ERROR = auto()
    EMPTY_RESPONSE = auto()
    INVALID_OUTPUT = auto()
    STEP_LIMIT = auto()
    TOKEN_LIMIT = auto()
    CRASH_LIMIT = auto()
    PROMPT_LOST = auto()
    LOOP_UNDEFINED = auto()
    INTERNAL = auto()
    GUARD = auto()
    INVALID_INPUT = auto()
    WORKFLOW_ERROR = auto()


class CommitCancelReason(StrEnum):
    """Why a model's reply was discarded."""

    TURN_CANCELLED = "turn cancelled"


class ShutdownCleanupPhase(StrEnum):
    """The parts of teardown that have a deadline, in order."""

    LOOP_SEND = auto()
    LOOP_DRAIN = auto()
    HUSTLE_DRAIN = auto()
    COLLAB_BROKER = auto()
    CHECKPOINT_DRAIN = auto()
    SESSION_RESOURCES = auto()
    HUB_STOP = auto()
    LEASE_RELEASE = auto()


class StopReason(StrEnum):
    """What began a teardown."""

    SHUTDOWN = auto()
    RUNTIME_CLOSED = auto()
    SIGNAL = auto()
    IDLE = auto()
    FAULT = auto()
    DELETED = auto()
    HELD = auto()


class SessionState(StrEnum):
    """What a session is doing.

    One that is parked at a gate, or at any other wait of a call, stays in that state after it has stopped.
    """

    IDLE = auto()
    RUNNING = auto()
    WAITING_ON_GATE = auto()
    WAITING_ON_RESULT = auto()
    STOPPED = auto()


class TroubleKind(StrEnum):
    """Why a person should look at a session."""

    FAILED_TURN = auto()
    UNKNOWN_OUTCOME = auto()
    HELD = auto()


class WaitKind(StrEnum):
    """What a session waits for."""

    GATE = auto()
    QUESTION = auto()
    DELAYED_INPUT = auto()
    DEFERRED_RESULT = auto()
    CHILD = auto()
    SLEEP = auto()
    SCHEDULE = auto()


class StepKind(StrEnum):
    """What a name in a durable function stands for: the method of `ToolContext` that it was given to."""

    STEP = auto()
    SLEEP = auto()
    APPROVAL = auto()
    RECEIVE = auto()
    ASK = auto()


class StepStatus(StrEnum):
    """How a step or a wait ended. After `retrying` and `not_started`, the step is started again."""

    OK = auto()
    FAILED = auto()
    UNKNOWN = auto()
    TIMED_OUT = auto()
    RETRYING = auto()
    NOT_STARTED = auto()


class ToolStatus(StrEnum):
    """How a tool call ended. `unknown`: it started, and was then interrupted, timed out or lost."""

    OK = auto()
    ERROR = auto()
    DENIED = auto()
    NOT_STARTED = auto()
    UNKNOWN = auto()


class Decision(StrEnum):
    """An answer to a gate."""

    APPROVE = auto()
    APPROVE_ALWAYS = auto()
    DENY = auto()


class Access(StrEnum):
    """What a policy says of one requirement."""

    ALLOW = auto()
    GATE = auto()
    DENY = auto()


class GateErrorKind(StrEnum):
    """Why an answer to a gate was refused."""

    NOT_FOUND = auto()
    ALREADY_DECIDED = auto()
    CLOSED = auto()
    ACTION_INVALID = auto()


class CompletionErrorKind(StrEnum):
    """Why a result for a call was refused."""

    NOT_OPEN = auto()
    ALREADY_COMPLETED = auto()


class RequestValidationKind(StrEnum):
    """What is wrong with a `tools.Request`."""

    INVALID_FIELD = auto()
    DUPLICATE_REQUIREMENT = auto()
    DUPLICATE_CANDIDATE = auto()
    DUPLICATE_GRANT_PAIR = auto()
    INVALID_COMMAND_GRANT = auto()
    MISSING_GRANT_BINDING = auto()


class Lane(StrEnum):
    """Where a hustle runs. A `blocking` run keeps its session from being idle."""

    BLOCKING = auto()
    BACKGROUND = auto()


class RequestReason(StrEnum):
    """What is wrong with a request to run a hustle."""

    INVALID_CONTEXT = auto()
    RUNTIME_UNAVAILABLE = auto()
    UNKNOWN_DEFINITION = auto()
    INVALID_CAUSE = auto()
    INVALID_INPUT = auto()
    INPUT_TOO_LARGE = auto()
    NIL_VALIDATOR = auto()


class AdmissionReason(StrEnum):
    """Why a lane did not take a run of a hustle."""

    INVALID_CONTEXT = auto()
    INVALID_PARTICIPATION = auto()
    NIL_FINALIZER = auto()
    RUN_ID = auto()
    FULL = auto()
    CLOSED = auto()
    POISONED = auto()


class QueueFailureReason(StrEnum):
    """Why an admitted run of a hustle never got its slot."""

    CANCELED = auto()
    TIMEOUT = auto()
    CLOSED = auto()
    POISONED = auto()


class RunStage(StrEnum):
    """How far a run of a hustle had come when it failed."""

    QUEUE = auto()
    MODEL_RESOLUTION = auto()
    INFERENCE = auto()
    OUTPUT = auto()
    TERMINAL = auto()
    FINALIZATION = auto()


class RunReasonCode(StrEnum):
    """Why a run of a hustle failed."""

    REJECTED = auto()
    CANCELED = auto()
    TIMEOUT = auto()
    MODEL_RESOLUTION = auto()
    INFERENCE = auto()
    INVALID_OUTPUT = auto()
    TERMINAL = auto()
    FINALIZATION = auto()
    INTERNAL = auto()


class OutputReason(StrEnum):
    """What is wrong with a hustle's answer."""

    INVALID_SHAPE = auto()
    EMPTY_TEXT = auto()
    TOO_LARGE = auto()
    INVALID_JSON = auto()
    FINISH_REASON = auto()
    REJECTED = auto()


class ToolResponseReason(StrEnum):
    """What is wrong with the tool calls that a hustle's model asked for."""

    TOO_LARGE = auto()
    FINISH_REASON = auto()
    DUPLICATE_CALL_ID = auto()
    UNKNOWN_TOOL = auto()
    MALFORMED_ARGUMENTS = auto()


class EvidenceReason(StrEnum):
    """Why a hustle's evidence could not be gathered."""

    PREPARATION = auto()
    EXECUTION = auto()
    ACCESS_REFUSED = auto()
    INVALID_RESULT = auto()
    RESULT_TOO_LARGE = auto()
    EVIDENCE_TOO_LARGE = auto()
    ROUNDS_EXCEEDED = auto()
    CALLS_PER_ROUND_EXCEEDED = auto()
    CALLS_EXCEEDED = auto()
    INTERNAL = auto()
