"""The metrics. No label holds an id, or anything that a user or a model wrote."""

from opentelemetry.metrics import Histogram, Meter

# The first two are what the conventions advise.
_TOKENS = [4**power for power in range(14)]
_SECONDS = [0.01 * 2**power for power in range(14)]
_SHORT_SECONDS = [0.00025 * 2**power for power in range(16)]


class Metrics:
    def __init__(self, meter: Meter) -> None:
        def seconds(name: str, description: str, buckets: list[float] = _SECONDS) -> Histogram:
            return meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=buckets)

        count, level = meter.create_counter, meter.create_up_down_counter
        self.tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "Tokens of one model call",
            explicit_bucket_boundaries_advisory=_TOKENS,
        )
        self.model_calls = seconds("gen_ai.client.operation.duration", "One attempt at a model call")
        self.first_chunks = seconds("gen_ai.client.operation.time_to_first_chunk", "The wait for a stream to begin")
        self.turns = seconds("looprig.turn.duration", "A turn, for as long as one runtime had it")
        self.hustles = seconds("looprig.hustle.duration", "A hustle's run, from its admission")
        self.tool_calls = seconds("looprig.tool.duration", "One run of a tool")
        self.steps = seconds("looprig.step.duration", "One try of a step")
        self.commits = seconds("looprig.commit.duration", "One write to a session's journal", _SHORT_SECONDS)
        self.teardowns = seconds("looprig.teardown.duration", "Stopping a session", _SHORT_SECONDS)
        self.sessions = level("looprig.sessions.live", "{session}", "Sessions that this process owns")
        self.queued = level("looprig.inputs.queued", "{input}", "Inputs that wait for their turn in those sessions")
        self.waits = level("looprig.waits.open", "{wait}", "What those sessions wait for")
        self.unknown = count("looprig.tool.unknown_results", "{call}", "Calls that may or may not have had an effect")
        self.unknown_steps = count("looprig.step.unknown_results", "{step}", "Steps whose outcome is unknown")
        self.faults = count("looprig.session.faults", "{session}", "Sessions that a fault brought down")
        self.stragglers = count("looprig.teardown.stragglers", "{straggler}", "What teardown has left running")
