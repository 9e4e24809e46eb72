"""What the peers share. Import it first: it turns their telemetry off, and puts `workloads` on the path."""

import asyncio
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ.update(
    AGNO_TELEMETRY="false",
    DO_NOT_TRACK="1",
    LANGCHAIN_TRACING_V2="false",
    LANGSMITH_TRACING="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    OTEL_SDK_DISABLED="true",
    PYDANTIC_AI_NO_BANNER="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)

from workloads import Side


class OnAsyncio(Side):
    sleep = staticmethod(asyncio.sleep)

    @staticmethod
    def run(fn):
        return asyncio.run(fn())

    @staticmethod
    async def gather(fns):
        await asyncio.gather(*(fn() for fn in fns))
