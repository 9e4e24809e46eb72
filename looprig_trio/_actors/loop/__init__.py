"""A loop owns one conversation: its queue, its turn, and the jobs that work for that turn.

What it does is up to `decide` and `plan` in `_state`. It touches no other loop's jobs.
"""
