"""Actors on Trio: bounded mailboxes, typed refs, an exit signal and phased teardown."""

from ._errors import ActorError, ActorExitedError, MailboxFullError
from ._mailbox import Mailbox, ReplyTo
from ._ref import Ref, spawn
from ._teardown import Step, StepOutcome, tear_down

__all__ = [
    "ActorError",
    "ActorExitedError",
    "Mailbox",
    "MailboxFullError",
    "Ref",
    "ReplyTo",
    "Step",
    "StepOutcome",
    "spawn",
    "tear_down",
]
