"""Headless Chromium and Firefox, kept off the network."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]
FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
# Marionette itself turns off updates, telemetry and the like.
FIREFOX_PREFERENCES = {"marionette.port": 0, "network.dns.disabled": True, "network.proxy.type": 0}
FIREFOX_PREFERENCES |= {"network.captive-portal-service.enabled": False, "network.connectivity-service.enabled": False}


@contextmanager
def chromium():
    if (program := shutil.which("chromium")) is None:
        raise FileNotFoundError("chromium is not on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=QUIET) as browser:
        yield browser


class Marionette:
    """Firefox's own remote protocol: JSON after its length. Playwright needs a patched Firefox."""

    def __init__(self, stream):
        self._stream = stream
        self._receive()  # a greeting
        self.send("NewSession", timeouts={"implicit": 30_000})

    def send(self, command, **parameters):
        data = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(data), data))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert error is None, error
        return result and result.get("value")

    def find(self, selector):
        using = "xpath" if selector.startswith("//") else "css selector"
        [id] = self.send("FindElement", using=using, value=selector).values()
        return id

    def click(self, selector):
        self.send("ExecuteAsyncScript", script="requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")
        self.send("ElementClick", id=self.find(selector))

    def text(self, selector):
        return self.send("GetElementProperty", id=self.find(selector), name="textContent")

    def _receive(self):
        length = b""
        while (digit := self._stream.read(1)).isdigit():
            length += digit
        return json.loads(self._stream.read(int(length)))


@contextmanager
def firefox(profile):
    profile.mkdir()
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in FIREFOX_PREFERENCES.items()]
    (profile / "user.js").write_text("".join(lines))
    command = [FIREFOX, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            port, deadline = profile / "MarionetteActivePort", time.monotonic() + 120
            while not (port.exists() and port.read_text()):
                assert time.monotonic() < deadline, "Firefox did not start"
                time.sleep(0.1)
            address = "127.0.0.1", int(port.read_text())
            with socket.create_connection(address, 120) as connection, connection.makefile("rwb") as stream:
                yield Marionette(stream)
        finally:
            process.kill()
