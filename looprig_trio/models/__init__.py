"""Models on the providers' official SDKs, and `Fallback` and `Limited`, which wrap any model.

`openai` and `anthropic` each need the extra of that name. An adapter makes one attempt at one request. Retries,
deadlines and the conversation are the runtime's.
"""

from ._fallback import Fallback
from ._limited import Limited

__all__ = ["Fallback", "Limited"]
