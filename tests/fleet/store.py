"""The fleet's one database, and each process's link to it, where the store's faults strike."""

import copy
import math
from collections import Counter
from contextlib import suppress
from functools import partial

import trio

import looprig_trio as lr
from looprig_trio.errors import LooprigError, StoreError
from looprig_trio.protocols import Store

_READS = {"read", "describe", "describe_with_entries", "list_sessions", "get_blob", "read_inbox", "get_snapshot"}
_READS |= {"find_sessions", "unfinished_rigs"}
_POLLS = {"find_mail", "tips"}
_SLOWEST = 7  # seconds, which is more than `store_timeout`
_SILENCE = 4  # seconds before a link may notice that an answer is lost


class Database(lr.MemoryStore):
    """A `MemoryStore` that does each call in one instant, and can go back to an earlier state."""

    async def _begin(self):
        pass

    def do(self, method, *arguments, **options):
        try:
            getattr(self, method)(*arguments, **options).send(None)
        except StopIteration as done:
            return done.value
        raise AssertionError(f"{method} has waited")

    def standby(self):
        """A copy, as a standby has it that receives nothing more."""
        journals = {id: copy.copy(journal) for id, journal in self._journals.items()}
        for journal in journals.values():
            journal.records, journal.blobs, journal.entries = [*journal.records], {**journal.blobs}, {**journal.entries}
        return journals, {id: {**inbox} for id, inbox in self._inboxes.items()}, [*self._due]

    def promote(self, standby):
        """Go back to a copy. Returns the sessions that changed, each with its holder if that has not."""
        before = self._journals
        self._journals, self._inboxes, self._due = standby
        changed = {}
        for id in sorted({*before, *self._journals}):
            old, new = before.get(id), self._journals.get(id)
            if not (old and new and old.lease == new.lease and old.records[:1] == new.records[:1]):
                changed[id] = None
            elif old.records != new.records:
                changed[id] = new.holder()
        return changed


class Link:
    """A `Store` that passes calls on to the database. It counts its calls by method, and the bytes read by session.

    Each fault lasts until the time in the attribute of its name.
    """

    away = silent = black_hole = slow = loses_answers = loses_notifications = -math.inf

    def __init__(self, process, fleet):
        self._process, self._database, self._random = process, fleet.database, fleet.random
        self._notes, self._server = fleet.notes, fleet.nursery
        self._unanswered = {}  # leases that were granted, by session
        self.calls, self.bytes_written, self.bytes_read = Counter(), 0, Counter()
        for name in vars(Store):
            if not name.startswith("_") and not hasattr(self, name):
                setattr(self, name, partial(self._call, name))

    async def open(self):
        await trio.lowlevel.checkpoint()

    close = open

    async def acquire(self, session_id, holder, ttl):
        lease = await self._call("acquire", session_id, holder, ttl)
        self._unanswered.pop(session_id, None)
        return lease

    async def _call(self, method, *arguments, **options):
        self.calls[method] += 1
        if method in _POLLS:  # most calls are these, and a sleep would double the time that a run takes
            await trio.lowlevel.checkpoint()
        else:
            await trio.sleep(self._random.uniform(0.0002, 0.004))
        now, is_write = trio.current_time(), method not in _READS | _POLLS
        if now < self.black_hole:
            await trio.sleep_forever()
        if now < max(self.away, self.silent):
            await trio.sleep_until(self.silent)
            raise StoreError("the store is away", passing=True)
        do = partial(self._do, method, arguments, options)
        result = await self._slowly(do) if now < self.slow else do()
        if now < self.loses_answers and method not in _POLLS and self._random.random() < 0.4:
            self._notes.injected["lost answer"] += 1
            self._notes.fault("lost answer", self._process, silence := self._random.choice([0, 0, 0.3, _SILENCE]))
            if is_write:
                self._notes.tell(f"fault: {self._process} loses the answer to {method} {_about(arguments)}")
            await trio.sleep(silence)
            raise StoreError("the connection broke", uncertain=is_write, passing=True)
        await trio.lowlevel.checkpoint()
        if isinstance(result, Exception):
            raise result
        return result

    async def _slowly(self, do):
        """The database takes its time, and goes on if the caller gives up or dies."""
        done, results = trio.Event(), []

        async def serve():
            await trio.sleep(delay)
            results.append(do())
            done.set()

        delay = self._random.choice([0.05, 0.3, 1, _SLOWEST]) * self._random.random()
        self._notes.fault("slow call", self._process, delay)
        self._server.start_soon(serve)
        await done.wait()
        return results[0]

    def _do(self, method, arguments, options):
        database = self._database
        try:
            # As in the databases, an acquisition whose answer was lost gets the same lease.
            lease = self._unanswered.get(arguments[0]) if method == "acquire" else None
            if lease and not database.do("renew", [lease], arguments[2]):
                return lease
            result = database.do(method, *arguments, **options)
        except LooprigError as error:
            return error
        if method == "acquire":
            self._unanswered[result.session_id] = result
        elif method in ("append", "put_blobs"):
            self.bytes_written += sum(map(len, arguments[2] if method == "append" else arguments[1].values()))
        elif method == "read":
            self.bytes_read[arguments[0]] += sum(len(record) for _, record in result)
        elif method == "read_inbox":
            self.bytes_read[arguments[0]] += sum(len(mail.data) for mail in result)
        elif method == "get_blob":
            self.bytes_read[arguments[0]] += len(result or b"")
        return result


class NotifyingLink(Link):
    """A link with `Notifications`, as to PostgreSQL."""

    def publish(self, channel, payload):
        if trio.current_time() >= max(self.away, self.silent, self.black_hole):
            self._database.publish(channel, payload)

    def listen(self, channel):
        return _Listening(self, self._database.listen(channel))

    def hears(self):
        now = trio.current_time()
        if now < self.loses_notifications and self._random.random() < 0.7:
            self._notes.injected["lost notification"] += 1
            return False
        return now >= max(self.away, self.silent, self.black_hole)


class _Listening:
    def __init__(self, link, block):
        self._link, self._block = link, block

    async def __aenter__(self):
        self._payloads = await self._block.__aenter__()
        return self

    async def __aexit__(self, *error):
        return await self._block.__aexit__(*error)

    def __aiter__(self):
        return self

    async def __anext__(self):
        while True:
            payload = await anext(self._payloads)
            if self._link.hears():
                return payload


def _about(arguments):
    with suppress(AttributeError):
        return f"on {arguments[0].session_id}"
    return f"on {arguments[0]}" if isinstance(arguments[0], str) else "of all its leases"
