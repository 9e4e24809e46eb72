"""Every bound that a rig can set. Times are in seconds and sizes in bytes of UTF-8."""

import math
from typing import Any

import attrs

from .._base.kinds import ShutdownCleanupPhase as Phase
from ..errors import DefinitionError

KIB, MIB = 1024, 1024 * 1024


def check_seconds(field: str, value: object, *, zero: bool = False) -> None:
    number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (number and (0 < value < math.inf or (zero and value == 0))):  # type: ignore[operator]
        least = "0 or more" if zero else "above 0"
        raise DefinitionError(field, f"must be a finite number of seconds, {least}; got {value!r}")


def seconds(default: float | None) -> Any:
    def check(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if value is not None or default is not None:
            check_seconds(field.name, value)

    return attrs.field(default=default, validator=check)


def count(default: int | None, least: int = 1) -> Any:
    def check(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if (value is not None or default is not None) and not (type(value) is int and value >= least):
            raise DefinitionError(field.name, f"must be a whole number, {least} or more; got {value!r}")

    return attrs.field(default=default, validator=check)


@attrs.frozen(kw_only=True)
class ShutdownTimeouts:
    """The deadline of each phase of teardown. `None` derives it from the `Limits` of what the phase waits for.

    `loop_drain` is then `cancel_timeout + store_timeout`, `hustle_drain` is
    `cancel_timeout + finalizer_timeout`, and `hub_stop` is `store_timeout`.
    """

    loop_send: float = seconds(1.0)
    loop_drain: float | None = seconds(None)
    hustle_drain: float | None = seconds(None)
    collab_broker: float = seconds(0.5)
    checkpoint_drain: float = seconds(2.0)
    session_resources: float = seconds(3.5)
    hub_stop: float | None = seconds(None)
    lease_release: float = seconds(2.0)


@attrs.frozen(kw_only=True)
class Limits:
    """Bounds on a session. docs/limits.md says what happens past each."""

    queued_inputs: int = count(64)
    delayed_inputs: int = count(256)
    input_bytes: int = count(16 * MIB)
    input_parts: int = count(10_000)
    steps_per_turn: int = count(100)
    tokens_per_turn: int | None = count(None)
    tokens_per_session: int | None = count(None)
    crashes_per_step: int = count(3)
    output_retries: int = count(2, least=0)

    parallel_tool_calls: int = count(8)
    tool_result_bytes: int = count(256 * KIB, least=64)
    long_result_bytes: int = count(16 * MIB, least=64)
    tool_threads: int = count(40)
    prepare_timeout: float = seconds(60.0)
    hook_timeout: float = seconds(60.0)
    gate_timeout: float | None = seconds(None)

    durable_steps: int = count(100_000)
    step_result_bytes: int = count(MIB, least=64)
    session_values: int = count(100)
    value_bytes: int = count(64 * KIB)
    schedules: int = count(100)

    delegation_depth: int = count(3)
    busy_children: int = count(64)
    follow_ups: int = count(100, least=0)

    model_retries: int = count(2, least=0)
    max_retry_delay: float = seconds(60.0)
    first_event_timeout: float | None = seconds(None)
    silence_timeout: float = seconds(120.0)

    lane_running: int = count(4)
    lane_queued: int = count(64, least=0)
    finalizer_timeout: float = seconds(3.0)
    cancel_timeout: float = seconds(1.0)

    deps_timeout: float = seconds(60.0)
    subscriber_buffer: int = count(256)
    inline_record_bytes: int = count(512 * KIB, least=256)
    store_timeout: float = seconds(5.0)
    shutdown: ShutdownTimeouts = ShutdownTimeouts()

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.shutdown, ShutdownTimeouts):
            raise DefinitionError("shutdown", f"must be a ShutdownTimeouts; got {self.shutdown!r}")


_PHASES = tuple(Phase)


def phase_timeouts(limits: Limits) -> dict[Phase, float]:
    derived = {
        Phase.LOOP_DRAIN: limits.cancel_timeout + limits.store_timeout,
        Phase.HUSTLE_DRAIN: limits.cancel_timeout + limits.finalizer_timeout,
        Phase.HUB_STOP: limits.store_timeout,
    }
    return {phase: getattr(limits.shutdown, phase) or derived[phase] for phase in _PHASES}


def shutdown_bound(limits: Limits) -> float:
    return sum(phase_timeouts(limits).values())
