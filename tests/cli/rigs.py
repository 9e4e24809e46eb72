"""The rig that the tests chat with. The first word of an input says what its model does."""

import logging
import os
import time

import trio

import looprig_trio as lr
from looprig_trio.errors import ModelError
from looprig_trio.testing import FunctionModel
from looprig_trio.tools import Files, ask_user

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e\r\0\ud800</script><img src=x onerror=alert(1)><!--<script>$data"

MARKDOWN = f"""# Plan

Some **bold** words, and List<int>.
Next line

```python
print("code")
```

[click](http://example.test/\x1b]52;c;eA==\x07) [site](http://example.test/x) ![picture](http://example.test/p.png)
&#27;[2J &#x202e; &#13; &#12; &#x9b; [bold red]markup[/]

<div>html</div>

| Path |
| --- |
| {"x" * 130}/last |

[label]: http://example.test/defined
"""
opened = []


def deps(id):
    opened.append(id)
    return f"deps of {id}"


@lr.tool
async def remind(ctx: lr.ToolContext) -> None:
    await ctx.submit("reminder", delay=1)


@lr.tool
async def whoami(ctx: lr.ToolContext) -> str:
    return f"{ctx.deps}, among {opened}"


@lr.tool(approval=True)
async def pay(amount: int) -> str:
    return f"paid {amount}"


@lr.tool
async def hang(ctx: lr.ToolContext) -> None:
    await ctx.progress("hanging")
    await trio.sleep_forever()


@lr.tool
async def block() -> None:
    print("blocking", flush=True)
    time.sleep(600)


@lr.tool
async def explode(text: str) -> None:
    raise RuntimeError(HOSTILE)


class Puppet:
    def __init__(self):
        self.attempts = 0

    async def respond(self, request, emit):
        last = request.messages[-1]
        word, _, rest = last.text.partition(" ")
        if last.role == "tool":
            text = f"{last.status}: {last.text}"
        elif word in ("hang", "block", "whoami", "remind"):
            return lr.ModelResponse(lr.ToolCall(word))
        elif word == "pay":
            return lr.ModelResponse([lr.ToolCall("pay", {"amount": int(amount)}) for amount in rest.split()])
        elif word == "ask":
            return lr.ModelResponse(lr.ToolCall("ask_user", {"question": rest}))
        elif word == "delegate":
            return lr.ModelResponse(lr.ToolCall("start_agent", {"agent": "child", "task": rest}))
        elif word == "markdown":
            await emit(MARKDOWN)
            return lr.ModelResponse(MARKDOWN)
        elif word == "write":
            return lr.ModelResponse(lr.ToolCall("write_file", {"path": "a.txt", "content": "keep\nold\n"}))
        elif word == "edit":
            change = {"path": "a.txt", "old_text": "keep\nold", "new_text": "keep\nnew \x1b[2J\u202e"}
            return lr.ModelResponse(lr.ToolCall("edit_file", change))
        elif word == "count":
            text = f"{sum(message.role == 'user' for message in request.messages)} messages"
        elif word == "hostile":
            await emit(HOSTILE)
            return lr.ModelResponse([HOSTILE, lr.ToolCall("explode", {"text": HOSTILE}), lr.ToolCall(HOSTILE)])
        elif word == "fail":
            raise ModelError("the provider is down")
        elif word == "stall":
            await emit("so far")
            await trio.sleep_forever()
        elif word == "freeze":
            logging.getLogger("rigs").warning("frozen")
            await trio.sleep_forever()
        elif word == "warn":
            await emit("so far")
            logging.getLogger("rigs").warning("careful")
            return lr.ModelResponse("so far")
        elif word == "break":
            await emit("false start")
            await trio.sleep(0.3)
            raise ModelError("cut off")
        elif word == "retract":
            await emit("false start")
            return lr.ModelResponse(lr.ToolCall("whoami") if rest == "call" else "the truth")
        elif word == "flaky" and not self.attempts:
            self.attempts += 1
            await emit("false start")
            raise ModelError("overloaded", retryable=True, retry_after=0.01)
        else:
            text = "0123456789" * 500 if word == "flood" else f"echo {last.text}"
        for character in text:
            await emit(character)
        return lr.ModelResponse(text, usage=lr.Usage(10, 5))


main = lr.Loop(
    "main",
    model=Puppet(),
    tools=[pay, hang, block, explode, ask_user, whoami, remind],
    delegates=["child"],
    compact=100_000,
)
child = lr.Loop("child", model=Puppet(), tools=[pay])
rig = lr.Rig(main, child)
impatient = lr.Rig(main, child, limits=lr.Limits(gate_timeout=0.2, subscriber_buffer=4, input_bytes=1000))

answers = iter(["twelve", "12"])
typed = lr.Rig(lr.Loop("main", model=FunctionModel(lambda _: next(answers)), output=int))

if root := os.environ.get("EDITOR_ROOT"):
    editor = lr.Rig(lr.Loop("main", model=Puppet(), tools=Files().all), workspace=lr.Workspace(root))


class Guard:
    async def on_input(self, message, ctx):
        if "forbidden" in message.text:
            raise lr.errors.GuardError("not that word")
        return message


guarded = lr.Rig(*rig.loops, hooks=[Guard()])
