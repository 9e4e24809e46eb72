"""The names of the runtime's rules, and the error for one that is broken."""

ONE_RESULT = "each call has one result"
RUNS_ONCE = "no tool runs twice"
STORED_FIRST = "nothing is acted on before it is stored"
ANSWERED = "every accepted input is answered or resumable"
STOPPED_LAST = "SessionStopped is last"
IN_ORDER = "the inbox is applied once, in order"
FINALIZED = "each hustle ends once, and is finalized once"
STEP_RUNS_ONCE = "no step runs twice"
STEP_OUTCOME = "each step has a truthful outcome"
NOTHING_OPEN = "a function leaves no step or wait open"
NOTHING_WITHDRAWN = "parking and shutdown withdraw nothing"
VALUES = "the stored values are those of the journal"


class BrokenInvariantError(Exception):
    def __init__(self, rule: str, detail: str) -> None:
        super().__init__(f"the runtime broke its rule {rule!r}: {detail}")
        self.rule = rule


def require(condition: object, rule: str, detail: str) -> None:
    if not condition:
        raise BrokenInvariantError(rule, detail)
