"""DBOS Transact, with one workflow a turn and the steps model, tool, model. The agent's loop is this file's own.

It syncs the workflow's input, each step's output and the workflow's result. The history is a list in memory, which is
the cheapest way to use DBOS, and restores no conversation. `sqlite` and `postgres` use plain functions, which spare it
its thread hops. `sqlite-async` uses coroutines, as a model that takes time needs. SQLite is set to WAL first.

The workload `workflow` is one workflow of ten steps, with either kind of function.
"""

from on_asyncio import OnAsyncio

# isort: split
import sqlite3
from collections import defaultdict
from contextlib import closing

from dbos import DBOS
from workloads import ANSWER, QUESTION, STEPS_PER_WORKFLOW, add, check, check_synced, main, script

histories, workflows = defaultdict(list), defaultdict(list)


async def model(id):
    history = histories[id]
    last = history[-1]
    if arguments := await script.decide(len(history), last["content"] if last["role"] == "tool" else None):
        return {"role": "assistant", "call": {"id": script.new_id(), "name": "add", "arguments": arguments}}
    return {"role": "assistant", "content": ANSWER}


async def tool(call):
    return {"role": "tool", "call_id": call["id"], "content": str(await add(**call["arguments"]))}


def result_of(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise RuntimeError("plain functions need a model that takes no time")


def begin_turn(id, text):
    workflows[id].append(DBOS.workflow_id)
    histories[id].append({"role": "user", "content": text})
    return histories[id]


@DBOS.step()
def model_step(id):
    return result_of(model(id))


@DBOS.step()
def tool_step(call):
    return result_of(tool(call))


@DBOS.workflow()
def plain_turn(id, text):
    history = begin_turn(id, text)
    while True:
        history.append(reply := model_step(id))
        if "call" not in reply:
            return reply["content"]
        history.append(tool_step(reply["call"]))


async_model_step, async_tool_step = DBOS.step()(model), DBOS.step()(tool)


@DBOS.workflow()
async def async_turn(id, text):
    history = begin_turn(id, text)
    while True:
        history.append(reply := await async_model_step(id))
        if "call" not in reply:
            return reply["content"]
        history.append(await async_tool_step(reply["call"]))


@DBOS.step()
def increment(number):
    script.tool_calls += 1
    return number + 1


@DBOS.workflow()
def count(steps):
    number = 0
    for _ in range(steps):
        number = increment(number)
    return number


@DBOS.step()
async def async_increment(number):
    script.tool_calls += 1
    return number + 1


@DBOS.workflow()
async def async_count(steps):
    number = 0
    for _ in range(steps):
        number = await async_increment(number)
    return number


class Dbos(OnAsyncio):
    modes = ("sqlite", "sqlite-async", "postgres", "postgres-async")

    async def open(self, stack):
        if self.url is None:
            with closing(sqlite3.connect(self.database)) as connection:
                connection.execute("PRAGMA journal_mode=WAL")
        url = self.url or f"sqlite:///{self.database}"
        dbos = DBOS(config={"name": "peer", "system_database_url": url, "enable_otlp": False, "log_level": "ERROR"})
        DBOS.launch()
        stack.callback(DBOS.destroy)
        with dbos._sys_db.engine.connect() as connection:  # the setting is each connection's own
            if self.url is not None:
                check("synchronous_commit", connection.exec_driver_sql("SHOW synchronous_commit").scalar(), "on")
            else:
                check_synced(connection.exec_driver_sql("PRAGMA synchronous").scalar())

    async def turn(self, id):
        return await async_turn(id, QUESTION) if self.mode == "sqlite-async" else plain_turn(id, QUESTION)

    async def workflow(self, id):
        return await async_count(STEPS_PER_WORKFLOW) if self.mode.endswith("-async") else count(STEPS_PER_WORKFLOW)

    async def stored(self, id):
        """A workflow holds its input, and each of its steps one more message."""
        return sum([1 + len(await DBOS.list_workflow_steps_async(workflow)) for workflow in workflows[id]])

    async def close(self, id):
        del histories[id], workflows[id]


if __name__ == "__main__":
    main(Dbos)
