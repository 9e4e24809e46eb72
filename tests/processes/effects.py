"""The outside world: a file that tools append to, and that no runtime knows of."""

import json
import os
import time


def record(directory, **fields):
    """One `write` in append mode, so that processes do not mix their lines."""
    with open(directory / "effects", "ab", buffering=0) as file:
        # The line break comes first, to end whatever a killed writer left.
        file.write(f"\n{json.dumps({'pid': os.getpid(), **fields})}".encode())


def recorded(directory):
    path = directory / "effects"
    return [json.loads(line) for line in path.read_text().splitlines() if line.endswith("}")] if path.exists() else []


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.005)
    return value
