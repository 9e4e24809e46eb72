"""Actors on Trio: bounded mailboxes, typed refs, restarts, an exit signal and phased teardown.

This package owns how mail gets to a task and how that task ends. It knows nothing of agents, and may not import
`looprig_trio`.

Every public function is protected from KeyboardInterrupt. Half of a hand-over (a task woken but still listed as
waiting, or unlisted but never woken) would crash or hang the program that Ctrl-C was meant to end. What a protected
function calls is protected too, so the helpers behind them carry no decorator.
"""

from ._errors import ActorError, ActorExitedError, MailboxFullError
from ._mailbox import Mailbox
from ._ref import Ref, spawn
from ._reply import PendingReply, ReplyTo
from ._restart import Restart
from ._teardown import Step, StepOutcome, tear_down

__all__ = [
    "ActorError",
    "ActorExitedError",
    "Mailbox",
    "MailboxFullError",
    "PendingReply",
    "Ref",
    "ReplyTo",
    "Restart",
    "Step",
    "StepOutcome",
    "spawn",
    "tear_down",
]
