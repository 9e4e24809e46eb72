"""Simulate a fleet under faults, one seed after another, and fail if any breaks a promise.

python tests/simulate.py [--faults 20000] [--first 0]    until at least that many faults have been injected
python tests/simulate.py --seed 7 [--whole-story]        one seed
python tests/simulate.py --find TEXT [--seeds 999]       until a seed breaks a promise in words that have that text

With --durable, it runs only the seeds that have durable functions, values and schedules. With --deploys, only those
that change the rig.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import time
from collections import Counter

from fleet.simulation import DURABLE_EVERY, changes_rig, simulate


def many(seeds, faults):
    injected, broken, runs, commands, holds, began = Counter(), {}, 0, 0, 0, time.monotonic()
    with multiprocessing.Pool(maxtasksperchild=50) as pool:
        while injected.total() < faults:
            for outcome in pool.map(simulate, list(itertools.islice(seeds, 10 * os.cpu_count())), chunksize=1):
                injected += outcome.injected
                runs, commands, holds = runs + 1, commands + outcome.commands, holds + outcome.holds
                if outcome.broken:
                    broken.setdefault(outcome.broken[0][0], []).append(outcome)
                    print(outcome.report.partition("\n")[0][:300], flush=True)
    for outcomes in broken.values():
        print("", min((each.report for each in outcomes), key=len), sep="\n")
    failed = sum(map(len, broken.values()))
    print(f"\n{runs:,} seeds, {commands:,} calls and {injected.total():,} faults in {time.monotonic() - began:.0f} s")
    print(", ".join(f"{kind}: {count:,}" for kind, count in injected.most_common()))
    print(f"work was held {holds:,} times")
    print(f"{failed} seeds break a promise")
    return bool(failed)


def find(text, seeds):
    with multiprocessing.Pool(maxtasksperchild=50) as pool:
        for outcome in pool.imap(simulate, seeds):
            if found := [f"{rule}: {detail}" for rule, _, detail in outcome.broken if text in f"{rule}: {detail}"]:
                print(f"seed {outcome.seed}: {found[0]}")
                return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--whole-story", action="store_true")
    parser.add_argument("--find")
    parser.add_argument("--seeds", type=int, default=999)
    parser.add_argument("--durable", action="store_true")
    parser.add_argument("--deploys", action="store_true")
    options = parser.parse_args()
    seeds = (seed for seed in itertools.count(options.first) if not (options.durable and seed % DURABLE_EVERY))
    seeds = filter(changes_rig, seeds) if options.deploys else seeds
    if options.find is not None:
        return find(options.find, itertools.islice(seeds, options.seeds))
    if options.seed is None:
        return many(seeds, options.faults)
    outcome = simulate(options.seed, whole_story=options.whole_story)
    print(outcome.report)
    return bool(outcome.broken)


if __name__ == "__main__":
    sys.exit(main())
