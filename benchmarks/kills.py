"""Kill and freeze real workers, then audit the journal against the effects that their tools wrote down.

    python benchmarks/kills.py sqlite [--faults 1000]     one worker at a time, killed at random
    python benchmarks/kills.py postgres [--faults 200]    three workers on a throwaway server, killed and frozen

It needs the `test` dependency group, and for PostgreSQL the `postgres` extra and `initdb`.
"""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from servers import throwaway_postgres

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from processes.chaos import audit, disturb_three_workers, kill_repeatedly


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", choices=["sqlite", "postgres"])
    parser.add_argument("--faults", type=int)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    began = time.monotonic()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if options.store == "sqlite":
            store, kills, freezes = directory / "sessions.db", options.faults or 1000, 0
            kill_repeatedly(store, directory, kills=kills, seed=options.seed)
        else:
            store, faults = stack.enter_context(throwaway_postgres()).url("postgres"), options.faults or 200
            kills, freezes = faults // 2, faults - faults // 2
            disturb_three_workers(store, directory, faults=faults, seed=options.seed)
        found = audit(store, directory)

    broken = {"lost": found.lost, "repeated": found.repeated, "effects misreported": found.misreported}
    counts = {
        "kills": kills,
        "freezes": freezes,
        "workers cut off in mid-turn": found.workers_cut_off,
        "  that woke and went on": found.workers_that_woke,
        "inputs accepted": found.accepted,
        "tool effects": found.effects,
        **{name: len(cases) for name, cases in broken.items()},
        "unknown": found.unknown,
        "  of which took effect": found.unknown_with_effect,
        "idempotent reruns": found.idempotent_reruns,
        "failed turns": found.failed.total(),
        **{f"  {reason}": count for reason, count in found.failed.items()},
        "seconds": round(time.monotonic() - began),
    }
    for name, count in counts.items():
        print(f"{name:<28}{count:>8,}")
    if any(broken.values()):
        sys.exit(f"The promise is broken: { ({name: cases[:10] for name, cases in broken.items()}) }")


if __name__ == "__main__":
    main()
