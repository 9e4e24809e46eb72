"""The bugs that tests/planted_bugs.py plants for the simulator. Most take back one mend."""

from explorer.bugs import Bug


def bug(name, path, old, new, symptom, *, first_seed=0):
    """Seeds are tried from `first_seed` on. For a rare bug that is one which has shown it, to save time."""
    return Bug(name, f"looprig_trio/{path}", old, new, str(first_seed), symptom)


BUGS = [
    bug(
        "a lease lasts only lease_ttl from its last renewal",
        "_journal/leases.py",
        "ttl * _TERM_PER_TTL",
        "ttl * 2 / 3",
        "no result is lost to a fault shorter than the lease",
    ),
    bug(
        "a command that is posted again is applied again",
        "_session/letters.py",
        "self.id not in state.commands",
        "(self.id not in state.commands or not isinstance(self.command, Stop))",
        "ran after TurnRejectedError",
    ),
    bug(
        "a command in doubt passes for refused",
        "_runtime/delivery.py",
        "raise StoreError(problem, error, uncertain=True,",
        "raise StoreError(problem, error, uncertain=False,",
        "ran after StoreError",
    ),
    bug(
        "mail that comes while a session opens is read after its waits expire",
        "_session/supervisor.py",
        "        if self._row is not None:\n            await self.services",
        "        if self._row is not None and self._row.has_mail:\n            await self.services",
        "a command that came in time counts",
        first_seed=303,
    ),
    bug(
        "an answer waits for its session to open",
        "_runtime/router.py",
        "isinstance(command, _Creating | Retry | Unschedule)",
        "not isinstance(command, Stop)",
        "a command that came in time counts",
    ),
    bug(
        "a Stop waits its turn",
        "_session/letters.py",
        "if letter.is_due(state)]",
        "if False]",
        "a Stop never waits",
    ),
    bug(
        "lost commits are not put back",
        "_journal/trails.py",
        "return row.tip < self.tip and",
        "return False and",
        "nothing happens twice",
    ),
    bug(
        "a command that the store has lost is not posted again",
        "_runtime/router.py",
        "            if not row.has_mail:",
        "            if False:",
        "has not ended",
    ),
    bug(
        "a session cannot be told from the next of its id",
        "_session/supervisor.py",
        "if state.seq else services.world.new_token()",
        'if state.seq else "same"',
        "a reader gets the events of one session",
    ),
    bug(
        "a reader does not wait out an outage",
        "_journal/reader.py",
        "await self.journals.ride_out(partial(self.read_now, read))",
        "await self.read_now(read)",
        "no call fails for a fault shorter than the lease",
    ),
    bug(
        "an orderly stop counts as a death",
        "_session/opening.py",
        "not lease.follows_release and ",
        "",
        "a session is blamed only for a crash",
    ),
    bug(
        "callers poll quickly for as long as a session is being created",
        "_runtime/router.py",
        "min(2 * pause, LONGEST_POLL_SECONDS)",
        "pause",
        "commands asked for",
    ),
    bug(
        "an owner whose lease has lapsed answers from memory",
        "_runtime/router.py",
        "supervisor.session if trio.current_time() < supervisor.services.leases.live_until else None",
        "supervisor.session",
        "has no ticket",
        first_seed=2297,
    ),
    bug(
        "a blob that a failover has lost is not stored again",
        "_journal/writer.py",
        "if blobs and trio.current_time() > blobs_since + _SHORTEST_FAILOVER:",
        "if False:",
        "has not ended",
        first_seed=2848,
    ),
    bug(
        "an owner keeps the lease of a session that is lost whole",
        "_runtime/failover.py",
        "        if hub is not None:  #",
        "        if False:  #",
        "has not ended",
        first_seed=2014,
    ),
    bug(
        "a quiet waiter reads the last record at each look",
        "_runtime/feeds.py",
        "if (row.tip, row.updated_at) != (self.stored, self._compared_at):",
        "if True:",
        "cost stays flat in quiet",
    ),
    bug(
        "durable: a step that was cut off runs again",
        "_state/steps.py",
        "if step.start.idempotent and command.idempotent:",
        "if step.end is None or (step.start.idempotent and command.idempotent):",
        "a step that is not idempotent runs once",
    ),
    bug(
        "durable: a step runs before its start is stored",
        "_jobs/durable/run.py",
        "site.session.hub.when_stored(lambda: job.cancel() if self._is_stopping() else job.start())",
        "job.start()",
        "a step that is not idempotent runs once",
        first_seed=8457,
    ),
    bug(
        "durable: a rerun gets its outcomes in any order",
        "_jobs/durable/outcomes.py",
        " and step.position == self._advance() and is_alone:",
        ":",
        "each run takes the branches",
    ),
    bug(
        "durable: a restore ends a sleep",
        "_state/waits.py",
        "lambda wait: (wait.due or 0) <= by,",
        "lambda wait: (wait.due or 0) <= by or wait.kind is WaitKind.SLEEP,",
        "a sleep ends neither early nor late",
    ),
    bug(
        "durable: a rerun writes its values again",
        "_state/values.py",
        "> stored.get(digest, 0))",
        "> 0)",
        "a rerun puts no old one back",
    ),
    bug(
        "durable: a replica that starts makes its schedule due",
        "_state/schedules.py",
        "(old.message, old.loop_id) == (message, loop.id):\n        return [], None",
        "(old.message, old.loop_id) == (message, loop.id):\n        return fire(state, name, now), None",
        "a schedule gives at most one input",
    ),
]
