"""The actors of a session. Each is one Trio task with a mailbox, runs no user code, and imports no other.

hub     stores the events that the others publish, and only then shows them or acts on them
loop    takes one conversation's commands to the rules, and runs the jobs that the planner wants
lane    admits a hustle's runs, and records their start and their end
"""
