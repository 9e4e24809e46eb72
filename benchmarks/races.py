"""The rows in which looprig-trio runs beside version 0.1.0, its floor and its peers."""

import sys
from functools import partial

from bench import output_of
from lines import FIRST, FLOOR, OURS, Line, duration, mib, ratio, verdict
from provider import provider

AGENTS, LANGGRAPH, PYDANTIC, PYKKA = "OpenAI Agents", "LangGraph", "Pydantic AI", "Pykka"
AGNO, DBOS = "Agno", "DBOS"
AGNO_AFTER_TOOLS, AGNO_AT_END = "Agno, after tools", "Agno, at turn's end"  # when it first stores
SCRIPTS = {
    OURS: "ours.py",
    FIRST: "ours.py",
    FLOOR: "floor.py",
    AGENTS: "peers/with_openai_agents.py",
    LANGGRAPH: "peers/with_langgraph.py",
    PYDANTIC: "peers/with_pydantic_ai.py",
    PYKKA: "peers/with_pykka.py",
    DBOS: "peers/with_dbos.py",
    **dict.fromkeys([AGNO, AGNO_AFTER_TOOLS, AGNO_AT_END], "peers/with_agno.py"),
}
NOT_PEERS = (OURS, FIRST, FLOOR)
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
    FIRST: "looprig_trio",
    FLOOR: "trio",
    AGENTS: "agents",
    LANGGRAPH: "langchain.agents",
    PYDANTIC: "pydantic_ai",
    AGNO: "agno.agent",
    DBOS: "dbos",
}
HEADER = ["", OURS, FLOOR, f"{FIRST} / ours", "Peer", "Peer / ours", "Target"]
HTTP_HEADER = ["CPU time", OURS, FLOOR, "Ours / floor", f"{FIRST} / ours", AGENTS, "Peer / ours", "Target"]
FAR_BEHIND = 1.3
ALWAYS_REPEATED = [(AGNO, "memory"), (DBOS, "sqlite")]  # the targets name them


def far_behind(results):
    """The peers' modes that are too slow to be the best. They take most of a run's time."""
    seconds = {key: figures.get("seconds", 0) for key, figures in results.items() if key[0] not in NOT_PEERS}
    best = min((took for key, took in seconds.items() if key[0] not in (AGNO_AFTER_TOOLS, AGNO_AT_END)), default=0)
    return [key for key, took in seconds.items() if took > FAR_BEHIND * best and key not in ALWAYS_REPEATED]


def race(bench, workload, mode, peers, size, rounds, *more, before_each=None):
    """For each figure, each contestant's value. A peer is judged by its best mode, figure by figure."""
    modes = {name: [mode] for name in NOT_PEERS} | (peers if bench.peers else {})
    commands = {
        (name, mode): bench.command(
            SCRIPTS[name], workload, "--mode", mode, "--size", size, *more, first_release=name == FIRST
        )
        for name in modes
        for mode in modes[name]
    }
    results = bench.by_turns(commands, rounds, before_each=before_each, far_behind=far_behind)
    return {
        key: {name: min(results[name, mode][key] for mode in modes[name]) for name in modes}
        for key in results[OURS, mode]
    }


def best_peer(values, but=()):
    return min(values.keys() - {*NOT_PEERS, *but}, key=values.get, default=None)


def beside(peer, title, values, wanted, show=duration):
    """A line that compares ours with one peer, which should take `wanted` times as much."""
    ours = values[OURS]
    cells = [title, show(ours), show(values[FLOOR]), ratio(values[FIRST], ours)]
    if peer in values:
        target = verdict("less" if wanted == 1 else f"{wanted}x", values[peer] >= wanted * ours) if wanted else "-"
        cells += [f"{show(values[peer])}, {peer}", ratio(values[peer], ours), target]
    else:
        cells += ["-", "-", "-"]
    return Line(cells, {name: (value, show(value)) for name, value in values.items() if name != FIRST})


def also_beside(peer, title, values):
    """One more line for the same workload, with no target and no panel of its own."""
    if peer in values:
        yield Line([title, "", "", "", f"{duration(values[peer])}, {peer}", ratio(values[peer], values[OURS]), "-"])


def turn_memory(bench):
    values = race(bench, "turn", "memory", IN_MEMORY | {AGNO: ["memory"]}, bench.size(10, 1), 5)["seconds"]
    yield beside(AGNO, "One-tool turn, in memory", values, 3)
    yield from also_beside(best_peer(values, but=[AGNO]), "The same, beside the best of the other peers", values)


def turn_sqlite(bench):
    values = race(bench, "turn", "sqlite", ON_SQLITE, bench.size(5, 1), 3)["seconds"]
    yield beside(DBOS, "One-tool turn, synced SQLite", values, 3)
    other = best_peer(values, but=[DBOS, AGNO_AFTER_TOOLS, AGNO_AT_END])
    yield from also_beside(other, "The same, beside the best of the other peers", values)
    for agno in AGNO_AFTER_TOOLS, AGNO_AT_END:
        yield from also_beside(agno, "The same, where nothing is stored before a tool runs", values)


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
        cells = [f"Ten steps, {title}{where}", duration(took), "-"]
        if bench.peers:
            theirs = results[dbos, their_mode]["seconds"]
            cells[1] += f", where DBOS takes {duration(theirs)}: {ratio(theirs, took)}"
            cells[2] = verdict("as quick as DBOS", took <= theirs)
        yield Line(cells)


def turn_postgres(bench):
    url, peers, make_database = bench.postgres.url("race"), {DBOS: ["postgres"]}, partial(empty_database, bench)
    figures = race(bench, "turn", "postgres", peers, bench.size(5, 1), 3, "--url", url, before_each=make_database)
    yield beside(DBOS, "One-tool turn, PostgreSQL", figures["seconds"], 2)


def many(bench):
    size = bench.size(1000, 20)
    peers = ON_SQLITE | {name: ["sqlite-async"] for name in (LANGGRAPH, DBOS)}
    peers[AGNO_AFTER_TOOLS] = ["sqlite-checkpoint", "sqlite-async"]
    figures = race(bench, "many", "sqlite", peers, size, 3)
    seconds, memory = figures["seconds"], figures["peak_mib"]
    yield beside(best_peer(seconds, but=[AGNO_AT_END]), f"{size:,} conversations at once, SQLite", seconds, 6)
    yield from also_beside(AGNO_AT_END, "The same, where nothing is stored during a turn", seconds)
    yield beside(best_peer(memory), "Peak memory of those conversations", memory, 1, mib)


def stream(bench):
    values = race(bench, "stream", "memory", IN_MEMORY, bench.size(10_000, 2000), 3)["seconds"]
    yield beside(best_peer(values), "Streamed delta to one reader", values, 4)


def ask(bench):
    values = race(bench, "ask", "memory", {PYKKA: ["memory"]}, bench.size(20_000, 2000), 3)["seconds"]
    yield beside(PYKKA, "Kernel ask round trip", values, 2)


def imports(bench):
    timer = "import time; t = time.perf_counter(); import %s; print('{\"seconds\": %%f}' %% (time.perf_counter() - t))"
    pythons = {OURS: [sys.executable], FIRST: bench.first_release_python, FLOOR: [sys.executable]}
    if bench.peers:
        pythons = {name: [bench.peers_python] for name in MODULES} | pythons
    commands = {(name, "import"): [*python, "-c", timer % MODULES[name]] for name, python in pythons.items()}
    output_of(*commands[OURS, "import"])  # writes the bytecode, which the others have by now
    results = bench.by_turns(commands, 5, far_behind=far_behind)
    values = {name: figures["seconds"] for (name, _), figures in results.items()}
    line = beside(best_peer(values), "Import", values, None)
    times = values[OURS] / values[FLOOR]
    line.cells[-1] = verdict(f"at most 2x the floor, is {times:.2f}x", times <= 2)
    yield line


def http(bench):
    size = bench.size(500, 50)
    with provider() as url:
        figures = race(bench, "http", "http", {AGENTS: ["http"]}, size, 3, "--url", url)
    for unit in ("turn", "delta"):
        for when, number in (("early", 10), ("late", size)):
            values = figures[f"{when}_{unit}"]
            ours, floor = values[OURS], values[FLOOR]
            cells = [f"Per {unit}, at turn {number}", duration(ours), duration(floor)]
            cells += [ratio(ours, floor), ratio(values[FIRST], ours)]
            cells += [duration(values[AGENTS]), ratio(values[AGENTS], ours)] if bench.peers else ["-", "-"]
            has_target = (unit, when) == ("turn", "late")
            yield Line([*cells, verdict("at most 1.2x the floor", ours <= 1.2 * floor) if has_target else "-"])
