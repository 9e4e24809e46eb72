"""Checking arguments against a tool's JSON Schema, with `jsonschema`. This file is also the program that does so.

The check has a process of its own, because a schema may be a stranger's and nothing can stop it in this one: `re`
holds the interpreter lock while a pattern backtracks, and a few `$ref`s can double the work at each level.
"""

import faulthandler
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

UNCHECKED = "they cannot be checked against the tool's schema"

_CHECK_SECONDS, _PROCESS_SECONDS = 2, 20


def misfit(arguments: dict[str, Any], schema: Mapping[str, Any]) -> str | None:
    """Say why the arguments do not fit or cannot be checked, or return `None`. It blocks, so call it in a thread."""
    program, env = [sys.executable, "-P", __file__], os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        job = json.dumps([arguments, schema], default=dict).encode()
        done = subprocess.run(program, input=job, env=env, capture_output=True, timeout=_PROCESS_SECONDS)
        if done.returncode == 0:
            return json.loads(done.stdout)  # type: ignore[no-any-return]
        said = done.stderr.decode().splitlines() or [f"the check ended with status {done.returncode}"]
        why = f"it took over {_CHECK_SECONDS} s" if b"Timeout (" in done.stderr else said[-1]
    except Exception as error:
        why = type(error).__name__
    return f"{UNCHECKED}: {why:.300}"


def _check(arguments: dict[str, Any], schema: dict[str, Any]) -> str | None:
    import jsonschema as js
    import referencing

    faulthandler.dump_traceback_later(_CHECK_SECONDS, exit=True)  # ends this process, even if its parent has died
    # Servers often name no draft, or the wrong one. So take the first in which the schema is valid.
    newest = js.Draft202012Validator
    drafts = js.validators.validator_for(schema, newest), newest, js.Draft201909Validator, js.Draft4Validator
    schema.pop("$schema", None)
    draft = next((each for each in drafts if each(each.META_SCHEMA).is_valid(schema)), None)
    if draft is None:
        sys.exit(f"it is not valid at {next(newest(newest.META_SCHEMA).iter_errors(schema)).json_path}")
    # A keyword of another draft counts too, but for `exclusiveMinimum` and its twin, whose meaning changed.
    others = js.Draft7Validator.VALIDATORS | newest.VALIDATORS
    added = {name: others[name] for name in others.keys() - draft.VALIDATORS if not name.startswith("exclusive")}
    validator = js.validators.extend(draft, added)(schema, registry=referencing.Registry())  # which fetches nothing
    if (error := js.exceptions.best_match(validator.iter_errors(arguments))) is None:
        return None
    names_a_key = error.validator in ("required", "additionalProperties")  # other messages quote the whole value
    what = error.message if names_a_key else f"{error.validator}: {error.validator_value!r}"
    return f"arguments{error.json_path[1:200]} does not fit its schema ({what:.200})"


if __name__ == "__main__":
    print(json.dumps(_check(*json.load(sys.stdin))))
