"""What is measured, and against whom. Each row gives the lines of its section's table."""

from dataclasses import dataclass

import races
from lines import Line, duration, figure, mib, ratio


def change(before, after, show=duration):
    return f"{show(before)}, then {show(after)}: {ratio(after, before)}"


def by_title(figures):
    """Figures that are called "title: name", as a dictionary for each title."""
    groups = {}
    for key, value in figures.items():
        title, name = key.split(": ")
        groups.setdefault(title, {})[name] = value
    return groups


def old_session(bench):
    size = bench.size(10_000, 150)
    store = bench.folder / "old.db", "--size", size
    bench.alone("old_session.py", "write", *store)
    woken, replayed = (bench.alone("old_session.py", step, *store, rounds=3) for step in ("wake", "replay"))
    yield Line([f"Restore and one turn of a compacted {size:,}-turn session", duration(woken["seconds"])])
    yield Line(["The memory that this adds, at its peak", mib(woken["mib"])])
    yield Line(["A full replay of it, with no snapshot", duration(replayed["seconds"])])


def length(bench):
    size = bench.size(5000, 300)
    figures = bench.alone("growth.py", "length", "--size", size, rounds=3)
    yield Line([f"Turn 100, then turn {size:,}, in memory", change(figures["early"], figures["late"])])


def restore(bench):
    size = bench.size(5000, 200)
    figures, turns = bench.alone("growth.py", "restore", "--size", size), f"at {size // 10:,} turns, then {size:,}"
    yield Line([f"SQLite file {turns}", change(figures["early_bytes"] / 2**20, figures["late_bytes"] / 2**20, mib)])
    yield Line([f"Restore {turns}", change(figures["early_restore"], figures["late_restore"])])


def idle(bench):
    size = bench.size(10_000, 300)
    figures = bench.alone("growth.py", "idle", "--size", size)
    each, took, bound, unclean = (figures[key] for key in ("kib_each", "shutdown", "bound", "unclean"))
    yield Line([f"{size:,} live sessions, idle", f"{figure(each)} KiB each"])
    yield Line(["Shutting them all down", f"{duration(took)} of the {bound:g} s allowed, {size - unclean:,} cleanly"])


def churn(bench):
    size = bench.size(50_000, 1000)
    figures = bench.alone("growth.py", "churn", "--mode", "sqlite", "--size", size)
    held = (figures[f"{when}_{key}"] for key in ("mib", "threads", "descriptors") for when in ("early", "late"))
    measured = "{:.1f}, then {:.1f} MiB; {}, then {} threads; {}, then {} descriptors".format(*held)
    yield Line([f"{size // 5:,} sessions opened, used and closed, then {size:,}", measured])


def steps(bench):
    size = bench.size(10_000, 200)
    figures = bench.alone("workflows.py", "growth", "--size", size)
    for shape, how in ("row", "in a row"), ("fan", "side by side"):
        for part in "run", "restore":
            early, late = (figures[f"{name}_{shape}_{part}"] for name in ("early", "late"))
            yield Line([f"The {part} of {size // 10:,} steps {how}, then {size:,}", change(early, late), "", ""])


def asleep(bench):
    size = bench.size(2000, 50)
    each = bench.alone("workflows.py", "asleep", "--size", size)["objects_each"]
    yield Line([f"{size:,} more sleeping workflows", f"{each:.1f} Python objects each", "", ""])


def on_asyncio(bench):
    figures = bench.alone("aio.py", "--turns", bench.size(100, 50), "--rounds", bench.size(11, 1))
    for title, of in by_title(figures).items():
        multiples = (f"{of[host]:.2f}x" if host in of else "-" for host in ("asyncio", "uvloop"))
        yield Line([title, duration(of["seconds"]), *multiples])


def postgres(bench):
    size = bench.size(100, 10)
    figures = bench.alone("postgres_workers.py", "--size", size)
    for workers, key in (("one worker process", "one_worker"), ("two worker processes", "two_workers")):
        yield Line([f"{size} conversations at once, {workers}", f"{figure(figures[key])} turns a second"])


def remote(bench):
    figures = bench.alone("replicas.py", "remote", "--size", bench.size(200, 10))
    there, here = figures["remote"], figures["local"]
    measured = f"{duration(there)}, where a local one takes {duration(here)}: {ratio(there, here)}"
    yield Line(["One-tool `ask` through another replica", measured])
    yield Line(["Interrupt from another replica", duration(figures["interrupt"])])


def idle_queries(bench):
    size = bench.size(10_000, 100)
    figures = bench.alone("replicas.py", "idle", "--size", size)
    yield Line(
        [f"Queries with one idle session, then {size:,}", "{one:.1f}, then {many:.1f} a second".format(**figures)]
    )


def stop(bench):
    size = bench.size(10_000, 100)
    figures = bench.alone("replicas.py", "stop", "--size", size)
    seconds, bound, unclean, held = (figures[name] for name in ("seconds", "bound", "unclean", "held"))
    measured = f"{duration(seconds)} of the {bound:g} s allowed, {unclean:,} with errors, {held:,} leases left held"
    yield Line([f"Stopping {size:,} live sessions, half in mid-turn", measured])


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


def pages(bench):
    both = on_both_databases(bench, "pages", bench.size(300_000, 2000))
    for key, title in SEARCHES.items():
        cells = []
        for figures in both:
            large, small = max(
                (figures[f"{key} {share} large"], figures[f"{key} {share} small"]) for share in ("few", "most")
            )
            cells.append(change(small, large))
        yield Line([title, *cells])


def updated_index(bench):
    cells = [change(each["without"], each["with"]) for each in on_both_databases(bench, "index", bench.size(3000, 200))]
    yield Line(["A turn without the index of `updated_at`, then with it", *cells])


def checkpoints(bench):
    for layout, of in by_title(bench.alone("checkpoint.py", "--files", bench.size(10_000, 200))).items():
        first, later, walk, rewind = (duration(of[name]) for name in ("first", "next", "walk", "rewind"))
        yield Line([layout, first, later, walk, ratio(of["next"], of["walk"]), f"{of['kib']:.0f} KiB", rewind])


def explorer(bench):
    for title, of in by_title(bench.alone("explorer.py", "--runs", bench.size(250, 1))).items():
        yield Line([title, f"{of['orders']:,}", figure(of["runs_a_second"])])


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
        ("agno", "dbos", "openai-agents", "langgraph", "pydantic-ai-slim", "pykka", "temporalio"),
    ),
    Section("old", ["", "Measured"], {"old": old_session}),
    Section("growth", ["", "Measured"], {"length": length, "restore": restore, "idle": idle, "churn": churn}),
    Section(
        "workflows",
        races.WORKFLOW_HEADER,
        {
            "workflow-sqlite": lambda bench: races.workflow(bench, "sqlite", "synced SQLite"),
            "workflow-postgres": lambda bench: races.workflow(bench, "postgres", "PostgreSQL"),
            "steps": steps,
            "asleep": asleep,
        },
        ("dbos",),
    ),
    Section("asyncio", ["CPU time of a turn", "Trio", "asyncio / Trio", "uvloop / Trio"], {"asyncio": on_asyncio}),
    Section("http", races.HTTP_HEADER, {"http": races.http}, ("openai-agents", "openai")),
    Section(
        "postgres",
        ["", "Measured"],
        {"workers": postgres, "remote": remote, "idle-queries": idle_queries, "stop": stop},
    ),
    Section("search", ["", *DATABASES.values()], {"pages": pages, "updated-index": updated_index}),
    Section(
        "checkpoints",
        ["Files in", "First checkpoint", "Next checkpoint", "`stat` walk", "Next / walk", "Next stores", "Rewind"],
        {"checkpoints": checkpoints},
    ),
    Section("explorer", ["", "Orders", "Runs a second"], {"explorer": explorer}),
]
