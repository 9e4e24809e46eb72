"""The runtime for asyncio programs. It owns the crossing between the two loops, and uses the public API alone.

Trio runs as a guest of the asyncio loop, in the same thread (`_guest`). A call crosses as a task on the other side
(`_calls`). The user's code is wrapped so that it runs on asyncio (`_rig`), and what the runtime hands to that code is
wrapped so that it runs on Trio (`_handles`). Ctrl-C is kept out of the crossing (`_interrupts`).
"""

from ._opening import connect, on_asyncio, open_runtime, runs_on_trio

__all__ = ["connect", "on_asyncio", "open_runtime", "runs_on_trio"]
