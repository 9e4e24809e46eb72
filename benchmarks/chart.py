"""The comparison with the peers as an SVG: one panel of bars for each line, each on a linear scale of its own."""

from html import escape

from lines import FLOOR, OURS

COLUMNS, PANEL_WIDTH, MARGIN = 2, 440, 24
NAME_WIDTH, LONGEST_BAR, BAR_PITCH, BAR_HEIGHT = 164, 186, 22, 14
STYLE = """
text { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #424a53 }
.title { font-size: 14px; font-weight: 600; fill: #1f2328 }
text.ours { font-weight: 600; fill: #0a58b0 }
rect.ours { fill: #0a66cc } rect.peer { fill: #9aa4af } rect.floor { fill: #fff; stroke: #9aa4af }
"""


def panel(line, left, top):
    longest = max(value for value, _ in line.bars.values())
    yield f'<text class="title" x="{left}" y="{top}">{escape(line.cells[0])}</text>'
    names = sorted(line.bars, key=lambda name: (name != FLOOR, name != OURS, line.bars[name][0]))
    for number, name in enumerate(names):
        value, label = line.bars[name]
        kind = {OURS: "ours", FLOOR: "floor"}.get(name, "peer")
        x, y, width = left + NAME_WIDTH, top + 12 + number * BAR_PITCH, max(1, LONGEST_BAR * value / longest)
        yield f'<text class="{kind}" x="{left}" y="{y + 12}">{escape(name)}</text>'
        yield f'<rect class="{kind}" x="{x}" y="{y}" width="{width:.1f}" height="{BAR_HEIGHT}"/>'
        yield f'<text class="{kind}" x="{x + width + 6:.1f}" y="{y + 12}">{escape(label)}</text>'


def chart(lines):
    # Panels of one height go side by side.
    lines = sorted((line for line in lines if line.bars), key=lambda line: -len(line.bars))
    shapes, top = [], MARGIN + 12
    for first in range(0, len(lines), COLUMNS):
        beside = lines[first : first + COLUMNS]
        for column, line in enumerate(beside):
            shapes += panel(line, MARGIN + column * PANEL_WIDTH, top)
        top += 44 + BAR_PITCH * max(len(line.bars) for line in beside)
    note = "Shorter is better, and each panel has its own scale. The floor is bare Trio and SQLite, with no runtime."
    width, height = COLUMNS * PANEL_WIDTH + MARGIN, top + MARGIN - 8
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"',
            f'  viewBox="0 0 {width} {height}">',
            "<title>looprig-trio beside its peers and its floors</title>",
            f"<style>{STYLE}</style>",
            f'<rect width="{width}" height="{height}" rx="8" fill="#fff"/>',
            *shapes,
            f'<text x="{MARGIN}" y="{top - 4}">{note}</text>',
            "</svg>\n",
        ]
    )
