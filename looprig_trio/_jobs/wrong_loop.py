"""What asyncio and Trio say when they meet does not tell a newcomer what to do."""

_SYMPTOMS = ("no running event loop", "no current event loop", "unrecognized yield message")

ADVICE = "asyncio code was called under Trio. Open the runtime with lr.aio.open_runtime; see docs/asyncio.md."


def is_asyncio_under_trio(error: BaseException) -> bool:
    said = error.args[0] if isinstance(error, RuntimeError | TypeError) and error.args else None
    return isinstance(said, str) and any(symptom in said for symptom in _SYMPTOMS)
