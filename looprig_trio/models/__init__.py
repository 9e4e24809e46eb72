"""Models on the providers' official SDKs, and `Fallback`. `openai` and `anthropic` each need the extra of that name.

An adapter makes one attempt at one request. Retries, deadlines and the conversation are the runtime's.
"""

from ._fallback import Fallback

__all__ = ["Fallback"]
