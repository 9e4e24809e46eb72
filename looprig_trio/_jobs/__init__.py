"""Everything that runs user code: jobs, the one call to a model, the one call to a tool, and resources.

A job may read the state, and may send commands to a loop. It never publishes an event. It reaches the rest of its
session through the `Host`, so nothing here imports an actor.
"""
