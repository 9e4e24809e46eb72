"""The SQL that finds sessions."""

from typing import Any

from ..protocols._store import Query

WAITING = ("waiting_on_gate", "waiting_on_result")
UNFINISHED = f"(due IS NOT NULL OR state IN {WAITING} OR id IN (SELECT session_id FROM looprig_inbox))"
_STORABLE = {0: 1} | dict.fromkeys(range(0xD800, 0xE000), 0xE000)


def conditions(query: Query, id_is_among: str, live: str) -> tuple[str, dict[str, Any]]:
    params: dict[str, Any] = {}

    def given(value: str | float) -> str:
        params[name := f"p{len(params)}"] = value.translate(_STORABLE) if isinstance(value, str) else value
        return f":{name}"

    where = ["true"]
    if not query.newest_first:
        where.append(f"id {'' if query.due_by is None else '|| ' + repr('')} > {given(query.after)}")
    elif query.after_time is not None:
        where.append(f"(updated_at, id) < ({given(query.after_time)}, {given(query.after)})")
    if query.prefix:
        where.append(f"id >= {given(query.prefix)} AND id < {given(query.prefix + chr(0x10FFFF))}")
    if query.rigs:
        where.append(f"({' OR '.join('rig IS NULL' if rig is None else f'rig = {given(rig)}' for rig in query.rigs)})")
    if query.state is not None:
        where.append(f"state = {given(query.state)}")
    has = "EXISTS (SELECT 1 FROM looprig_entries AS entry WHERE entry.session_id = id AND tag = {})"
    where += [has.format(given(tag)) for tag in query.tags]
    where += ["NOT " + has.format(given(tag)) for tag in query.without]
    if query.unfinished:
        where.append(UNFINISHED)
    if query.due_by is not None:
        by = given(query.due_by)
        due = f"SELECT id FROM looprig_sessions WHERE due <= {by} UNION ALL SELECT session_id FROM looprig_inbox"
        where.append(f"{id_is_among.format(due)} AND NOT ({live}) AND coalesce(retry_at <= {by}, true)")
    return " AND ".join(where), params
