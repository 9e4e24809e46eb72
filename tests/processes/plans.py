"""The calls of a plan for program.py."""

import json


def send(label, then="return"):
    return "send", {"label": label, "then": then}


def upsert(label, then="return"):
    return "upsert", {"label": label, "then": then}


def pay(label):
    return "pay", {"label": label}


def child(*plan):
    return "start_agent", {"agent": "child", "task": json.dumps(plan)}
