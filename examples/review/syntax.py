"""The check_syntax tool runs this as a program: compiling holds the GIL, and a process can be stopped."""

import json
import sys
from collections import Counter
from typing import Any

MAX_BYTES = 16 * 2**20


def first_error(source: bytes) -> tuple[int, str] | None:
    """Given bytes, the compiler itself deals with a BOM, a coding line and line endings."""
    if b"\0" in source:  # the compiler would not say where
        return len(source[: source.index(b"\0") + 1].splitlines()), "source code cannot contain null bytes"
    try:
        compile(source, "<source>", "exec", dont_inherit=True)
    except SyntaxError as error:
        return max(error.lineno or 1, 1), error.msg
    except ValueError as error:
        return 1, str(error)
    except (RecursionError, MemoryError):
        return 1, "nested too deeply for Python to compile"
    return None


def check(real_paths: dict[str, str]) -> dict[str, Any]:
    errors, skipped = [], Counter[str]()
    for path, real in real_paths.items():
        if not real.lower().endswith((".py", ".pyi", ".pyw")):  # an error may quote the file, and it may be a .env
            skipped["syntax check (not a Python file)"] += 1
            continue
        try:
            with open(real, "rb") as file:
                source = file.read(MAX_BYTES + 1)
        except OSError as error:
            skipped[f"syntax check ({error.strerror})"] += 1
            continue
        if len(source) > MAX_BYTES:
            skipped[f"syntax check (over {MAX_BYTES >> 20} MiB)"] += 1
        elif found := first_error(source):
            errors.append({"path": path, "line": found[0], "text": f"SyntaxError: {found[1][:200]}"})
    return {"errors": errors, "skipped": skipped}


if __name__ == "__main__":
    json.dump(check(json.load(sys.stdin)), sys.stdout)
