"""One session while this runtime owns it: the supervisor that opens it and tears it down, and the handles on it.

A handle turns a call into a command. `intake` runs the user code that has to see a command, and `loops` takes it to
its loop's actor. Nothing here knows of other sessions, except through the `Services` that the runtime shares.
"""
