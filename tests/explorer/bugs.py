"""The bugs that tests/planted_bugs.py plants. Each is an exact replacement in one source file."""

from typing import NamedTuple


class Bug(NamedTuple):
    """`test` is tried first, to save time. A failure counts only if it has `symptom` in its message."""

    name: str
    path: str
    old: str
    new: str
    test: str
    symptom: str

    def plant(self, source):
        if (count := source.count(self.old)) != 1:
            raise ValueError(f"{self.name!r} fits {self.path} in {count} places; update tests/explorer/bugs.py")
        return source.replace(self.old, self.new)


KERNEL = "actors/looprig_actors/_teardown.py"
TEARDOWN = "looprig_trio/_session/teardown.py"
HANDLE = "looprig_trio/_session/handle.py"
ACTOR = "looprig_trio/_actors/loop/actor.py"
LOOPS = "looprig_trio/_session/loops.py"
CALLS = "looprig_trio/_state/calls.py"
HUSTLE = "looprig_trio/_actors/lane/run.py"
DURABLE = "looprig_trio/_jobs/durable/run.py"
STEPS = "looprig_trio/_state/steps.py"

WEDGED = "test_each_combination_of_wedged_phases_and_callers"
CALLERS = "test_every_order_of_two_callers_and_a_cancellation"
TURN = "test_a_turn_outlives_any_fault_and_a_shutdown"
RESOURCES = "test_resources_close_last_first_after_the_tools_and_whatever_the_others_do"
FINALIZER = "test_a_hustle_is_finalized_once_and_keeps_its_own_error"
MODEL = "test_after_each_operation_the_session_is_as_the_reference_says"
WORKFLOW = "test_the_steps_of_a_workflow_outlive_any_crash"
WAITS = "test_a_workflow_that_is_shut_down_anywhere_can_be_found"

BUGS = [
    Bug(
        "one deadline is shared by all phases",
        KERNEL,
        """    for step in steps:
""",
        """    deadline = trio.current_time() + 17
    for step in steps:
        step = attrs.evolve(step, timeout=max(deadline - trio.current_time(), 0))
""",
        WEDGED,
        "each phase has a deadline of its own",
    ),
    Bug(
        "the lease is released before SessionStopped",
        TEARDOWN,
        """        stopped = hub.publish(records.stopped(""",
        """        await self._release_leases()
        stopped = hub.publish(records.stopped(""",
        TURN,
        "the lease is released, and SessionStopped is not stored",
    ),
    Bug(
        "shutdown is sent to loops one by one",
        TEARDOWN,
        """        for loop in loops:
            self._acks.append(loop.ref.ask_nowait(partial(Stop, self._grace), priority=True))
""",
        """        async def one_by_one():
            unsent = list(loops)
            try:
                while unsent:
                    if (told := self._send_shutdown([unsent.pop(0)])) is not None:
                        await told
            finally:
                for loop in unsent:
                    self._acks.append(loop.ref.ask_nowait(partial(Stop, self._grace), priority=True))

        if len(loops) > 1:
            return one_by_one()
        for loop in loops:
            self._acks.append(loop.ref.ask_nowait(partial(Stop, self._grace), priority=True))
""",
        WEDGED,
        "one stop waited for another",
    ),
    Bug(
        "a finalizer's error replaces the primary",
        HUSTLE,
        """                if outcome.error is None:
                    self.error = error
                else:
                    attach(outcome.error, "finalizer_err", error)
""",
        """                self.error = error
""",
        FINALIZER,
        "the caller got another error than the finalizer",
    ),
    Bug(
        "a result is stored after the fence",
        "looprig_trio/stores/_memory.py",
        """        journal = self._owned(lease)
        if expected != len(journal.records):
""",
        """        journal = self._journals[lease.session_id]
        if expected > len(journal.records):
""",
        "test_a_runtime_that_was_taken_for_dead_stores_nothing_more",
        "nothing is stored behind a fence",
    ),
    Bug(
        "a tool's late result is stored after its call was closed",
        ACTOR,
        """        if jobs.get(job.key) is not job:
""",
        """        if jobs.get(job.key) is not job:
            if job.returned and hasattr(job.result, "call_id"):
                turn_id = job.id.rpartition("-")[0]
                late = ev.ToolCallCompleted(**self.loop.tags(), turn_id=turn_id, tool="late", result=job.result)
                self._hub.publish(late)
""",
        "test_a_result_that_comes_after_a_timeout_or_an_interruption_is_dropped",
        "a late result crashed the loop",
    ),
    Bug(
        "teardown does not wait until SessionStopped is stored",
        TEARDOWN,
        """        await hub.until(lambda: hub.stored >= stopped.seq or hub.fault)
""",
        """        await trio.lowlevel.checkpoint()
""",
        TURN,
        "SessionStopped is last",
    ),
    Bug(
        "a step that fails ends the teardown",
        KERNEL,
        """    await trio.lowlevel.cancel_shielded_checkpoint()
""",
        """        if outcomes[-1].timed_out or outcomes[-1].error:
            break
    await trio.lowlevel.cancel_shielded_checkpoint()
""",
        WEDGED,
        "teardown runs once, in order",
    ),
    Bug(
        "the grace is not added to the deadline of loop_drain",
        TEARDOWN,
        """        self._timeouts[Phase.LOOP_DRAIN] += grace
""",
        "",
        "test_grace_lets_a_tool_finish_and_no_more_than_that",
        "loop_drain timed out after 6 s",
    ),
    Bug(
        "loop_drain forgets the tools of interrupted turns",
        TEARDOWN,
        """        await self._jobs.join(Phase.LOOP_DRAIN)""",
        "",
        RESOURCES,
        "a resource closed under a tool",
    ),
    Bug(
        "the lanes' actors are left running",
        TEARDOWN,
        """        self._session.lanes.cancel()
""",
        "",
        FINALIZER,
        "no task is left but named stragglers",
    ),
    Bug(
        "a cancelled caller leaves shutdown() before teardown is over",
        HANDLE,
        """        with trio.CancelScope(shield=True):  # bounded by the phases' deadlines
            await session.lifecycle.stopped.wait()
""",
        """        await session.lifecycle.stopped.wait()
""",
        CALLERS,
        "a caller left before teardown was over",
    ),
    Bug(
        "only the first caller of shutdown() hears of a failure",
        HANDLE,
        """        errors = session.report.errors
""",
        """        errors = tuple(error for error in session.report.errors if error not in self._callers.received)
""",
        CALLERS,
        "every caller of shutdown() gets the same result",
    ),
    Bug(
        "resources close in the order of their opening",
        "looprig_trio/_jobs/resources.py",
        "resource = resources.pop()",
        "resource = resources.pop(0)",
        RESOURCES,
        "resources closed out of order",
    ),
    Bug(
        "the writer lease is released before the workspace",
        "looprig_trio/_session/supervisor.py",
        """        try:
            if self._workspace is not None:
                self._workspace.release()
            if self.is_deleted:
                await self._delete(self.lease)
        finally:
            await self.services.leases.release(self.lease)
""",
        """        try:
            await self.services.leases.release(self.lease)
        finally:
            if self._workspace is not None:
                self._workspace.release()
""",
        "test_one_session_at_a_time_has_the_workspace",
        "the writer lease is released before the workspace",
    ),
    Bug(
        "a hustle that shutdown cuts off is not finalized",
        HUSTLE,
        """            self.error = error
            await self._call_finalizer(""",
        """            self.error = error
            if self._work.site.closing:
                return
            await self._call_finalizer(""",
        WEDGED,
        "the hustle was not finalized once",
    ),
    Bug(
        "a tool runs before its start is stored",
        ACTOR,
        """ctx, self.ref.post)
                self._hub.when_stored(job.start)""",
        """ctx, self.ref.post)
                job.start()""",
        TURN,
        "nothing is acted on before it is stored",
    ),
    Bug(
        "a restore repeats a tool that is not idempotent",
        CALLS,
        "return tool.idempotent and call.early is None",
        "return call.early is None",
        TURN,
        "no tool runs twice",
    ),
    Bug(
        "a call that is interrupted as it runs is recorded as not started",
        "looprig_trio/_state/turns.py",
        "results.unknown(call_id, why) if call.started else results.not_started(call_id, why)",
        "results.not_started(call_id, why)",
        "test_parallel_calls_under_several_faults",
        "ran, and is recorded as not_started",
    ),
    Bug(
        "a write that the store is unsure of is taken as stored",
        "looprig_trio/_journal/writer.py",
        """            if found == record:
""",
        """            if found is not None:
""",
        TURN,
        "runs, and the journal does not say that it started",
    ),
    Bug(
        "submit() returns before the input is stored",
        "looprig_trio/_session/open_session.py",
        "self._session.send(command)",
        "self._session.send(command, Until.DECIDED)",
        "test_a_ticket_is_given_only_for_what_is_stored",
        "a ticket's input was lost",
    ),
    Bug(
        "a stopped session is listed as having nothing to do",
        "looprig_trio/_state/activity.py",
        "0.0 if state.busy or state.rewinding else None",
        "0.0 if (state.busy or state.rewinding) and not state.stopped else None",
        WEDGED,
        "every accepted input is answered or resumable",
    ),
    Bug(
        "a loop changes the state with no event",
        ACTOR,
        """        return StepJob(""",
        """        self._state.turns[id].steps += 1
        return StepJob(""",
        TURN,
        "replayed state equals live state",
    ),
    Bug(
        "the second answer to a gate is told that it won",
        "looprig_trio/_state/waits.py",
        "agrees = (earlier == Decision.DENY) == (answer.decision is Decision.DENY)",
        "agrees = True",
        "test_the_first_answer_to_a_gate_wins",
        "two answers won",
    ),
    Bug(
        "a key is forgotten once its input is answered",
        "looprig_trio/_state/inputs.py",
        "if command.key in state.keys:",
        "if command.key in state.keys and state.end_of(state.keys[command.key]) is None:",
        MODEL,
        "a key gave a second ticket",
    ),
    Bug(
        "a subscriber that falls behind skips events",
        "looprig_trio/_actors/hub/subscription.py",
        """                self._seen += 1
""",
        """            self._seen = max(self._seen, event.seq)
""",
        MODEL,
        "a subscriber missed events",
    ),
    Bug(
        "a child works on after its parent's turn is withdrawn",
        LOOPS,
        "self._deliver(child_id, None)",
        "pass",
        MODEL,
        "unlike the reference after",
    ),
    Bug(
        "a step runs before its start is stored",
        DURABLE,
        "site.session.hub.when_stored(lambda: job.cancel() if self._is_stopping() else job.start())",
        "job.start()",
        WORKFLOW,
        "nothing is acted on before it is stored",
    ),
    Bug(
        "a restore repeats a step that is not idempotent",
        STEPS,
        "if step.start.idempotent and command.idempotent:",
        "if step.end is None or command.idempotent:",
        WORKFLOW,
        "no step runs twice",
    ),
    Bug(
        "a retry repeats an unknown step that nobody has settled",
        STEPS,
        "(step.end and step.end.status is StepStatus.FAILED)",
        "step.end",
        "test_a_retry_repeats_only_a_step_that_did_not_happen",
        "no step runs twice",
    ),
    Bug(
        "a shutdown withdraws the waits of a workflow",
        DURABLE,
        """            if not self._is_stopping():
                self._decide(WithdrawStep(command.step_id))
""",
        """            self._decide(WithdrawStep(command.step_id))
            if not self._is_stopping():
""",
        WAITS,
        "parking and shutdown withdraw nothing",
    ),
    Bug(
        "the end of a workflow's turn leaves its steps open",
        "looprig_trio/_state/turns.py",
        "events += step_ends.close(state, call.function, interrupted=is_interrupt)",
        "pass",
        WORKFLOW,
        "a function leaves no step or wait open",
    ),
    Bug(
        "a workflow stays parked when one of its waits has ended",
        "looprig_trio/_state/fold_steps.py",
        "wake(turn, event.call_id)",
        "pass",
        WAITS,
        "are not parked, and are not due",
    ),
]
