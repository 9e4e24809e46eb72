"""Hustles: bounded side calls to a model. A lane owns their capacity and their records.

A run never touches a conversation. Compaction, which is one, hands its summary to the loop by mail.
"""
