"""What callers were told, what the model and the tools did, and which faults struck. None of it is the runtime's."""

import math
from collections import Counter

import attrs
import trio

LEASE_TTL, STORE_TIMEOUT = 15, 5
MOST_SKEW = 1  # seconds by which a machine's clock may be off, either way
_BREATHER = 1  # two faults that are no further apart count as one


@attrs.define(eq=False)
class Call:
    """One call of the public API. With neither a `value` nor an `error`, its process ended first."""

    verb: str
    session: str
    process: object
    number: int | None  # of the input that it is about
    began: float
    ended: float = math.inf
    returned: bool = False
    value: object = None
    error: BaseException | None = None

    def overlaps(self, began, ended):
        return self.began <= ended and began <= self.ended

    def __str__(self):
        about = "" if self.number is None else f" of #{self.number}"
        return f"{self.verb}{about} on {self.session} through {self.process}"


@attrs.define(eq=False)
class Input:
    """An input that a user has sent, in one or more `calls`. Its text says what the model is to do."""

    number: int
    session: str
    task: str
    delay: float = 0
    steer: bool = False
    calls: list[Call] = attrs.Factory(list)
    seen: list[float] = attrs.Factory(list)  # when a model began its turn
    runs: list["Run"] = attrs.Factory(list)
    results: list["Result"] = attrs.Factory(list)
    due: float | None = None  # of its gate or its deferred call
    plan: list[tuple[str, list["Step"]]] = attrs.Factory(list)  # of its durable function
    added: "Step" = attrs.Factory(lambda: Step("added", "charge"))  # by a new release, before all others
    failures: list[float] = attrs.Factory(list)  # when that function raised

    @property
    def steps(self):
        return [self.added, *(step for _, steps in self.plan for step in steps)]

    @property
    def text(self):
        return f"{self.task} #{self.number}"


@attrs.define(eq=False)
class Run:
    """One run of a tool. It has `returned` only if it ran to its end."""

    process: object
    call_id: str
    began: float
    returned: float | None = None


@attrs.define(eq=False)
class Try(Run):
    """One run of a step. Its `call_id` is the step's id."""

    result: str = ""
    has_acted: bool = False
    has_failed: bool = False  # and said that it had no effect


@attrs.define(eq=False)
class Sight:
    """What one run of a durable function got. It is `firm` once the run has acted on it."""

    outcome: object
    at: float
    firm: bool = False


@attrs.define(eq=False)
class Step:
    """A step or a wait of a plan, over all runs."""

    name: str
    kind: str
    seconds: float = 0  # of a sleep
    is_in_a_race: bool = False
    id: str | None = None
    reached: float = math.inf  # when a run first came to it
    tries: list[Try] = attrs.Factory(list)
    sights: list[Sight] = attrs.Factory(list)
    branches: list[Sight] = attrs.Factory(list)  # the order in which it, and what is beside it, came back
    answer: str | None = None  # that a user sends to a wait, in the calls `answers`
    answers: list[Call] = attrs.Factory(list)
    confirmations: list[Call] = attrs.Factory(list)  # in which a user says that it happened
    denials: list[Call] = attrs.Factory(list)  # or that it did not


@attrs.frozen
class Result:
    """A tool's result, as the model was shown it."""

    status: str
    text: str
    at: float


@attrs.define(eq=False)
class Fault:
    """A time in which `process`, or everybody, could not count on the store or could not run.

    A call that was made in it may go on hanging for its `aftermath`.
    """

    kind: str
    process: object
    began: float
    ended: float
    aftermath: float = 0


class Notes:
    def __init__(self, story):
        self.tell = story.tell
        self.calls: list[Call] = []
        self.inputs: dict[int, Input] = {}
        self.faults: list[Fault] = []
        self.ticks: list[tuple[str, float]] = []  # the inputs of schedules, and when each was seen
        self.holds: list[tuple[str, float]] = []  # the session, and when a rig could not carry its work on
        self.dawdles: list[tuple[str, float, float]] = []  # the session, and from when to when its user's code was slow
        self.injected = Counter()
        self.rolled_back: set[str] = set()  # the sessions that lost commits with no owner there to know
        self.shortened = []  # a session, and from when to when its journal may have lacked commits
        self.alarms: list[tuple[str, str, str]] = []  # the rule, the session and what happened

    def new_input(self, session, task, **options):
        number = len(self.inputs) + 1
        self.inputs[number] = Input(number, session, task, **options)
        return self.inputs[number]

    def fault(self, kind, process, seconds, *, aftermath=0):
        now = trio.current_time()
        self.faults.append(Fault(kind, process, now, now + seconds, aftermath))

    def calls_to(self, session, *verbs):
        return [call for call in self.calls if call.session == session and call.verb in verbs]

    def was_troubled(self, process, began, ended, *, for_at_least=0):
        """Whether a stretch of faults that followed each other fell into that time: on a process, or on any."""
        start = end = felt_until = -math.inf
        for fault in sorted(self.faults, key=lambda fault: fault.began):
            if process is None or fault.process in (process, None):
                start = fault.began if fault.began > felt_until else start
                end, felt_until = max(end, fault.ended), max(felt_until, fault.ended + fault.aftermath + _BREATHER)
                if start <= ended and began <= felt_until and end - start >= for_at_least:
                    return True
        return False

    def found_nothing_in_a_short_journal(self, stop):
        """Whether an interrupt was aimed by a journal that had lost commits, and so said that it stopped nothing."""
        is_short = any(id == stop.session and stop.overlaps(began, ended) for id, began, ended in self.shortened)
        return stop.verb in ("interrupt", "stop_child") and stop.value is False and is_short

    def was_cut_off(self, process, began, ended):
        """Whether a process met trouble that lasted as long as a lease, which is more than it has to ride out."""
        return self.was_troubled(process, began, ended, for_at_least=LEASE_TTL)
