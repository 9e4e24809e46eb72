"""The parts of review_team.py that are about reviewing files, and not about running agents."""
