"""How a database finds sessions: the SQL of a `Query`, and the choice of the index that answers it.

A planner cannot know which filter is rare, since its statistics may be stale or missing and a prepared plan serves
all values. So it is left no choice. Each filter has a *source*, which selects ids from one index, and all filters are
then checked row by row. `Search.find` picks the source by counting.

SQLite is told each index by name. PostgreSQL is told not to sort, and each source asks for an order that only its index
has. For that its first column is compared with a set, since after `=` the order of ids would do.
"""

import math
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from ..protocols._store import Query, SessionRow

WAITING = ("waiting_on_gate", "waiting_on_result")
"""The states in which a session is unfinished, even with no due time and no mail."""
MAX_INTEGER = 2**63 - 1

_FIRST_COUNT = 1024
_GROWTH = 4  # from one round to the next, and of a count over a walk, which costs more for each row

_IS_PENDING = f"(due IS NOT NULL OR state IN {WAITING})"  # word for word the condition of looprig_sessions_due
_HAS_MAIL = "(SELECT 1 FROM looprig_inbox AS mail WHERE mail.session_id = id LIMIT 1) IS NOT NULL"
_RETRY_AT = "(SELECT retry_at FROM looprig_setbacks AS setback WHERE setback.session_id = id AND at_tip = tip)"
_MOST = "LIMIT (SELECT :most)"
# A database takes no NUL and no surrogate. What stands in for each is in no id either, and sorts as it does among ids.
_STORABLE = {0: 1} | dict.fromkeys(range(0xD800, 0xE000), 0xE000)


class Dialect(NamedTuple):
    """The fragments of a search that differ between databases."""

    among: str
    """Follows a column, and is true if the query that takes the place of its `{}` selects that column's value."""
    equals: str
    """Follows a column, and is true if that has the value in place of its `{}`."""
    indexed_by: str
    """Follows a table, to name the index in place of its `{}`. Empty if the database takes no such hint."""
    by_id: str
    """The same, for the sessions' index of ids."""


def unfinished_rigs(dialect: Dialect) -> str:
    """Return SQL that selects the rigs which have an unfinished session, and NULL."""
    with_mail = "SELECT (SELECT rig FROM looprig_sessions WHERE id = mail.session_id) FROM looprig_inbox AS mail"
    return f"{_pending_rigs(dialect)} UNION {with_mail}"


def _pending_rigs(dialect: Dialect) -> str:
    """Return SQL that skips from one rig to the next in the index of due times."""
    table = f"looprig_sessions {dialect.indexed_by.format('looprig_sessions_due')}"
    first = f"(SELECT rig FROM {table} WHERE {_IS_PENDING} AND rig {{}} ORDER BY rig, due LIMIT 1)".format
    return f"""
        WITH RECURSIVE rigs(name) AS (
            SELECT {first(">= ''")} UNION ALL SELECT {first("> name")} FROM rigs WHERE name IS NOT NULL
        ) SELECT name FROM rigs"""


class Search:
    """The SQL of one query. `live` is true of a session whose lease is live."""

    def __init__(self, query: Query, dialect: Dialect, live: str) -> None:
        self._query, self._dialect = query, dialect
        self._among, self._equals = dialect.among.format, dialect.equals.format
        self._limit = min(query.limit, MAX_INTEGER)
        self._params: dict[str, Any] = {"limit": self._limit}
        self._id_bounds = self._bound_ids()
        self._checks = ["tip > 0", self._in_range()]
        self._checks += [f"{self._tag(self._given(tag))} IS NULL" for tag in dict.fromkeys(query.without)]
        by_id = [*map(self._tagged, dict.fromkeys(query.tags)), *self._in_state(), *self._of_rigs()]
        if not by_id and (query.prefix or not query.newest_first):
            by_id = [self._sessions("", f"{self._in_range()} AND tip > 0", "id")]
        self._sources = [*self._pending(live), *by_id, *self._newest()]

    async def find(
        self, select: Callable[..., Awaitable[list[Any]]], rows: Callable[..., Awaitable[list[SessionRow]]]
    ) -> list[SessionRow]:
        """Return the page. `select` runs a statement, and `rows` selects the sessions for which a condition is true.

        A source with few ids is read whole. If all have many, matches are likely to be close together, so it walks a
        little way along the last source, which is in the page's order. If that leaves the page short, it counts and
        walks further. So it costs at most a few times what the rarest filter finds. The page is of one statement.
        """

        async def page(source: str, most: int) -> list[SessionRow]:
            # No planner sees through the sum or the CASE, so the order and the checks bring in no other index.
            order = "updated_at + 0 DESC, id DESC" if self._query.newest_first else "id"
            ids = f"""
                SELECT id FROM looprig_sessions {self._dialect.by_id} WHERE id {self._among(source)}
                AND CASE WHEN {" AND ".join(self._checks)} THEN true END ORDER BY {order} LIMIT :limit"""
            return await rows(f"id {self._among(ids)}", order, most=most, **self._params)

        if len(self._sources) == 1 and not self._query.without:
            return await page(self._sources[0], self._limit)
        cases = " ".join(
            f"WHEN (SELECT count(*) FROM ({source}) AS ids) < :most THEN {number}"
            for number, source in enumerate(self._sources)
        )
        most = _FIRST_COUNT
        while (rare := (await select(f"SELECT CASE {cases} END", most=most, **self._params))[0][0]) is None:
            walked = most // _GROWTH
            if walked >= self._limit and len(found := await page(self._sources[-1], walked)) == self._limit:
                return found
            most *= _GROWTH
        return await page(self._sources[rare], MAX_INTEGER)

    def _given(self, value: str | float) -> str:
        """Return SQL for a parameter. As a subquery it lets PostgreSQL keep one plan for all values."""
        name = f"p{len(self._params)}"
        self._params[name] = value.translate(_STORABLE) if isinstance(value, str) else float(value)
        return f"(SELECT :{name})"

    def _bound_ids(self) -> list[str]:
        query = self._query
        prefix, after = query.prefix.translate(_STORABLE), "" if query.newest_first else query.after
        # One lower bound, since SQLite would start from either of two.
        bounds = [f">= {self._given(prefix)}" if prefix > after.translate(_STORABLE) else f"> {self._given(after)}"]
        if stem := prefix.rstrip("\U0010ffff"):
            bounds.append(f"< {self._given(stem[:-1] + chr(ord(stem[-1]) + 1))}")
        return bounds

    def _in_range(self, column: str = "id") -> str:
        return " AND ".join(f"{column} {bound}" for bound in self._id_bounds)

    def _sessions(self, index: str, condition: str, order: str) -> str:
        hint = self._dialect.indexed_by.format(f"looprig_sessions_{index}") if index else self._dialect.by_id
        return f"SELECT id FROM looprig_sessions {hint} WHERE {condition} ORDER BY {order} {_MOST}"

    def _entries(self) -> str:
        return f"looprig_entries AS entry {self._dialect.indexed_by.format('looprig_entries_tag')}"

    def _tag(self, given: str) -> str:
        # EXISTS would let PostgreSQL collect all that have the tag.
        return f"(SELECT 1 FROM {self._entries()} WHERE tag = {given} AND entry.session_id = id LIMIT 1)"

    def _newest(self) -> list[str]:
        if not self._query.newest_first:
            return []
        time, id = self._query.after_time, self._query.after
        before = f"(updated_at, id) < ({self._given(math.inf if time is None else time)}, {self._given(id)})"
        self._checks.append(before)
        return [self._sessions("updated", f"{before} AND tip > 0", "updated_at DESC, id DESC")]

    def _tagged(self, tag: str) -> str:
        given = self._given(tag)
        self._checks.append(f"{self._tag(given)} IS NOT NULL")
        return f"""
            SELECT session_id FROM {self._entries()}
            WHERE tag {self._equals(given)} AND tag IS NOT NULL AND {self._in_range("session_id")}
            GROUP BY tag, session_id ORDER BY tag, session_id {_MOST}"""

    def _in_state(self) -> list[str]:
        if self._query.state is None:
            return []
        given = self._given(self._query.state)
        self._checks.append(f"state = {given}")
        return [self._sessions("state", f"state {self._equals(given)} AND {self._in_range()}", "state, id")]

    def _rig_tests(self) -> list[str]:
        rigs = dict.fromkeys(self._query.rigs)
        return ["rig IS NULL" if rig is None else f"rig {self._equals(self._given(rig))}" for rig in rigs]

    def _of_rigs(self) -> list[str]:
        if not (tests := self._rig_tests()):
            return []
        self._checks.append(f"({' OR '.join(tests)})")
        parts = [self._sessions("rig", f"{test} AND {self._in_range()} AND tip > 0", "rig, id") for test in tests]
        return [f"{_union(parts)} ORDER BY id {_MOST}"]

    def _pending(self, live: str) -> list[str]:
        query, pending = self._query, _IS_PENDING
        if query.due_by is not None:
            by = self._given(query.due_by)
            pending += f" AND due <= {by}"
            self._checks += [f"(due <= {by} OR {_HAS_MAIL})", f"NOT ({live})", f"coalesce({_RETRY_AT} <= {by}, true)"]
        elif query.unfinished:
            self._checks.append(f"({pending} OR {_HAS_MAIL})")
        else:
            return []
        tests = self._rig_tests() or ["rig IS NULL", f"rig {self._among(_pending_rigs(self._dialect))}"]
        parts = [self._sessions("due", f"{test} AND {pending}", "rig, due") for test in tests]
        return [f"{_union(parts)} UNION ALL SELECT session_id FROM looprig_inbox {_MOST}"]


def _union(sources: list[str]) -> str:
    return " UNION ALL ".join(f"SELECT id FROM ({source}) AS part" for source in sources)
