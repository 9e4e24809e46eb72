"""Another process with the workspace ROOT: `hold ROOT STORE`, `fork ROOT STORE`, or `rewind ROOT STORE SEQ CHANGES`."""

import os
import signal
import sys

import trio

import looprig_trio as lr
from looprig_trio.testing import FunctionModel


async def unused(request):
    return ""


def die_before_change(count):
    def hook(name, args):
        nonlocal count
        relative = name in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink") and args[-1] != -1
        if (relative or name == "os.chmod") and (count := count - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


async def main(verb, root, store, seq=None, changes=None):
    rig = lr.Rig(lr.Loop("editor", model=FunctionModel(unused)), workspace=lr.Workspace(root))
    async with lr.open_runtime(rig, store=store) as runtime:
        session = await runtime.session("s")
        if verb == "rewind":
            die_before_change(int(changes))
            await session.rewind(int(seq))
            os._exit(0)
        if verb == "fork" and os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        print("holding", flush=True)
        await trio.to_thread.run_sync(sys.stdin.read)


trio.run(main, *sys.argv[1:])
