"""The AG-UI route. A thread is a session, a user's message is an input, and a gate is an interrupt.

A run keeps nothing. It reads the end of the journal into a `Thread`, sends the `Commands` that the page's request
adds to it, and then keeps the `Page` equal to the thread until the page has to act. So any server can take any run.
"""

from .route import run, stop
from .sharing import Sharing
from .tools import PageTools

__all__ = ["PageTools", "Sharing", "run", "stop"]
