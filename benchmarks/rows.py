"""What is measured, against whom, and what is wanted of it. Each row gives the lines of its section's table."""

import sys
from dataclasses import dataclass, field

from bench import HERE, output_of
from provider import provider

OURS, FLOOR = "looprig-trio", "Floor"
AGENTS, LANGGRAPH, PYDANTIC, PYKKA = "OpenAI Agents", "LangGraph", "Pydantic AI", "Pykka"
SCRIPTS = {
    OURS: "ours.py",
    FLOOR: "floor.py",
    AGENTS: "peers/with_openai_agents.py",
    LANGGRAPH: "peers/with_langgraph.py",
    PYDANTIC: "peers/with_pydantic_ai.py",
    PYKKA: "peers/with_pykka.py",
}
IN_MEMORY = {AGENTS: ["memory"], LANGGRAPH: ["memory"], PYDANTIC: ["memory"]}
ON_SQLITE = {AGENTS: ["sqlite", "sqlite-clone"], LANGGRAPH: ["sqlite", "sqlite-async"], PYDANTIC: ["sqlite"]}
MODULES = {
    OURS: "looprig_trio",
    FLOOR: "trio",
    AGENTS: "agents",
    LANGGRAPH: "langchain.agents",
    PYDANTIC: "pydantic_ai",
}


@dataclass
class Line:
    """A line of a table. `bars` are its panel in the chart: for each name, a value and its label."""

    cells: list[str]
    bars: dict[str, tuple[float, str]] = field(default_factory=dict)


def figure(value):
    """Three significant digits, with no exponent."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def duration(seconds):
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{figure(seconds * scale)} {unit}"


def mib(value):
    return f"{figure(value)} MiB"


def verdict(wanted, met):
    return f"{wanted}: {'met' if met else '**missed**'}"


def race(bench, workload, mode, peers, size, rounds, *more):
    """For each figure, each contestant's value. A peer is judged by its best mode, figure by figure."""
    modes = {OURS: [mode], FLOOR: [mode]} | (peers if bench.peers else {})
    commands = {
        (name, mode): bench.command(SCRIPTS[name], workload, "--mode", mode, "--size", size, *more)
        for name in modes
        for mode in modes[name]
    }
    results = bench.by_turns(commands, rounds)
    return {
        key: {name: min(results[name, mode][key] for mode in modes[name]) for name in modes}
        for key in results[OURS, mode]
    }


def against_peers(title, values, show, wanted, met):
    """`met` is given the best peer's value as a multiple of ours."""
    cells = [title, show(values[OURS]), show(values[FLOOR])]
    if peers := {name: value for name, value in values.items() if name not in (OURS, FLOOR)}:
        best = min(peers, key=peers.get)
        times = peers[best] / values[OURS]
        cells += [f"{show(peers[best])}, {best}", f"{times:.2f}x", verdict(wanted, met(times))]
    else:
        cells += ["-", "-", "-"]
    return Line(cells, {name: (value, show(value)) for name, value in values.items()})


def faster(title, figures, wanted):
    return against_peers(title, figures["seconds"], duration, f"{wanted}x", lambda times: times >= wanted)


def turn_memory(bench):
    yield faster("One-tool turn, in memory", race(bench, "turn", "memory", IN_MEMORY, bench.size(10, 2), 5), 5)


def turn_sqlite(bench):
    peers = ON_SQLITE | {LANGGRAPH: [*ON_SQLITE[LANGGRAPH], "sqlite-delta"]}
    yield faster("One-tool turn, synced SQLite", race(bench, "turn", "sqlite", peers, bench.size(5, 1), 5), 3)


def many(bench):
    size = bench.size(1000, 50)
    figures = race(bench, "many", "sqlite", ON_SQLITE | {LANGGRAPH: ["sqlite-async"]}, size, 3)
    yield faster(f"{size:,} conversations at once, SQLite", figures, 5)
    yield against_peers("Peak memory of that", figures["peak_mib"], mib, "less", lambda times: times > 1)


def stream(bench):
    figures = race(bench, "stream", "memory", IN_MEMORY, bench.size(10_000, 2000), 5)
    yield faster("Streamed delta to one reader", figures, 4)


def ask(bench):
    figures = race(bench, "ask", "memory", {PYKKA: ["memory"]}, bench.size(20_000, 2000), 5)
    yield faster("Kernel ask round trip", figures, 2)


def imports(bench):
    timer = "import time; t = time.perf_counter(); import %s; print('{\"seconds\": %%f}' %% (time.perf_counter() - t))"
    commands = {
        name: [sys.executable if name in (OURS, FLOOR) else bench.peers_python, "-c", timer % module]
        for name, module in MODULES.items()
        if bench.peers or name in (OURS, FLOOR)
    }
    for name in (OURS, FLOOR):
        output_of(*commands[name])  # writes the bytecode, which the peers got when they were installed
    values = {name: figures["seconds"] for name, figures in bench.by_turns(commands, 7).items()}
    line = against_peers("Import", values, duration, "", bool)
    times = values[OURS] / values[FLOOR]
    line.cells[-1] = verdict(f"at most 2x the floor, is {times:.2f}x", times <= 2)
    yield line


def grow(bench, workload, size, rounds, mode="memory"):
    command = bench.command("growth.py", workload, "--mode", mode, "--size", size)
    return bench.by_turns({OURS: command}, rounds)[OURS]


def growth_line(title, early, late, show, most):
    measured = f"{show(early)}, then {show(late)}: {late / early:.2f}x"
    return Line([title, measured, verdict(f"at most {most}x", late <= most * early)])


def length(bench):
    size = bench.size(5000, 300)
    figures = grow(bench, "length", size, 5)
    yield growth_line(f"Turn 100, then turn {size:,}, in memory", figures["early"], figures["late"], duration, 1.2)


def restore(bench):
    size = bench.size(5000, 200)
    figures, turns = grow(bench, "restore", size, 1), f"at {size // 10:,} turns, then {size:,}"
    stored = figures["early_bytes"] / 2**20, figures["late_bytes"] / 2**20
    yield growth_line(f"SQLite file {turns}", *stored, mib, 11)
    yield growth_line(f"Restore {turns}", figures["early_restore"], figures["late_restore"], duration, 11)


def idle(bench):
    size = bench.size(10_000, 300)
    figures = grow(bench, "idle", size, 1)
    each, took, bound, unclean = (figures[key] for key in ("kib_each", "shutdown", "bound", "unclean"))
    yield Line([f"{size:,} live sessions, idle", f"{figure(each)} KiB each", verdict("under 100 KiB", each < 100)])
    wanted = verdict(f"all cleanly, within {bound:g} s", not unclean and took <= bound)
    yield Line(["Shutting them all down", f"{duration(took)}, {size - unclean:,} cleanly", wanted])


def churn(bench):
    size = bench.size(100_000, 1000)
    figures = grow(bench, "churn", size, 1, "sqlite")
    memory, threads, descriptors = (
        (figures[f"early_{key}"], figures[f"late_{key}"]) for key in ("mib", "threads", "descriptors")
    )
    level = memory[1] <= 1.1 * memory[0] and threads[1] <= threads[0] and descriptors[1] <= descriptors[0]
    measured = "{:.1f}, then {:.1f} MiB; {}, then {} threads; {}, then {} descriptors"
    yield Line(
        [
            f"{size // 5:,} sessions opened, used and closed, then {size:,}",
            measured.format(*memory, *threads, *descriptors),
            verdict("level, with memory within 10%", level),
        ]
    )


def http(bench):
    size = bench.size(500, 50)
    with provider() as url:
        figures = race(bench, "http", "http", {AGENTS: ["http"]}, size, 3, "--url", url)
    for unit in ("turn", "delta"):
        for when, number in (("early", 10), ("late", size)):
            values = figures[f"{when}_{unit}"]
            peer = [duration(values[AGENTS]), f"{values[AGENTS] / values[OURS]:.2f}x"] if bench.peers else ["-", "-"]
            yield Line([f"Per {unit}, at turn {number}", duration(values[OURS]), duration(values[FLOOR]), *peer])


def postgres(bench):
    size = bench.size(100, 10)
    figures = bench.by_turns({OURS: bench.command("postgres_workers.py", "--size", size)}, 3)[OURS]
    alone = f"{duration(figures['alone'])}, where four bare commits take {duration(figures['floor'])}"
    yield Line([f"One-tool turn, one at a time, on PostgreSQL {figures['version']:g}", alone])
    for workers, key in (("one worker process", "one_worker"), ("two worker processes", "two_workers")):
        yield Line([f"{size} conversations at once, {workers}", f"{figure(figures[key])} turns a second"])


def printed_by(script):
    for text in output_of(sys.executable, HERE / script).splitlines():
        yield Line([f"`{script}`", " ".join(text.split())])


@dataclass
class Section:
    """One table. `rows` maps the names that the command line takes to functions of a `Bench`."""

    name: str
    header: list[str]
    rows: dict
    packages: tuple[str, ...] = ()


SECTIONS = [
    Section(
        "peers",
        ["", OURS, FLOOR, "Best peer", "Peer / ours", "Target"],
        {
            "turn-memory": turn_memory,
            "turn-sqlite": turn_sqlite,
            "many": many,
            "stream": stream,
            "ask": ask,
            "import": imports,
        },
        ("openai-agents", "langgraph", "pydantic-ai-slim", "pykka"),
    ),
    Section("growth", ["", "Measured", "Target"], {"length": length, "restore": restore, "idle": idle, "churn": churn}),
    Section("http", ["CPU time", OURS, FLOOR, AGENTS, "Peer / ours"], {"http": http}, ("openai-agents", "openai")),
    Section("postgres", ["", "Measured"], {"postgres": postgres}),
    Section(
        "tools",
        ["Script", "Measured"],
        {"checkpoint": lambda _: printed_by("checkpoint.py"), "explorer": lambda _: printed_by("explorer.py")},
    ),
]
