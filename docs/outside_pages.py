"""MkDocs hooks that bring the README, the examples and other files from outside docs/ into the site.

Pages link to each other as they lie in the repository, so that they can be read there. Here those links are pointed
at the site's copies. A link to any other file stays as it is, and fails the build.
"""

import ast
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent
EXAMPLES = sorted(ROOT.glob("examples/*.py"))

# From a path in the repository to one in the site.
COPIES = {
    "README.md": "index.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
    "LICENSE": "LICENSE.md",
    "examples": "examples/index.md",
    **{f"examples/{example.name}": f"examples/{example.stem}.md" for example in EXAMPLES},
}
ORIGINALS = {copy: original for original, copy in COPIES.items()}

CODE_OR_LINK = re.compile(r"^(`{3,}).*?^\1$|`[^`\n]*`|\]\((?P<path>(?!\w+:)[^)#\s]+)", re.DOTALL | re.MULTILINE)


def markdown_of(path: Path) -> str:
    if path.is_dir():
        rows = [f"| [{each.name}]({each.name}) | {first_paragraph(each)} |" for each in EXAMPLES]
        return "\n".join(["# Examples", "", "| Program | What it shows |", "| --- | --- |", *rows])
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return text
    return f"# {path.name}\n\n``````{'python' if path.suffix == '.py' else 'text'}\n{text}``````\n"


def first_paragraph(program: Path) -> str:
    docstring = ast.get_docstring(ast.parse(program.read_bytes())) or ""
    return " ".join(docstring.partition("\n\n")[0].split())


def on_files(files: Files, config: MkDocsConfig) -> None:
    for original, copy in COPIES.items():
        files.append(File.generated(config, copy, content=markdown_of(ROOT / original)))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    here = page.file.src_uri
    original = ORIGINALS.get(here, f"docs/{here}")
    folder = original if (ROOT / original).is_dir() else posixpath.dirname(original)

    def relink(match: re.Match[str]) -> str:
        if match["path"] is None:
            return match[0]
        target = posixpath.normpath(posixpath.join(folder, match["path"]))
        in_site = COPIES.get(target) or posixpath.relpath(target, "docs")
        return f"]({posixpath.relpath(in_site, posixpath.dirname(here) or '.')}"

    return CODE_OR_LINK.sub(relink, markdown)
