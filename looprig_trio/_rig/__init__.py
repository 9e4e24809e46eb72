"""What a user defines: rigs, loops, hustles, tools and limits.

Definitions are frozen and checked on construction. They do no I/O, and know nothing of sessions or their state.
"""
