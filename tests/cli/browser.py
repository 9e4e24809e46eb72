"""Headless Chromium, kept off the network."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]


@contextmanager
def chromium():
    if (program := shutil.which("chromium")) is None:
        raise FileNotFoundError("chromium is not on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=QUIET) as browser:
        yield browser
