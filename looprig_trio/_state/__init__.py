"""What a session knows, and what it does about it. Nothing here does I/O, reads a clock or uses Trio.

A session is a journal of events. Everything else is derived, in one direction:

    command --decide--> events --fold--> state --plan--> more events, and the work that is wanted

`data` is the state, and `fold` is how an event changes it. `rules.decide` says what a command leads to, and `plan.plan`
what happens next; the rules behind them are in `inputs`, `turns`, `calls`, `waits`, `steps`, `values`, `schedules`,
`children`, `holds` and `trouble`. `names` finds the loop that a user means, and `summary` is what can be seen from
outside. They obey these rules:

1. The state is flat. A record refers to another by its id, never by holding it. So two states can be compared with
   `==`, and one can be encoded.

2. Only the fold changes the state, and only by an event. It runs when an event is published and again on replay, so
   a live state and a restored one cannot differ. The fold knows no limit and no rig: both may have changed by the
   time that a journal is replayed.

3. Every stored event is made here. A rule only reads: it gives events, and leaves the state as it was. A command that
   needs the time or a fresh id carries them.

4. The events of one decision are stored together or not at all. Between two decisions the process may die. So
   whatever is still owed (a report, a result, the end of an orphan) has to be visible in the state, where the next
   owner will find it.

5. Every call gets exactly one result, and no turn ends while it has an open call or gate. So each request to a model
   is valid, however the turn before it ended.

6. Whatever a loop waits for is a `Wait`, with a kind and a due time.
"""
