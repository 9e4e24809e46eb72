"""What is measured, against whom, and what is wanted of it. Each row gives the lines of its section's table."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import races
from bench import HERE, output_of
from lines import FIRST, OURS, Line, duration, figure, mib, ratio, verdict


def old_session(bench):
    size = bench.size(10_000, 150)

    def commands(step):
        return {
            name: bench.command(
                "old_session.py", step, bench.folder / f"{name}.db", "--size", size, first_release=name == FIRST
            )
            for name in (OURS, FIRST)
        }

    def line(title, results, key, show, wanted):
        ours, first = results[OURS][key], results[FIRST][key]
        return Line([title, show(ours), show(first), ratio(first, ours), verdict(f"{wanted}x", first >= wanted * ours)])

    with ThreadPoolExecutor() as pool:  # each release writes its own store, and that is not timed
        list(pool.map(lambda command: output_of(*command), commands("write").values()))
    woken = bench.by_turns(commands("wake"), 3)
    yield line(f"Restore and one turn of a compacted {size:,}-turn session", woken, "seconds", duration, 20)
    yield line("The memory that this adds, at its peak", woken, "mib", mib, 4)
    yield line("A full replay of it, with no snapshot", bench.by_turns(commands("replay"), 3), "seconds", duration, 2)


def grow(bench, workload, size, rounds, mode="memory"):
    command = bench.command("growth.py", workload, "--mode", mode, "--size", size)
    return bench.by_turns({OURS: command}, rounds)[OURS]


def growth_line(title, early, late, show, most):
    measured = f"{show(early)}, then {show(late)}: {late / early:.2f}x"
    return Line([title, measured, verdict(f"at most {most}x", late <= most * early)])


def length(bench):
    size = bench.size(5000, 300)
    figures = grow(bench, "length", size, 3)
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


def steps(bench):
    size = bench.size(10_000, 200)
    figures = bench.by_turns({OURS: bench.command("workflows.py", "growth", "--size", size)}, 1)[OURS]
    for shape, how in ("row", "in a row"), ("fan", "side by side"):
        for part in "run", "restore":
            early, late = (figures[f"{name}_{shape}_{part}"] for name in ("early", "late"))
            yield growth_line(f"The {part} of {size // 10:,} steps {how}, then {size:,}", early, late, duration, 11)


def asleep(bench):
    size = bench.size(2000, 50)
    each = bench.by_turns({OURS: bench.command("workflows.py", "asleep", "--size", size)}, 1)[OURS]["objects_each"]
    yield Line(
        [f"{size:,} more sleeping workflows", f"{each:.1f} Python objects each", verdict("its lease alone", each < 1.5)]
    )


def postgres(bench):
    size = bench.size(100, 10)
    figures = bench.by_turns({OURS: bench.command("postgres_workers.py", "--size", size)}, 1)[OURS]
    for workers, key in (("one worker process", "one_worker"), ("two worker processes", "two_workers")):
        yield Line([f"{size} conversations at once, {workers}", f"{figure(figures[key])} turns a second", "-"])


def remote(bench):
    figures = bench.by_turns({OURS: bench.command("replicas.py", "remote", "--size", bench.size(200, 10))}, 1)[OURS]
    there, here, interrupt = figures["remote"], figures["local"], figures["interrupt"]
    measured = f"{duration(there)}, where a local one takes {duration(here)}: {ratio(there, here)}"
    yield Line(["One-tool `ask` through another replica", measured, verdict("at most 4x", there <= 4 * here)])
    yield Line(["Interrupt from another replica", duration(interrupt), verdict("within 100 ms", interrupt <= 0.1)])


def idle_queries(bench):
    size = bench.size(10_000, 100)
    figures = bench.by_turns({OURS: bench.command("replicas.py", "idle", "--size", size)}, 1)[OURS]
    one, many = figures["one"], figures["many"]
    level = many <= 1.1 * one  # a poll may fall on either side of the watch's end
    title = f"Queries with one idle session, then {size:,}"
    yield Line([title, f"{one:.1f}, then {many:.1f} a second", verdict("none added", level)])


def stop(bench):
    size = bench.size(10_000, 100)
    figures = bench.by_turns({OURS: bench.command("replicas.py", "stop", "--size", size)}, 1)[OURS]
    seconds, bound, unclean, held = (figures[name] for name in ("seconds", "bound", "unclean", "held"))
    measured = f"{duration(seconds)}, {unclean:,.0f} with errors, {held:,.0f} leases left held"
    target = verdict(f"all cleanly, within {bound:g} s", seconds <= bound and not unclean and not held)
    yield Line([f"Stopping {size:,} live sessions, half in mid-turn", measured, target])


DATABASES = {"sqlite": "SQLite", "postgres": "PostgreSQL"}
SEARCHES = {
    "prefix": "`prefix`",
    "rig": "`rig`",
    "state": "`state`",
    "where": "`where`",
    "has_gates": "`has_gates`",
    "has_trouble": "`has_trouble`",
    "newest": "Newest first",
    "newest_gates": "Newest first, with `has_gates`",
}


def on_both_databases(bench, workload, size):
    commands = {mode: bench.command("search.py", workload, "--mode", mode, "--size", size) for mode in DATABASES}
    return bench.by_turns(commands, 1).values()


def change_line(title, pairs, most):
    cells = [f"{duration(before)}, then {duration(after)}: {ratio(after, before)}" for before, after in pairs]
    return Line([title, *cells, verdict(f"at most {most}x", all(after <= most * before for before, after in pairs))])


def pages(bench):
    both = on_both_databases(bench, "pages", bench.size(300_000, 2000))
    for key, title in SEARCHES.items():
        for share, how in ("few", "100 are marked"), ("most", "all but 100 are"):
            pairs = [(figures[f"{key} {share} small"], figures[f"{key} {share} large"]) for figures in both]
            yield change_line(f"{title}; {how}", pairs, 1.5)


def updated_index(bench):
    pairs = [(each["without"], each["with"]) for each in on_both_databases(bench, "index", bench.size(3000, 200))]
    yield change_line("A turn without the index of `updated_at`, then with it", pairs, 1.15)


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
        races.HEADER,
        {
            "turn-memory": races.turn_memory,
            "turn-sqlite": races.turn_sqlite,
            "turn-postgres": races.turn_postgres,
            "many": races.many,
            "stream": races.stream,
            "ask": races.ask,
            "import": races.imports,
        },
        ("agno", "dbos", "openai-agents", "langgraph", "pydantic-ai-slim", "pykka"),
    ),
    Section("old", ["", OURS, FIRST, f"{FIRST} / ours", "Target"], {"old": old_session}),
    Section("growth", ["", "Measured", "Target"], {"length": length, "restore": restore, "idle": idle, "churn": churn}),
    Section(
        "workflows",
        ["", "Measured", "Target"],
        {
            "workflow-sqlite": lambda bench: races.workflow(bench, "sqlite", "synced SQLite"),
            "workflow-postgres": lambda bench: races.workflow(bench, "postgres", "PostgreSQL"),
            "steps": steps,
            "asleep": asleep,
        },
        ("dbos",),
    ),
    Section("http", races.HTTP_HEADER, {"http": races.http}, ("openai-agents", "openai")),
    Section(
        "postgres",
        ["", "Measured", "Target"],
        {"workers": postgres, "remote": remote, "idle-queries": idle_queries, "stop": stop},
    ),
    Section("search", ["", *DATABASES.values(), "Target"], {"pages": pages, "updated-index": updated_index}),
    Section(
        "tools",
        ["Script", "Measured"],
        {"checkpoint": lambda _: printed_by("checkpoint.py"), "explorer": lambda _: printed_by("explorer.py")},
    ),
]
