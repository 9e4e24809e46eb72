"""The bad luck of a run. Each fault waits for a random time, and then for a random number of the scheduler's passes."""

import trio

from fleet.notes import LEASE_TTL, MOST_SKEW, STORE_TIMEOUT

KINDS = (
    "kill",
    "freeze",
    "deploy",
    "slow deps",
    "slow hooks",
    "outage",
    "outage for all",
    "slow store",
    "lost answers",
    "lost notifications",
    "skew",
    "lost commits",
)
_COUNTED_ONE_BY_ONE = "lost answers", "lost notifications"
_TO_NOTICE = LEASE_TTL  # the time that an owner gets to find that its commits are lost


class Faults:
    def __init__(self, fleet):
        self._fleet, self._notes, self._random = fleet, fleet.notes, fleet.random
        self._frozen, self._lags = set(), False

    async def strike_until(self, end):
        """Inject faults until that time, and return when the last is over."""
        options = self._fleet.options
        async with trio.open_nursery() as nursery:
            while options.faults and (at := trio.current_time() + self._random.expovariate(options.fault_rate)) < end:
                await trio.sleep_until(at)
                await self._fleet.run.some_passes(self._random.choice([0, 1, 3, 10, 30, 100]))
                if processes := [each for each in self._fleet.processes if each.exited > trio.current_time()]:
                    kind, process = self._random.choice(options.faults), self._random.choice(processes)
                    nursery.start_soon(self._strike, kind, process)
        await trio.sleep_until(max([end, *(fault.ended + fault.aftermath for fault in self._notes.faults)]))

    async def _strike(self, kind, process):
        # Most are a little shorter than the lease, which is the longest that must do no harm.
        seconds = self._random.choice([0.2, 1, 4, 11, 13, 14.5, 14.5, 25]) * self._random.uniform(0.9, 1)
        if process.exited <= trio.current_time() or (kind == "freeze" and process in self._frozen):
            return
        if (kind == "deploy" and process.client is None) or (kind == "lost commits" and self._lags):
            return
        if kind not in _COUNTED_ONE_BY_ONE:
            self._notes.injected[kind] += 1
        whom = "" if kind in ("outage for all", "lost commits") else f" of {process}"
        lasts = "" if kind in ("kill", "deploy", "skew", "lost commits") else f" for {seconds:.1f} s"
        self._notes.tell(f"fault: {kind}{whom}{lasts}")
        until = trio.current_time() + seconds
        match kind:
            case "kill" | "deploy":
                process.kill() if kind == "kill" else process.leave()
                await self._fleet.replace(process, self._random.uniform(0, 4))
            case "freeze":
                await self._freeze(process, seconds)
            case "slow deps" | "slow hooks":
                _extend(process.app, kind.replace(" ", "_"), until)
            case "outage" | "outage for all":
                self._cut_off(process if kind == "outage" else None, seconds)
            case "slow store":
                _extend(process.link, "slow", until)
            case "lost answers" | "lost notifications":
                _extend(process.link, kind.replace("lost ", "loses_"), until)
            case "skew":
                process.world.skew = self._random.uniform(-MOST_SKEW, MOST_SKEW)
            case "lost commits":
                await self._fail_over()
        await trio.sleep_until(until)

    async def _freeze(self, process, seconds):
        self._notes.fault("freeze", process, seconds)
        self._frozen.add(process)
        thaw = self._fleet.run.freeze(process.tasks())
        await trio.sleep(seconds)
        thaw()
        self._frozen.remove(process)

    def _cut_off(self, process, seconds):
        """Calls fail at once, or hang and fail at the end, or are never answered."""
        how = self._random.choice(["away", "away", "silent", "black_hole"])
        self._notes.fault("outage", process, seconds, aftermath=STORE_TIMEOUT * (how == "black_hole"))
        for each in self._fleet.processes if process is None else [process]:
            _extend(each.link, how, trio.current_time() + seconds)

    async def _fail_over(self):
        """Promote a standby that lags. Only an owner that lives through that can know what was lost."""
        self._lags, began, standby = True, trio.current_time(), self._fleet.database.standby()
        await trio.sleep(self._random.uniform(0.1, 4))
        changed, lag = self._fleet.database.promote(standby), trio.current_time() - began
        self._notes.tell(f"fault: a standby that is {lag:.1f} s behind is promoted")
        self._notes.rolled_back |= {id for id, holder in changed.items() if holder is None}
        self._notes.shortened += [(id, began + lag, began + lag + _TO_NOTICE) for id in changed]
        self._cut_off(None, self._random.uniform(0.1, 3))
        self._notes.faults[-1].began = began  # the renewals since then are lost too
        await trio.sleep(_TO_NOTICE)
        now, failover = trio.current_time(), self._notes.faults
        for id, holder in changed.items():
            owner = next((each for each in self._fleet.processes if str(holder).startswith(f"{each}:")), None)
            others = [each for each in failover if each.process in (owner, None) and began <= each.ended <= now + 1e3]
            stops = self._notes.calls_to(id, "shutdown", "delete")
            if owner is None or owner.left or len(others) > 1 or any(each.overlaps(began, now) for each in stops):
                self._notes.rolled_back.add(id)
            failed_stops = [at for each, at in self._fleet.run.unstored_stops if each == id and began <= at]
            if failed_stops and self._fleet.options.idle_timeout:  # its owner was letting go of it
                self._notes.rolled_back.add(id)
        self._lags = False


def _extend(owner, name, until):
    setattr(owner, name, max(getattr(owner, name), until))
