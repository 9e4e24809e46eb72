import re
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import trio
from playwright.sync_api import expect

import looprig_trio as lr
from cli.browser import chromium
from serve.helpers import Server

expect.set_options(timeout=30_000)


class Owner:
    """A runtime in a thread, since Playwright's own loop has this one."""

    @classmethod
    @contextmanager
    def of(cls, rig, store):
        self, ready, leave = cls(), threading.Event(), trio.Event()

        async def main():
            async with lr.open_runtime(rig, store=store, grace=0) as self.runtime:
                self.token = trio.lowlevel.current_trio_token()
                ready.set()
                await leave.wait()

        thread = threading.Thread(target=trio.run, args=[main])
        thread.start()
        assert ready.wait(60)
        try:
            yield self
        finally:
            self.token.run_sync_soon(leave.set)
            thread.join(60)

    def run(self, fn, *args, **options):
        return trio.from_thread.run(partial(fn, *args, **options), trio_token=self.token)

    def tell(self, id, verb, *args, **options):
        return self.run(getattr(self.runtime.ref(id), verb), *args, **options)

    def status(self, id, ready):
        return until(lambda: ready(status := self.tell(id, "status")) and status)

    def gate(self, id, input='refund {"order": 17}'):
        self.tell(id, "submit", input)
        return self.status(id, lambda status: status.gates).gates[0]

    def last_words(self, id):
        self.status(id, lambda status: not status.unfinished)
        return self.tell(id, "history")[-1].text


def until(ready):
    deadline = time.monotonic() + 60
    while not (result := ready()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextmanager
def served(directory, *arguments):
    """A server's process, with the `link` that it has printed."""
    with Server(directory, *arguments) as server:

        def printed():
            assert server.poll() is None, server.log
            return re.search(r"(http://127\.0\.0\.1:\d+\S*)\s", server.output + server.log)

        server.link = until(printed)[1]
        yield server
        assert "Traceback" not in server.log, server.log


def console(directory, *options):
    return served(
        directory,
        "-c",
        "from looprig_trio._cli import main; main()",
        "console",
        "--store",
        "shop.db",
        "--port",
        "0",
        *options,
    )


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a page as a new user. No script may fail, and nothing may break the policy or go to another server."""
    complaints = []

    def visit(url, cookie=None, **options):
        context, origin = stack.enter_context(browser.new_context(**options)), re.match(r"http://[^/]+", url)[0]
        if cookie:
            context.add_cookies([{"name": "user", "value": cookie, "url": origin}])
        page = context.new_page()
        page.on("pageerror", complaints.append)
        page.on("console", lambda said: "Content Security Policy" in said.text and complaints.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(origin) or complaints.append(sent.url))
        page.goto(url)
        return page

    with ExitStack() as stack:
        yield visit
    assert complaints == []


def press(within, name):
    """Click a button once it takes clicks, and the screen shows where it is.

    Playwright would retry with a scroll before each try, and Chromium gives a click that comes in the same instant as a
    scroll to what was there before, which may be the timeline's frame.
    """
    button = within.get_by_role("button", name=name, exact=True)
    expect(button).not_to_have_css("pointer-events", "none")
    button.scroll_into_view_if_needed()
    button.evaluate("() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    button.click()
