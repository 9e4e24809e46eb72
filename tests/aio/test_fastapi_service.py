"""The example, as two real uvicorn processes on one PostgreSQL: one with uvloop, and one without."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import psycopg

EXAMPLES = Path(__file__).parents[2] / "examples"
BLOCKED = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'orders'::regclass"


@contextmanager
def worker(url, loop, log):
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as output:
        options = ["--fd", str(listener.fileno()), "--loop", loop, "--timeout-graceful-shutdown", "1"]
        process = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "fastapi_service:app", *options],
            env={**os.environ, "DATABASE_URL": url, "MODEL": ""},
            pass_fds=[listener.fileno()],
            stdout=output,
            stderr=output,
        )
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/chats/ada"
    try:
        with httpx2.Client(base_url=address, timeout=60, trust_env=False) as client:
            yield process, client
    finally:
        process.kill()
        process.wait()
        print(log.read_text())


@contextmanager
def following(client):
    """Gives a function that reads up to and including the next event of a type."""

    def through(kind):
        seen = []
        while not seen or seen[-1]["type"] != kind:
            if (line := next(lines)).startswith("data: "):
                seen.append(json.loads(line.removeprefix("data: ")))
        return seen

    with client.stream("GET", "/events") as response:
        lines = response.iter_lines()
        yield through


def wait_for_blocked_queries(database, count):
    deadline = time.monotonic() + 60
    while database.execute(BLOCKED).fetchone()[0] != count:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_streaming_approval_stop_and_sigterm_on_two_workers(postgres_url, tmp_path):
    with (
        worker(postgres_url, "uvloop", tmp_path / "owner") as (owner_process, owner),
        worker(postgres_url, "asyncio", tmp_path / "other") as (other_process, other),
        psycopg.connect(postgres_url) as database,
    ):
        assert other.post("/stop").status_code == 404
        assert owner.post("/messages", json={"text": "Hello"}).status_code == 202
        with following(other) as through:
            through("done")

            other.post("/messages", json={"text": "Please refund order 7"})
            gate = through("approval")[-1]["gate"]
            assert other.post(f"/gates/{gate}", json={"decision": "approve"}).json() == {"decision": "approve"}
            assert owner.post(f"/gates/{gate}", json={"decision": "deny"}).status_code == 409
            assert through("done")[-1]["text"] == "Order 7 is refunded."
            assert database.execute("SELECT order_id FROM refunds").fetchall() == [(7,)]

            database.execute("LOCK orders")
            other.post("/messages", json={"text": "What is order 7?"})
            wait_for_blocked_queries(database, 1)
            assert other.post("/stop").json() == {"stopped": True}
            through("stopped")
            wait_for_blocked_queries(database, 0)  # the cancellation has reached the server

            other.post("/messages", json={"text": "What is order 7?"})
            wait_for_blocked_queries(database, 1)
            with following(owner) as through_owner:
                through_owner("stopped")
                owner_process.terminate()
                assert owner_process.wait(60) == -signal.SIGTERM
            wait_for_blocked_queries(database, 1)  # the other worker has taken the turn over
            database.rollback()
            *before, done = through("done")
            assert done["text"] == "".join(each.get("text", "") for each in before) == "Order 7 is a teapot."
        other_process.send_signal(signal.SIGINT)
        other_process.wait(60)
    for name in "owner", "other":
        assert "Application shutdown complete" in (tmp_path / name).read_text()
