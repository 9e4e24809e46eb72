"""Findings travel in tool calls, so the journal holds them: a crash or a failed reviewer loses none."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec

import looprig_trio as lr
from looprig_trio import event as ev

UNRANKED = 4


@dataclass(frozen=True, order=True)
class Finding:
    """One remark on one line of a file."""

    path: str
    line: Annotated[int, msgspec.Meta(ge=1)]
    text: str


@dataclass
class Review:
    """`severities` has each finding once. `summary` is the lead's answer, and `problems` is what went wrong."""

    severities: dict[Finding, int] = field(default_factory=dict)
    summary: str = ""
    problems: list[str] = field(default_factory=list)


def reported(call: lr.ToolCall, root: Path) -> Iterator[Finding]:
    """A model may spell one path in several ways."""
    for found in call.arguments["findings"]:
        path = os.path.relpath(os.path.realpath(root / found["path"]), root)
        yield Finding(path, found["line"], found["text"].strip())


async def merge(runtime: lr.Runtime, session_id: str, root: Path) -> Review:
    """Everything that the team has reported, in this process or an earlier one."""
    review, calls, reviewers, seq = Review(), dict[str, lr.ToolCall](), 0, 0
    while events := await runtime.read_events(session_id, after=seq, limit=200):
        seq = events[-1].seq
        for event in events:
            match event:
                case ev.LoopStarted(loop="reviewer"):
                    reviewers += 1
                case ev.ModelReplied():
                    calls |= {call.id: call for call in event.message.tool_calls}
                case ev.ToolCallCompleted():
                    call = calls.pop(event.call_id)
                    if event.tool == "report_findings" and event.result.status == "ok":
                        review.severities |= dict.fromkeys(reported(call, root), UNRANKED)
                case ev.TurnDone(loop="lead"):
                    review.summary = event.text
                case ev.TurnFailed():
                    review.problems.append(f"The review is incomplete: the {event.loop} failed: {event.detail}")
                case ev.TurnInterrupted():
                    review.problems.append(f"The review is incomplete: the {event.loop} was stopped.")
    if not reviewers and not review.problems:
        review.problems.append("Nothing was reviewed: the lead started no reviewer.")
    return review
