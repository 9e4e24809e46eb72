"""A stand-in for a model, made of a few rules. Like a real one, it knows only what is in the request."""

import json
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import looprig_trio as lr
from looprig_trio.testing import FunctionModel

from .tools import CHECKED_AT_ONCE

DESCRIPTION = "offline rules for TODO, FIXME and Python syntax errors (--model NAME uses a real model)"
REVIEWERS = 4
TASK = "Review the files named "


def respond(request: lr.ModelRequest) -> str | list[lr.ToolCall]:
    """One model plays every part, and the request says which."""
    first = request.messages[0].text
    match request.loop:
        case "lead":
            return lead(request.messages)
        case "reviewer":
            return reviewer(first.removeprefix(TASK), request.messages)
        case "title":
            return f"Review of {json.loads(first)['directory']}"
        case _:
            return json.dumps({"severities": [severity(finding["text"]) for finding in json.loads(first)]})


def severity(text: str) -> int:
    return 1 if text.startswith("SyntaxError:") else 2 if "FIXME" in text else 3


def lead(messages: Sequence[lr.Message]) -> str | list[lr.ToolCall]:
    step = last_step(messages)
    if not step:
        return [lr.ToolCall("list_files", {})]
    if step[0][0].name == "list_files":
        paths = [entry["path"] for entry in parse(*step[0])["entries"] if entry["kind"] == "file"]
        return [lr.ToolCall("start_agent", {"agent": "reviewer", "task": TASK + glob}) for glob in split(paths)]
    reports = [json.loads(parse(call, result)["response"]) for call, result in step if result.status == "ok"]
    skipped = Counter[str]()
    for report in reports:
        for kind, count in report["skipped"].items():
            # Every reviewer passes the same directories.
            skipped[kind] = count if kind.endswith("directory") else skipped[kind] + count
    counts = ", ".join(
        f"{kind.replace('skipped', 'non-source')} ({count:,})" for kind, count in sorted(skipped.items())
    )
    return f"{len(reports)} of {len(step)} reviewers finished. Skipped: {counts or 'nothing'}."


def split(sample: list[str]) -> list[str]:
    """Globs that share out all names by their first letter. The sample decides only how even the shares are."""
    initials = sorted(first for path in sample if (first := path.rpartition("/")[2][0]) in string.ascii_lowercase)
    if not initials:
        return ["*"]
    ends = sorted({initials[(len(initials) * share - 1) // REVIEWERS] for share in range(1, REVIEWERS)})
    starts = ["a", *(chr(ord(end) + 1) for end in ends[:-1])]
    return [*(f"[{start}-{end}]*" for start, end in zip(starts, ends, strict=True)), f"[!a-{ends[-1]}]*"]


def reviewer(glob: str, messages: Sequence[lr.Message]) -> str | list[lr.ToolCall]:
    step = last_step(messages)
    if not step:
        return [
            lr.ToolCall("search_files", {"pattern": r"\b(TODO|FIXME)\b", "glob": glob}),
            lr.ToolCall("list_files", {"glob": f"{glob}.[pP][yY]"}),
        ]
    if calls := [then for call, result in step if result.status == "ok" for then in follow_up(call, result)]:
        return calls
    # Only now does a failed call fail the reviewer, so that all which the others found has been reported.
    asked = {call.id: call for message in messages if message.role == "assistant" for call in message.tool_calls}
    skipped = Counter[str]()
    for message in messages:
        if message.role == "tool":
            skipped.update(parse(asked[message.call_id], message).get("skipped", {}))
    return json.dumps({"skipped": skipped})


def follow_up(call: lr.ToolCall, result: lr.ToolResult) -> Iterator[lr.ToolCall]:
    """Each page is dealt with as it comes, so no call or result grows with the directory."""
    page = parse(call, result)
    if page.get("next"):
        yield lr.ToolCall(call.name, call.arguments | page["next"])
    paths = [entry["path"] for entry in page.get("entries", ()) if entry["kind"] == "file"]
    for start in range(0, len(paths), CHECKED_AT_ONCE):
        yield lr.ToolCall("check_syntax", {"paths": paths[start : start + CHECKED_AT_ONCE]})
    if findings := page.get("errors") or [as_finding(match) for match in page.get("matches", ())]:
        yield lr.ToolCall("report_findings", {"findings": findings})


def as_finding(match: dict[str, Any]) -> dict[str, Any]:
    note = " [part of a long line]" if match.get("cut") else ""
    return {"path": match["path"], "line": match["line"], "text": match["text"].strip() + note}


def last_step(messages: Sequence[lr.Message]) -> list[tuple[lr.ToolCall, lr.ToolResult]]:
    """The calls of the latest reply, each with its result."""
    results: list[lr.ToolResult] = []
    for message in reversed(messages):
        if message.role == "assistant":
            return list(zip(message.tool_calls, reversed(results), strict=True))
        if message.role == "tool":
            results.append(message)
    return []


def parse(call: lr.ToolCall, result: lr.ToolResult) -> Any:
    if result.status != "ok":
        raise lr.errors.ModelError(f"{call.name}: {result.text}")
    return json.loads(result.text)


model = FunctionModel(respond)
