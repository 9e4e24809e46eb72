"""The first loop's text on standard output: as it is for a pipe, and as Markdown for a terminal."""

import click
from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.markdown import Markdown, TableElement
from rich.segment import Segment, Segments
from rich.table import Table

from .._words import prose

_LONGEST_MARKDOWN = 100_000  # characters; colouring more would hold up the chat for seconds
_PREVIEWED = 6000

# What is turned off would hide text: rich drops HTML and link definitions, and has no way to show an image.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"]).disable(["image", "reference"])


class PlainReplies:
    """Writes replies as plain text, each only once it is stored, since a pipe or a file cannot take text back."""

    def stream(self, text: str) -> None:
        pass

    def finish(self, text: str) -> None:
        """Print the whole reply, `text`, which is empty if there will be none."""
        if text:
            click.echo(prose(text).removesuffix("\n"))

    def pause(self) -> None:
        """Leave the cursor where something else can be printed."""


class MarkdownReplies:
    """Shows replies on a terminal as Markdown.

    A terminal cannot redraw what has scrolled away, so the end of a reply is previewed until it is whole. The preview
    is always erased, so only stored text stays.
    """

    def __init__(self) -> None:
        self._console = Console()
        self._streamed: list[str] = []
        self._preview: Live | None = None

    def stream(self, text: str) -> None:
        self._streamed.append(text)
        if self._preview is None or not self._preview.is_started:
            # A new one each time: one that is started again erases as many lines as it last showed.
            self._preview = Live(self, console=self._console, transient=True, refresh_per_second=8)
            self._preview.start(refresh=True)

    def finish(self, text: str) -> None:
        self.pause()
        self._streamed = []
        if len(text) > _LONGEST_MARKDOWN:
            click.echo(prose(text))
        elif text:
            self._console.print(_joined(_lines(self._console, text)), crop=False)

    def pause(self) -> None:
        if self._preview is not None:
            self._preview.stop()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        text = "".join(self._streamed[-_PREVIEWED:])[-_PREVIEWED:]
        yield _joined(_lines(console, text)[-max(console.height - 3, 1) :])


class _WholeTable(TableElement):
    """A Markdown table that folds a word wider than its column, such as a path, where rich would cut it."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class _Markdown(Markdown):
    elements = Markdown.elements | {"table_open": _WholeTable}


def _lines(console: Console, text: str) -> list[list[Segment]]:
    markdown = _Markdown("", code_theme="ansi_dark", hyperlinks=False)  # a link's address is shown, and never sent
    markdown.parsed = _PARSER.parse(prose(text))
    for token in markdown.parsed:
        for child in token.children or ():
            if child.type == "softbreak":  # a model that breaks a line means it
                child.type = "hardbreak"
    # Made safe once more, since Markdown can spell any character, as in `&#x202e;`.
    lines = console.render_lines(markdown, pad=False)
    return [[Segment(prose(segment.text), segment.style) for segment in line] for line in lines]


def _joined(lines: list[list[Segment]]) -> Segments:
    return Segments(segment for line in lines for segment in (*line, Segment.line()))
