"""A loop owns one conversation: its queue, its turn, and the jobs that work for that turn.

What it does is up to the rules in `_state`. It may not touch another loop's queue or jobs, other than by mail.
"""
