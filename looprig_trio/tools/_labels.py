from .._base.text import printable


def label(text: str) -> str:
    """A path or command as a field of a `Request`: one printable line, and another for each other `text`."""
    shown = printable(text.replace("\\", "\\\\"))
    return shown[:-1] + r"\x20" if shown.endswith(" ") else shown
