"""The worker of one run: model calls, evidence, and the checks on the answer.

Its errors may keep nothing that a provider wrote. So they are returned, never raised: a raised error would
hold these frames, and with them the messages.
"""

import inspect
from collections.abc import Callable
from typing import Any

import attrs
import trio

from ..._base.kinds import EvidenceReason, OutputReason, RunStage, ToolResponseReason, ToolStatus
from ..._base.logs import log
from ..._base.text import size_of
from ..._jobs.access import screen
from ..._jobs.context import CallScope
from ..._jobs.jobs import sole_error
from ..._jobs.model_call import ModelCall
from ..._jobs.model_choice import model_of
from ..._jobs.site import Site
from ..._jobs.tool_call import call_tool
from ..._rig.definitions import Hustle, Loop, shape_of
from ..._rig.function import BadArgumentsError
from ..._state.calls import needs_screening
from ...errors import (
    CallbackPanicError,
    EvidenceError,
    EvidenceWorkerPanicError,
    LooprigError,
    ModelError,
    OutputError,
    ToolError,
    ToolResponseError,
)
from ...messages import AssistantMessage, Message, Text, ToolCall, ToolResult, UserMessage
from ...protocols import Model, ModelRequest, Tool


@attrs.frozen
class Output:
    value: Any


class Work:
    """What a run does. One that `compacts` gives its answer as text, even if that has to fit a type."""

    def __init__(
        self, site: Site, hustle: Hustle, input: str, validate: Callable[[Any], object], compacts: bool
    ) -> None:
        assert site.run_id is not None
        self.site, self.hustle, self.run_id, self.input, self.validate = site, hustle, site.run_id, input, validate
        self.compacts, self.model_call = compacts, ModelCall(site)
        self.stage = RunStage.MODEL_RESOLUTION
        self._calls = self._evidence_bytes = 0

    async def run(self, source: Model | Loop) -> Output | LooprigError:
        """Do the run with this model, or with this loop's."""
        model = await model_of(source, self.site.env) if isinstance(source, Loop) else source
        hustle, shape = self.hustle, shape_of(self.hustle)
        messages: list[Message] = [UserMessage(self.input)]
        for rounds_left in reversed(range(hustle.max_rounds)):
            self.stage = RunStage.INFERENCE
            if (why := self.model_call.why_out_of_tokens()) is not None:
                raise ModelError(why)
            request = ModelRequest(
                messages=tuple(messages),
                instructions=hustle.instructions,
                tools=hustle.tools,
                output_schema=shape.schema if shape else None,
                loop=hustle.name,
                session_id=self.site.env.session_id,
            )
            reply = (await self.model_call.ask(model, request)).message
            await trio.lowlevel.checkpoint_if_cancelled()  # a late reply changes nothing
            self.stage = RunStage.OUTPUT
            if not (reply.tool_calls and hustle.tools):
                return await self._answer(reply)
            if (error := self._check_calls(reply)) is not None:
                return error
            if not rounds_left:
                break
            reply = attrs.evolve(reply, content=[self._own(part) for part in reply.content])
            messages.append(reply)
            for call in reply.tool_calls:
                result = await self._gather(call)
                if isinstance(result, LooprigError):
                    return result
                messages.append(result)
        return EvidenceError(EvidenceReason.ROUNDS_EXCEEDED)

    async def _answer(self, reply: AssistantMessage) -> Output | OutputError:
        text, shape = reply.text, shape_of(self.hustle)
        for reason, wrong in (
            (OutputReason.INVALID_SHAPE, bool(reply.tool_calls)),
            (OutputReason.FINISH_REASON, reply.truncated),
            (OutputReason.EMPTY_TEXT, not text.strip()),
            (OutputReason.TOO_LARGE, size_of(text) > self.hustle.max_output),
        ):
            if wrong:
                return OutputError(reason)
        reason = OutputReason.INVALID_JSON
        try:
            output = shape.parse(text) if shape else text
            reason = OutputReason.REJECTED
            if inspect.isawaitable(checked := self.validate(output)):
                checked = await checked
            if checked is False:
                return OutputError(reason)
        except ValueError:
            return OutputError(reason)
        except Exception:
            log.exception("the validator of the hustle %r raised", self.hustle.name)
            return OutputError(reason, CallbackPanicError(RunStage.OUTPUT))
        return Output(text if self.compacts else output)

    def _check_calls(self, reply: AssistantMessage) -> ToolResponseError | EvidenceError | None:
        hustle, calls = self.hustle, reply.tool_calls
        if sum(size_of(call.arguments_json) for call in calls) > hustle.max_output:
            return ToolResponseError(ToolResponseReason.TOO_LARGE)
        if reply.truncated:
            return ToolResponseError(ToolResponseReason.FINISH_REASON)
        ids = [call.id for call in calls if call.id]
        if len(set(ids)) < len(ids):
            return ToolResponseError(ToolResponseReason.DUPLICATE_CALL_ID)
        for call in calls:
            if self._tool(call) is None:
                return ToolResponseError(ToolResponseReason.UNKNOWN_TOOL)
            try:
                call.parse_arguments()
            except ValueError:
                return ToolResponseError(ToolResponseReason.MALFORMED_ARGUMENTS)
        if len(calls) > hustle.max_calls_per_round:
            return EvidenceError(EvidenceReason.CALLS_PER_ROUND_EXCEEDED)
        if self._calls + len(calls) > hustle.max_calls:
            return EvidenceError(EvidenceReason.CALLS_EXCEEDED)
        return None

    def _tool(self, call: ToolCall) -> Tool | None:
        return next((tool for tool in self.hustle.tools if tool.name == call.name), None)

    def _own(self, part: Any) -> Any:
        if not isinstance(part, ToolCall):
            return part
        self._calls += 1
        return attrs.evolve(part, id=f"{self.run_id}-{self._calls}", provider_id=part.id)

    async def _gather(self, call: ToolCall) -> ToolResult | EvidenceError | ToolResponseError:
        tool = self._tool(call)
        assert tool is not None
        ctx = CallScope(self.site, call.id, tool.name)
        reason = EvidenceReason.PREPARATION
        try:
            if needs_screening(tool):
                screening = await screen(tool, call, ctx)
                if screening.denial or screening.gated:
                    return EvidenceError(EvidenceReason.ACCESS_REFUSED)
            reason = EvidenceReason.EXECUTION
            result = await call_tool(tool, call, ctx)
            assert isinstance(result, ToolResult)  # a hustle's tool cannot defer
            return self._keep(result)
        except Exception as error:
            if isinstance(error, BadArgumentsError):
                return ToolResponseError(ToolResponseReason.MALFORMED_ARGUMENTS)
            if not isinstance(sole_error(error), ToolError):
                log.exception("the tool %r of the hustle %r raised", tool.name, self.hustle.name)
                return EvidenceError(EvidenceReason.INTERNAL, EvidenceWorkerPanicError(self.run_id))
        return EvidenceError(reason)

    def _keep(self, result: ToolResult) -> ToolResult | EvidenceError:
        if result.status is not ToolStatus.OK:  # a hook's doing
            denied = result.status is ToolStatus.DENIED
            return EvidenceError(EvidenceReason.ACCESS_REFUSED if denied else EvidenceReason.EXECUTION)
        size = size_of(result.text)
        self._evidence_bytes += size
        if not all(isinstance(part, Text) for part in result.content):
            return EvidenceError(EvidenceReason.INVALID_RESULT)
        if size > self.hustle.max_result:
            return EvidenceError(EvidenceReason.RESULT_TOO_LARGE)
        if self._evidence_bytes > self.hustle.max_evidence:
            return EvidenceError(EvidenceReason.EVIDENCE_TOO_LARGE)
        return result
