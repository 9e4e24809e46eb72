"""Hustles: bounded calls to a model beside the conversation. A lane is a queue of their runs, with a capacity.

A run never touches a conversation. Compaction, which is one, hands its summary to the loop by mail.
"""
