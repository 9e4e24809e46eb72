"""Everything that runs user code: jobs, the one call to a model, the one call to a tool, and resources.

A job may read the state, and may send commands to a loop. It has no way to publish an event. All that it has of its
session is in its `Site`, so nothing here imports an actor.
"""
