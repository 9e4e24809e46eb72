"""Running a durable function. The rules for its steps are in `_state/steps.py`.

The function calls `methods`, which act through its `run`. `step_job` runs one try of a step. `outcomes` hands back what
is stored, in its order, and notices when the function only waits; `tasks` tells it what the function's tasks are doing.
"""
