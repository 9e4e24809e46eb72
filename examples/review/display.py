"""All that is printed. File names, file text and a model's words are escaped on the way out."""

import re
import signal
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import looprig_trio as lr
from looprig_trio import event as ev

from .findings import Review

if TYPE_CHECKING:
    from rich.tree import Tree


def escape(text: str) -> str:
    """One line that a terminal shows and does not obey. Tabs stay, as do the joiners in Persian and emoji."""
    return "".join(c if c.isprintable() or c in "\t\u200c\u200d" else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    print(escape(text), file=sys.stderr)


def print_findings(review: Review) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # for `| head`
    for finding in sorted(review.severities, key=lambda finding: (review.severities[finding], finding)):
        # A name such as "a.py:1: fine" must not read as a finding in another file.
        path = re.sub(r":(?=\d)", r"\\x3a", finding.path.replace("\\", "\\\\"))
        line = escape(f"{path}:{finding.line}: {finding.text}")
        sys.stdout.buffer.write(f"{line}\n".encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.buffer.flush()
    if review.summary:
        count = len(review.severities)
        say(f"{count:,} finding{'' if count == 1 else 's'}. {' '.join(review.summary.split())}")
    for problem in review.problems:
        say(problem)


@dataclass
class Row:
    """A loop or a hustle."""

    name: str
    task: str = ""
    doing: str = "starting"
    calls: int = 0


class Progress:
    """A live tree on a terminal, and plain lines in a pipe. Events up to `seen` are from an earlier process."""

    def __init__(self, seen: int) -> None:
        self._seen, self._plain = seen, not sys.stderr.isatty()
        self._title = "Review"
        self._loops: dict[str, Row] = {}
        self._hustles: dict[str, Row] = {}

    def set_title(self, title: str) -> None:
        self._title = " ".join(title.split())[:100]
        if self._plain:
            say(f"title: {self._title}")

    async def show(self, session: lr.Session) -> None:
        """One subscription covers the lead, its children and the hustles."""
        with self._live():
            async with session.subscribe(after=0) as events:
                async for event in events:
                    if isinstance(event, ev.LoopEvent):
                        self._loop_event(event)
                    elif isinstance(event, ev.HustleStarted | ev.HustleCompleted | ev.HustleFailed):
                        doing = {ev.HustleStarted: "running", ev.HustleCompleted: "done"}.get(type(event), "failed")
                        self._hustles[event.name] = Row(event.name, "hustle", doing)

    def _loop_event(self, event: ev.LoopEvent) -> None:
        name = f"{event.loop} {len(self._loops)}" if event.parent_call else event.loop
        row = self._loops.setdefault(event.loop_id, Row(name))
        match event:
            case ev.InputAccepted() if event.parent_call:
                row.task = row.doing = " ".join(event.message.text.split())[:60]
            case ev.ModelReplied() if event.message.tool_calls:
                row.doing = ", ".join(dict.fromkeys(call.name for call in event.message.tool_calls))[:60]
            case ev.ToolCallCompleted():
                row.calls += 1
                return
            case ev.TurnDone():
                row.doing = "done"
            case ev.TurnFailed() | ev.TurnInterrupted():
                row.doing = "failed"
                return  # said at the end, with its reason
            case _:
                return
        if self._plain and event.seq > self._seen:
            say(f"{row.name}: {row.doing}")

    def _live(self) -> AbstractContextManager[object]:
        if self._plain:
            return nullcontext()
        from rich.console import Console
        from rich.live import Live

        return Live(console=Console(stderr=True), get_renderable=self._tree, refresh_per_second=10)

    def _tree(self) -> "Tree":
        from rich.text import Text
        from rich.tree import Tree

        def label(row: Row) -> Text:
            colour = {"done": "green", "failed": "red"}.get(row.doing, "yellow")
            calls = f"  {row.calls} call{'' if row.calls == 1 else 's'}" if row.calls else ""
            task = f"  {escape(row.task)}" if row.task else ""
            parts = (row.name, "bold"), (task + calls, "dim"), "  ", (escape(row.doing), colour)
            return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")

        tree = Tree(Text(escape(self._title), "bold"))
        for row in list(self._loops.values()):  # a copy, since rich draws from a thread
            (tree.children[0] if tree.children else tree).add(label(row))
        for row in list(self._hustles.values()):
            tree.add(label(row))
        return tree
