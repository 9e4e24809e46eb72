"""Each default limit, at or just below it and far above, in a process with little memory and CPU time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from load.limits import KIB, MIB

# For each trial, what must come of each size.
CASES = {
    "queued_inputs": {64: {"ok": 64}, 3200: {"ok": 64, "queue_full": 3136}},
    "input_bytes": {16 * MIB: {"ok": 16 * MIB}, 288 * MIB: {"input_bytes": 0}},  # a copy would not fit in memory
    "steps_per_turn": {100: {"ok": 100}, 10**9: {"step_limit": 100}},
    "tokens_per_turn": {9 * 10**6: {"ok": 9}, 10**12: {"token_limit": 10}},
    "parallel_tool_calls": {8: {"ok": 8, "at_once": 8}, 2000: {"ok": 2000, "at_once": 8}},
    "tool_result_bytes": {
        256 * KIB: {"shown": 256},
        16 * MIB: {"shown": 256, "kept": 16},
        128 * MIB: {"shown": 256, "clipped": 16},
    },
    "delegation_depth": {3: {"ok": 3}, 10**9: {"loop_depth_exceeded": 3}},
    "busy_children": {64: {"ok": 64}, 1600: {"ok": 64, "loop_quota_exceeded": 1536}},
    "subscriber_buffer": {250: {"deltas": 250}, 100_000: {"deltas": 254}},  # two records are ahead of them
    "inline_record_bytes": {511 * KIB: {"blobs": 0}, 32 * MIB: {"blobs": 2}},
    "lanes": {68: {"ok": 68, "at_once": 4}, 3400: {"ok": 68, "full": 3332, "at_once": 4}},
    "silence_timeout": {119: {"ok": 1, "minutes": 2}, 10**9: {"model_error": 3, "minutes": 6}},
}


@pytest.mark.parametrize("trial", CASES)
def test_a_limit_holds_and_nothing_is_lost(trial, tmp_path):
    command = [sys.executable, "-W", "error", "-m", "load.limits", tmp_path, trial, *map(str, CASES[trial])]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    assert [json.loads(line) for line in done.stdout.splitlines()] == list(CASES[trial].values())
