"""One session while this runtime owns it: the supervisor that opens it and tears it down, and the handles on it.

A handle turns a call into a command, and the command's outcome into a value or an error. It publishes nothing.
Nothing here knows of other sessions, except through the `Services` that the runtime shares among them.
"""
