"""The console: one page, and the two routes from which it reads. It acts through the app's ordinary routes.

These routes ask `authorize` about what they would show, as if that had been requested from its ordinary route.
"""

from .page import page
from .reading import session, sessions

__all__ = ["page", "session", "sessions"]
