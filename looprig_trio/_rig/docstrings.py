"""What a docstring says of a parameter, in the Google, NumPy, Sphinx and Epydoc styles or on a line of its own."""

import re
from itertools import takewhile

_OTHER_SECTIONS = ("returns", "return", "yields", "raises", "example", "examples", "attributes", "see also")
_HEADING = re.compile(r"^([A-Z][A-Za-z ]*)(?::[ ]*|[ ]*\n[ ]*-{3,}[ ]*)$", re.MULTILINE)


def description_of(name: str, docstring: str) -> str | None:
    """Find what a docstring says of the parameter `name`.

    In every style an entry is a line that names the parameter, and the lines indented under it.
    """
    name = rf"[\\*`]*{re.escape(name)}[*`]*"
    field = rf"[:@](?:param|parameter|arg|argument|key|keyword) (?:[^:]*? )??{name} ?:(.*)"
    plain = rf"(?:[-*] )?{name}(?: ?\(.*?\))?(?: ?:| --?)( .*|)"
    numpy = rf"(?:\w+, )*{name}(?:, \w+)*(?: ?:.*)?()"  # after the colon comes the type, and no description
    for section, underlined in _sections(docstring):
        lines = section.splitlines()
        for index, line in enumerate(lines):
            found = re.fullmatch(field, line.strip()) or re.fullmatch(numpy if underlined else plain, line.strip())
            if found and (text := " ".join([found[1], *_indented_under(lines, index)]).strip()):
                return " ".join(text.split())
    return None


def _sections(docstring: str) -> list[tuple[str, bool]]:
    """Split a docstring into sections, each with whether its heading is underlined.

    Those on results and examples are left out.
    """
    headings = list(_HEADING.finditer(docstring))
    ends = [*(heading.start() for heading in headings), len(docstring)]
    sections = []
    for heading, end in zip(headings, ends[1:], strict=True):
        text, underlined = docstring[heading.end() : end], "\n" in heading[0]
        if heading[1].strip().lower() in _OTHER_SECTIONS:
            text = "" if underlined else re.sub(r"\A(?:\n(?: .*|$))*", "", text, flags=re.MULTILINE)
        sections.append((text, underlined))
    return [*sections, (docstring[: ends[0]], False)]


def _indented_under(lines: list[str], index: int) -> list[str]:
    def indent(line: str) -> int:
        return len(line) - len(line.lstrip())

    return list(takewhile(lambda line: not line.strip() or indent(line) > indent(lines[index]), lines[index + 1 :]))
