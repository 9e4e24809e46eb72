"""A rig's sessions on one store: hosting them, finding those that have work, and ending the process in time.

It starts supervisors and tells them to stop. It never looks inside a session.
"""
