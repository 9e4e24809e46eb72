from .._base.text import printable


def label(text: str) -> str:
    """Write a path or command as one printable line, for a `Request`. No two texts get the same line."""
    shown = printable(text.replace("\\", "\\\\"))
    return shown[:-1] + r"\x20" if shown.endswith(" ") else shown
