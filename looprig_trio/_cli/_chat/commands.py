"""The commands that begin with a slash. A pipe has none."""

import re

import attrs
import click
import trio

from ... import Runtime, Session, SessionStatus
from ... import event as ev
from ...messages import AssistantMessage, Message
from .._money import by_model, priced
from .._words import count, printable, tokens, utc

_COMMAND = re.compile(r"/([a-z]+)(?: +(.*))?", re.DOTALL)
_EVENTS_READ_BACK = 2000
_CHECKPOINTS_LISTED = 10

AT_ANY_TIME = "help", "usage", "quit", "exit"
BETWEEN_TURNS = "compact", "rewind", "fork"

HELP = """\
/help            This list
/usage           The tokens and the money that this session has spent
/compact         Summarise the conversation, to make room in the model's context
/rewind [N]      List the workspace's checkpoints, or put the files back as they were at checkpoint N
/fork [N] [ID]   Go on in a copy of this session, named ID, without your last N messages
/quit            Leave, as Ctrl-D does

Enter sends. Alt-Enter, or a space and a backslash before Enter, starts a new line.
Up and Down recall your messages, and Ctrl-R searches them. Ctrl-C clears the line, or interrupts the turn.
To send a message that looks like a command, begin it with a space."""


class Refused(Exception):
    """A command cannot be done as it was typed."""


@attrs.frozen
class Fork:
    """A request from `/fork` to go on in a copy of the session, up to the input `before`."""

    before: ev.InputAccepted | None
    id: str | None


def parse(line: str) -> tuple[str, list[str]] | None:
    found = _COMMAND.fullmatch(line.rstrip())
    return (found[1], (found[2] or "").split()) if found else None


async def run(runtime: Runtime, session: Session, first_loop: str, name: str, words: list[str]) -> Fork | None:
    """Carry out a slash command. Returns a `Fork` if it asks for one.

    Raises `Refused`, whatever the session raises, or `EOFError` to leave.
    """
    match name, words:
        case "help", []:
            click.echo(HELP, err=True)
        case "usage", []:
            await trio.to_thread.run_sync(_say_usage, await runtime.status(session.id))  # prices are slow to load
        case "compact", []:
            _say("Compacted." if await session.compact() else "There is nothing new to compact.")
        case "rewind", []:
            _list_checkpoints(session)
        case "rewind", [number] if _is_number(number):
            if all(each.seq != int(number) for each in session.checkpoints()):
                raise Refused(f"There is no checkpoint {number}. /rewind lists them.")
            undo = await session.rewind(int(number))
            _say(f"The files are as they were at checkpoint {number}. To undo that: /rewind {undo.seq}")
        case "fork", [*rest] if len(rest) <= 1 + (bool(rest) and _is_number(rest[0])):
            dropped = int(rest.pop(0)) if rest and _is_number(rest[0]) else 0
            before = await _input_from_the_end(runtime, session, first_loop, dropped) if dropped else None
            return Fork(before, rest[0] if rest else None)
        case "quit" | "exit", []:
            raise EOFError
        case _:
            usage = [line.partition("  ")[0] for line in HELP.splitlines() if line.startswith(f"/{name} ")]
            raise Refused(f"Usage: {usage[0]}" if usage else f"There is no command /{name}. See /help.")
    return None


async def recent_messages(runtime: Runtime, id: str, loop_id: str, upto: int) -> list[Message]:
    """What the user and the model or the workflow said, oldest first."""
    messages: list[Message] = []
    workflows = set()
    for event in await _recent_events(runtime, id, loop_id, upto):
        if isinstance(event, ev.HistoryImported):
            messages += event.messages
        elif isinstance(event, ev.ModelReplied) or (isinstance(event, ev.InputAccepted) and not event.reports_on):
            messages.append(event.message)
        elif isinstance(event, ev.WorkflowStarted):
            workflows.add(event.turn_id)
        elif isinstance(event, ev.TurnDone) and (event.from_tool or event.turn_id in workflows):
            messages.append(AssistantMessage(event.text))
    return [message for message in messages if message.role != "tool" and message.text]


async def first_called(runtime: Runtime, id: str, gates: list[ev.Gate], upto: int) -> ev.Gate:
    """Pick the gate to ask about next: of the first gate's loop, the one whose call the model made first.

    The gates of one reply open in any order, and whoever answers expects the order of its calls.
    """
    rivals = {gate.call.id: gate for gate in gates if gate.loop_id == gates[0].loop_id}
    events = await _recent_events(runtime, id, gates[0].loop_id, upto) if len(rivals) > 1 else []
    calls = [call for event in events if isinstance(event, ev.ModelReplied) for call in event.message.tool_calls]
    return next((rivals[call.id] for call in calls if call.id in rivals), gates[0])


async def _recent_events(runtime: Runtime, id: str, loop_id: str, upto: int) -> list[ev.LoopEvent]:
    after = max(upto - _EVENTS_READ_BACK, 0)
    events = await runtime.read_events(id, after=after, limit=upto - after) if upto else []
    return [event for event in events if isinstance(event, ev.LoopEvent) and event.loop_id == loop_id]


async def _input_from_the_end(runtime: Runtime, session: Session, loop_id: str, number: int) -> ev.InputAccepted:
    events = await _recent_events(runtime, session.id, loop_id, (await runtime.status(session.id)).last_seq)
    accepted = {each.input_id: each for each in events if isinstance(each, ev.InputAccepted) and not each.reports_on}
    sent = [accepted[each.turn_id] for each in events if isinstance(each, ev.TurnStarted) and each.turn_id in accepted]
    if number > len(sent):
        raise Refused(f"This session can go back by {count(len(sent), 'message')} at most.")
    return sent[-number]


def _say_usage(status: SessionStatus) -> None:
    cost = priced(status.usage_by_model, " Cost: {}.")
    _say(f"This session has spent {count(status.usage.total_tokens, 'token')}: {tokens(status.usage)}.{cost}")
    for line in by_model(status.usage_by_model) if any(status.usage_by_model) else ():
        _say(f"  {line}")


def _list_checkpoints(session: Session) -> None:
    if not (checkpoints := session.checkpoints()):
        raise Refused("There are no checkpoints, which a rig with a workspace makes. /fork 1 takes back a message.")
    for each in checkpoints[-_CHECKPOINTS_LISTED:]:
        _say(f"/rewind {each.seq:<6} {utc(each.at)[:-4]} UTC  {count(each.files, 'file')} ({each.trigger})")


def _is_number(word: str) -> bool:
    return word.isdecimal() and len(word) < 19


def _say(text: str) -> None:
    click.echo(printable(text), err=True)
