"""A rig's sessions on one store: hosting them, reaching them from anywhere, and ending the process in time.

It starts supervisors and tells them to stop. It reaches a session here through its `OpenSession`, and one elsewhere
through the store.
"""
