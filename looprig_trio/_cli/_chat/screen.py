"""What a chat prints."""

import difflib
import json
import sys
from collections.abc import Iterator, Mapping

import click

from ... import event as ev
from ...errors import TurnFailureReason
from ...messages import Message, ToolStatus, Usage
from .._money import priced
from .._trouble import command_line, how_to_settle
from .._words import asked, brief, content, gist, is_approval, printable, prose, question, short_id, tokens
from .replies import MarkdownReplies, PlainReplies

_RECAP_CHARACTERS = 1500
_COMPARED_LINES = 2000  # comparing takes time that grows with the square


class Screen:
    """Shows the first loop's text, and what every loop does."""

    def __init__(self, first_loop: str, *, interactive: bool) -> None:
        self.first_loop, self._interactive = first_loop, interactive
        self.replies = MarkdownReplies() if interactive and sys.stdout.isatty() else PlainReplies()
        self._offset = 0
        self.failed = False
        self.stored_as: str | None = None  # the session's id, unless nothing is kept
        self.spent: Mapping[str, Usage] = {}  # by the session, for each model

    def show(self, event: ev.Event) -> None:
        if not isinstance(event, ev.LoopEvent | ev.LiveEvent):
            return
        is_first = event.loop_id == self.first_loop
        who = "" if is_first else f"{short_id(event)}: "
        match event:
            case ev.TokenDelta() if is_first and event.offset == self._offset:  # after a drop, the reply has the rest
                self._offset += len(event.text)
                self.replies.stream(event.text)
            case ev.ModelReplied() if is_first and not event.message.tool_calls:
                if event.message.interrupted and isinstance(self.replies, MarkdownReplies):
                    self._finish_reply(event.message.text)
                # Otherwise the next event says whether it is the answer.
            case ev.OutputRejected() if is_first:
                self._finish_reply("")
                self.note("the answer does not fit the output type", "yellow")
            case ev.ModelReplied():
                if is_first:
                    self._finish_reply(event.message.text)
                for call in event.message.tool_calls:
                    self.note(f"{who}→ {call.name} {call.arguments_json}", "cyan")
                if event.message.truncated:
                    self.note(f"{who}the provider cut the reply short", "yellow")
            case ev.ModelRetrying():
                if is_first:
                    self._finish_reply("")
                self.note(f"{who}the model failed, and starts again in {event.delay:.1f} s: {event.error}", "yellow")
            case ev.ToolProgress():
                self.note(f"{who}  {event.tool}: {event.text}")
            case ev.ToolCallCompleted() if event.result.status is ToolStatus.OK:
                self.note(f"{who}← {event.tool}: {content(event.result)}")
            case ev.ToolCallCompleted():
                self.note(f"{who}← {gist(event)}", "yellow")
            case ev.ToolCallDeferred():
                self.note(f"{who}{event.tool} waits for the result of call {event.call_id} from outside", "yellow")
            case ev.StepEvent():
                self._show_step(who, event)
            case ev.WorkHeld():
                self.note(f"{who}held, as this rig cannot carry it on: {event.detail}", "red", width=2000)
            case ev.HandedOff():
                self.note(f"{who}{event.loop} hands off to {event.to}", "cyan")
            case ev.TurnDone() if is_first:
                self._finish_reply(event.text, is_json=event.is_json)
                if event.truncated:
                    self.note("the provider cut the reply short", "yellow")
                if event.usage.total_tokens:
                    self.note(f"tokens: {tokens(event.usage)}{priced(self.spent, '; session: {}')}")
            case ev.TurnFailed() if is_first:
                self._finish_reply("")
                self.failed = True
                self.note(f"the turn failed: {gist(event)}", "red", width=2000)
                if event.reason is TurnFailureReason.WORKFLOW_ERROR:
                    for line in self._ways_to_retry(event):
                        self.note(line, "yellow", width=2000)
            case ev.TurnInterrupted() if is_first:
                self._finish_reply("")
                self.failed = True
                self.note("interrupted", "yellow")

    def _show_step(self, who: str, event: ev.StepEvent) -> None:
        status = event.status if isinstance(event, ev.StepEnded) else None
        if isinstance(event, ev.StepStarted):
            self.note(f"{who}→ {gist(event)}", "cyan", width=2000)
        elif event.kind is ev.StepKind.APPROVAL and isinstance(event, ev.StepEnded):
            answer = json.loads(event.value_json)
            by = f" by {answer['by']}" if answer["by"] else ""
            self.note(f"{who}← approval {event.name!r} {'approved' if answer['approved'] else 'denied'}{by}")
        else:
            self.note(f"{who}← {gist(event)}", None if status is ev.StepStatus.OK else "yellow")

    def _ways_to_retry(self, failure: ev.TurnFailed) -> Iterator[str]:
        yield "Sending the input again would repeat the steps that were done. A retry does not."
        if (id := self.stored_as) is None:
            yield "To be able to retry, pass --store."
            return
        for step_id in failure.unknown_steps:
            yield f"First settle the unknown step: {how_to_settle(id, step_id)}."
        yield f"To retry: {command_line('retry', id, failure.turn_id)}"

    def show_gate(self, gate: ev.Gate) -> None:
        """Print what a gate asks. It is never shortened: a person has to see all that they approve."""
        self.replies.pause()
        if gate.question:
            click.secho(f"{printable(short_id(gate))} asks: {prose(question(gate))}", fg="yellow", err=True)
            return
        if is_approval(gate):
            click.secho(printable(f"{short_id(gate)} asks for {asked(gate)}"), fg="yellow", err=True)
            return
        arguments, diff = (self._interactive and _as_an_edit(gate)) or (gate.call.arguments_json, [])
        click.secho(printable(f"{short_id(gate)} wants to call {gate.tool} {arguments}"), fg="yellow", err=True)
        for line in diff:
            shown = "\t".join(map(printable, line.split("\t")))
            click.secho(f"  {shown}", fg={"-": "red", "+": "green"}.get(line[0]), err=True)
        lines = [f"  {gate.summary}"] if gate.summary else []
        for requirement in gate.requirements:
            lines.append(f"  needs: {requirement.description}")
            lines += [f"  always would allow: {candidate.description}" for candidate in requirement.candidates]
        for line in lines:
            click.secho(printable(line), fg="yellow", err=True)

    def recap(self, messages: list[Message]) -> None:
        for message in messages:
            text = message.text[:_RECAP_CHARACTERS] + "…" * (len(message.text) > _RECAP_CHARACTERS)
            if message.role == "assistant" and isinstance(self.replies, MarkdownReplies):
                self.replies.finish(text)
            else:
                lines = prose(text).replace("\n", "\n  ")
                click.secho(("> " if message.role == "user" else "") + lines, dim=True, err=True)

    def note(self, text: str, colour: str | None = None, *, width: int = 200) -> None:
        self.replies.pause()
        click.secho(brief(text, width), fg=colour, dim=colour is None, err=True)

    def _finish_reply(self, text: str, *, is_json: bool = False) -> None:
        self._offset = 0
        self.replies.pause()
        (PlainReplies() if is_json else self.replies).finish(text)  # Markdown would eat backslashes and asterisks


def _as_an_edit(gate: ev.Gate) -> tuple[str, list[str]] | None:
    """Split a call that changes a file into its other arguments and a diff. `None` for any other call."""
    arguments = gate.arguments
    if isinstance(arguments.get("old_text"), str) and isinstance(arguments.get("new_text"), str):
        diff = list(_diff(arguments.pop("old_text").split("\n"), arguments.pop("new_text").split("\n")))
    elif "path" in arguments and isinstance(arguments.get("content"), str):
        diff = ["content:", *_diff([], arguments.pop("content").split("\n"))]
    else:
        return None
    return json.dumps(arguments, ensure_ascii=False), diff


def _diff(old: list[str], new: list[str]) -> Iterator[str]:
    """Yield a diff that leaves out no line of either text."""
    changes = [("replace", 0, len(old), 0, len(new))]
    if max(len(old), len(new)) <= _COMPARED_LINES:
        changes = list(difflib.SequenceMatcher(None, old, new).get_opcodes())
    for change, old_start, old_end, new_start, new_end in changes:
        yield from (("  " if change == "equal" else "- ") + line for line in old[old_start:old_end])
        if change != "equal":
            yield from ("+ " + line for line in new[new_start:new_end])
