"""Kill and freeze real workers, then audit the journal against the effects that their tools wrote down.

    python benchmarks/kills.py sqlite [--faults 1000]     one worker at a time, killed at random
    python benchmarks/kills.py postgres [--faults 200]    three workers on a throwaway server, killed and frozen
    python benchmarks/kills.py replicas [--faults 400]    the same, with every command sent to a random one, which
                                                          uses a ref; three faults in four are kills

With --workflows, the first two run workflows and a schedule in place of agents.

It needs the `test` dependency group, and for PostgreSQL the `postgres` extra and `initdb`.
"""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import trio
from servers import throwaway_postgres

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from processes import replicas, workflows
from processes.chaos import audit, disturb_three_workers, kill_repeatedly


def on_sqlite(store, directory, faults, seed):
    kill_repeatedly(store, directory, kills=faults, seed=seed)
    return findings(audit(store, directory), faults, 0)


def on_postgres(store, directory, faults, seed):
    disturb_three_workers(store, directory, faults=faults, seed=seed)
    return findings(audit(store, directory), faults // 2, faults - faults // 2)


def on_replicas(store, directory, faults, seed):
    counts = {"kills": faults - faults // 4, "freezes": faults // 4}
    users = trio.run(lambda: replicas.disturb_replicas(store, directory, seed=seed, **counts))
    found = replicas.Audit(store, directory, users)
    return counts | found.counts, found.broken


def workflows_on_sqlite(store, directory, faults, seed):
    kill_repeatedly(store, directory, kills=faults, seed=seed, serve=workflows.serve)
    counts, broken = workflows.audit(trio.run(workflows.finish_and_read, store, directory), directory)
    return {"kills": faults} | counts, broken


def workflows_on_postgres(store, directory, faults, seed):
    disturb_three_workers(store, directory, faults=faults, seed=seed, serve=workflows.serve)
    counts, broken = workflows.audit(trio.run(workflows.finish_and_read, store, directory), directory)
    return {"kills": faults // 2, "freezes": faults - faults // 2} | counts, broken


def findings(found, kills, freezes):
    """What happened, and the cases of each broken promise."""
    counts = {
        "kills": kills,
        "freezes": freezes,
        "workers cut off in mid-turn": found.workers_cut_off,
        "  that woke and went on": found.workers_that_woke,
        "inputs accepted": found.accepted,
        "tool effects": found.effects,
        "unknown": found.unknown,
        "  of which took effect": found.unknown_with_effect,
        "idempotent reruns": found.idempotent_reruns,
        "failed turns": found.failed.total(),
        **{f"  {reason}": count for reason, count in found.failed.items()},
    }
    return counts, {"lost": found.lost, "repeated": found.repeated, "effects misreported": found.misreported}


RUNS = {"sqlite": (on_sqlite, 1000), "postgres": (on_postgres, 200), "replicas": (on_replicas, 400)}
WORKFLOW_RUNS = {"sqlite": workflows_on_sqlite, "postgres": workflows_on_postgres}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", choices=RUNS)
    parser.add_argument("--faults", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workflows", action="store_true")
    options = parser.parse_args()
    (run, faults), began = RUNS[options.run], time.monotonic()
    if options.workflows:
        run = WORKFLOW_RUNS.get(options.run) or parser.error("--workflows goes with sqlite or postgres")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        store = directory / "sessions.db"
        if options.run != "sqlite":
            store = stack.enter_context(throwaway_postgres()).url("postgres")
        counts, broken = run(store, directory, options.faults or faults, options.seed)
    counts |= {name: len(cases) for name, cases in broken.items()} | {"seconds": round(time.monotonic() - began)}
    for name, count in counts.items():
        print(f"{name:<28}{count:>8,}")
    if any(broken.values()):
        sys.exit(f"The promise is broken: { ({name: cases[:10] for name, cases in broken.items()}) }")


if __name__ == "__main__":
    main()
