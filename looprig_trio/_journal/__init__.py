"""A session's journal in a store: the encoding of events, reading, writing, and the leases that allow a write.

It knows nothing of rigs, actors or jobs, and decides nothing about a conversation.
"""
