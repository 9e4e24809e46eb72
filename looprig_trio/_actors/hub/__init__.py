"""The hub owns the order of a session's events, their way into the store, and their readers. It decides nothing."""
