"""The actors of a session. Each is one Trio task with a mailbox, runs no user code, and imports no other.

Only they and the supervisor publish events, and each type of event has one publisher:

    hub          none: it stores what the others publish
    loop         inputs, turns, replies, calls, gates, delegations and compactions
    lane         the start and the end of a hustle's run
    workspace    checkpoints and rewinds
    supervisor   the start and the stop of the session, and the start of each loop
"""
