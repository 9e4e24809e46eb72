"""The rows in which looprig-trio runs beside its floor and its peers."""

import shutil
import sys
from functools import partial

from bench import output_of
from lines import FLOOR, OURS, Line, duration, mib, ratio
from provider import provider

AGENTS, LANGGRAPH, PYDANTIC, PYKKA = "OpenAI Agents", "LangGraph", "Pydantic AI", "Pykka"
AGNO, DBOS = "Agno", "DBOS"
AGNO_AFTER_TOOLS, AGNO_AT_END = "Agno, after tools", "Agno, at turn's end"  # when it first stores
TEMPORAL, TEMPORAL_LOCAL = "Temporal, activities", "Temporal, local activities"
SCRIPTS = {
    OURS: "ours.py",
    FLOOR: "floor.py",
    AGENTS: "peers/with_openai_agents.py",
    LANGGRAPH: "peers/with_langgraph.py",
    PYDANTIC: "peers/with_pydantic_ai.py",
    PYKKA: "peers/with_pykka.py",
    DBOS: "peers/with_dbos.py",
    **dict.fromkeys([AGNO, AGNO_AFTER_TOOLS, AGNO_AT_END], "peers/with_agno.py"),
    **dict.fromkeys([TEMPORAL, TEMPORAL_LOCAL], "peers/with_temporal.py"),
}
NOT_PEERS = (OURS, FLOOR)
IN_MEMORY = {AGENTS: ["memory"], LANGGRAPH: ["memory"], PYDANTIC: ["memory"]}
ON_SQLITE = {
    AGENTS: ["sqlite", "sqlite-clone"],
    LANGGRAPH: ["sqlite", "sqlite-async", "sqlite-delta"],
    PYDANTIC: ["sqlite"],
    DBOS: ["sqlite"],
    AGNO_AFTER_TOOLS: ["sqlite-checkpoint"],
    AGNO_AT_END: ["sqlite"],
}
MODULES = {
    OURS: "looprig_trio",
    FLOOR: "trio",
    AGENTS: "agents",
    LANGGRAPH: "langchain.agents",
    PYDANTIC: "pydantic_ai",
    AGNO: "agno.agent",
    DBOS: "dbos",
}
HEADER = ["", OURS, FLOOR, "Peer", "Peer / ours"]
HTTP_HEADER = ["CPU time", OURS, FLOOR, "Ours / floor", AGENTS, "Peer / ours"]
WORKFLOW_HEADER = ["", OURS, DBOS, "Peer / ours"]
FAR_BEHIND, MOST_RIVALS = 1.3, 2
ALWAYS_REPEATED = {(AGNO, "memory"), (DBOS, "sqlite"), (DBOS, "postgres")}  # the table's main lines name them
GC_THRESHOLD = 50_000  # as `looprig serve` sets it
MOST_GAIN = 2  # from that threshold, for a peer that spends half of its time in the collector


def far_behind(results, aside=()):
    """The peers' modes that need no second round. Those of the peers `aside` do an easier job, so they set no pace."""
    seconds = {key: figures.get("seconds", 0) for key, figures in results.items() if key[0] not in NOT_PEERS}
    rivals = sorted((key for key in seconds if key[0] not in aside), key=seconds.get)
    slow = [key for key in seconds if rivals and seconds[key] > FAR_BEHIND * seconds[rivals[0]]]
    return {*slow, *rivals[MOST_RIVALS:]} - ALWAYS_REPEATED


def race(bench, workload, mode, peers, size, rounds, *more, before_each=None, aside=()):
    """For each figure, each contestant's value. A peer is judged by its best mode, figure by figure."""
    modes = {name: [mode] for name in NOT_PEERS} | (peers if bench.peers else {})
    commands = {
        (name, mode): bench.command(SCRIPTS[name], workload, "--mode", mode, "--size", size, *more)
        for name in modes
        for mode in modes[name]
    }
    results = bench.by_turns(commands, rounds, before_each=before_each, far_behind=partial(far_behind, aside=aside))
    return {
        key: {name: min(results[name, mode][key] for mode in modes[name]) for name in modes}
        for key in results[OURS, mode]
    }


def best_peer(values, but=()):
    return min(values.keys() - {*NOT_PEERS, *but}, key=values.get, default=None)


def peer_cells(peer, values, show=duration):
    return [f"{show(values[peer])}, {peer}", ratio(values[peer], values[OURS])] if peer in values else ["-", "-"]


def beside(peer, title, values, show=duration):
    """A line that compares ours with one peer. Its panel has them all."""
    cells = [title, show(values[OURS]), show(values[FLOOR]), *peer_cells(peer, values, show)]
    return Line(cells, {name: (value, show(value)) for name, value in values.items()})


def also_beside(peer, title, values):
    """One more line for the same workload, with no panel of its own."""
    if peer in values:
        yield Line([title, "", "", *peer_cells(peer, values)])


def turn_memory(bench):
    values = race(bench, "turn", "memory", IN_MEMORY | {AGNO: ["memory"]}, bench.size(10, 1), 5)["seconds"]
    yield beside(AGNO, "One-tool turn, in memory", values)
    yield from also_beside(best_peer(values, but=[AGNO]), "The same, beside the best of the other peers", values)


def temporal_if_installed():
    if shutil.which("temporal"):
        return {TEMPORAL: ["activities"], TEMPORAL_LOCAL: ["local"]}
    print("Temporal is left out: install conda-forge's temporalio-cli, and put `temporal` on PATH.", file=sys.stderr)
    return {}


def turn_sqlite(bench):
    peers = ON_SQLITE | temporal_if_installed() if bench.peers else {}
    storing_later = AGNO_AFTER_TOOLS, AGNO_AT_END, TEMPORAL_LOCAL
    values = race(bench, "turn", "sqlite", peers, bench.size(5, 1), 5, aside=storing_later)["seconds"]
    yield beside(DBOS, "One-tool turn, synced SQLite", values)
    yield from also_beside(TEMPORAL, "The same, through a workflow server", values)
    other = best_peer(values, but=[DBOS, TEMPORAL, *storing_later])
    yield from also_beside(other, "The same, beside the best of the other peers", values)
    for peer in storing_later:
        yield from also_beside(peer, "The same, where nothing is stored before a tool runs", values)


def empty_database(bench):
    with bench.postgres.connect() as admin:
        admin.execute("DROP DATABASE IF EXISTS race WITH (FORCE)")
        admin.execute("CREATE DATABASE race")


def workflow(bench, database, title):
    """Ours on Trio beside DBOS with plain functions, which is its quicker way, and then both on asyncio."""
    ours, dbos, on_postgres = "workflows.py", SCRIPTS[DBOS], database == "postgres"
    pairs = {"": (database, database), ", on asyncio": (f"{database}-asyncio", f"{database}-async")}
    more = ["--size", bench.size(100, 3), *(["--url", bench.postgres.url("race")] if on_postgres else [])]
    commands = {
        (script, mode): bench.command(script, "workflow", "--mode", mode, *more)
        for modes in pairs.values()
        for script, mode in zip([ours, dbos][: 1 + bench.peers], modes, strict=False)
    }
    results = bench.by_turns(commands, 5, before_each=partial(empty_database, bench) if on_postgres else None)
    for where, (our_mode, their_mode) in pairs.items():
        took = results[ours, our_mode]["seconds"]
        theirs = results[dbos, their_mode]["seconds"] if bench.peers else None
        cells = [duration(theirs), ratio(theirs, took)] if theirs else ["-", "-"]
        yield Line([f"Ten steps, {title}{where}", duration(took), *cells])


def turn_postgres(bench):
    url, peers, make_database = bench.postgres.url("race"), {DBOS: ["postgres"]}, partial(empty_database, bench)
    figures = race(bench, "turn", "postgres", peers, bench.size(5, 1), 5, "--url", url, before_each=make_database)
    yield beside(DBOS, "One-tool turn, PostgreSQL", figures["seconds"])


def many(bench):
    size = bench.size(1000, 20)
    peers = ON_SQLITE | {name: ["sqlite-async"] for name in (LANGGRAPH, DBOS)}
    peers[AGNO_AFTER_TOOLS] = ["sqlite-checkpoint", "sqlite-async"]
    figures = race(bench, "many", "sqlite", peers, size, 3, aside=[AGNO_AT_END])
    seconds, memory = figures["seconds"], figures["peak_mib"]
    best = best_peer(seconds, but=[AGNO_AT_END])
    yield beside(best, f"{size:,} conversations at once, SQLite", seconds)
    yield from also_beside(AGNO_AT_END, "The same, where nothing is stored during a turn", seconds)
    yield beside(best_peer(memory), "Peak memory of those conversations", memory, mib)
    del peers[AGNO_AT_END]
    rivals = {name: modes for name, modes in peers.items() if best and seconds[name] <= MOST_GAIN * seconds[best]}
    print(f"many, with gc.set_threshold{GC_THRESHOLD}", file=sys.stderr)
    seconds = race(bench, "many", "sqlite", rivals, size, 3, "--gc-threshold", GC_THRESHOLD)["seconds"]
    yield beside(best_peer(seconds), f"{size:,} at once, with a raised GC threshold for all", seconds)


def stream(bench):
    values = race(bench, "stream", "memory", IN_MEMORY, bench.size(10_000, 2000), 3)["seconds"]
    yield beside(best_peer(values), "Streamed delta to one reader", values)


def ask(bench):
    values = race(bench, "ask", "memory", {PYKKA: ["memory"]}, bench.size(20_000, 2000), 3)["seconds"]
    yield beside(PYKKA, "Kernel ask round trip", values)


def imports(bench):
    timer = "import time; t = time.perf_counter(); import %s; print('{\"seconds\": %%f}' %% (time.perf_counter() - t))"
    pythons = dict.fromkeys(NOT_PEERS, sys.executable)
    if bench.peers:
        pythons = dict.fromkeys(MODULES, bench.peers_python) | pythons
    commands = {(name, "import"): [python, "-c", timer % MODULES[name]] for name, python in pythons.items()}
    output_of(*commands[OURS, "import"])  # writes the bytecode, which the others have by now
    results = bench.by_turns(commands, 5, far_behind=far_behind)
    values = {name: figures["seconds"] for (name, _), figures in results.items()}
    yield beside(best_peer(values), "Import", values)


def http(bench):
    size = bench.size(500, 50)
    with provider() as url:
        figures = race(bench, "http", "http", {AGENTS: ["http"]}, size, 3, "--url", url)
    for unit in ("turn", "delta"):
        for when, number in (("early", 10), ("late", size)):
            values = figures[f"{when}_{unit}"]
            ours, floor = values[OURS], values[FLOOR]
            cells = [f"Per {unit}, at turn {number}", duration(ours), duration(floor), ratio(ours, floor)]
            cells += [duration(values[AGENTS]), ratio(values[AGENTS], ours)] if bench.peers else ["-", "-"]
            yield Line(cells)
