"""Chromium, with no window."""

import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import threading
import time

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


class Page:
    """A tab, driven by Chromium's DevTools protocol over a pipe."""

    def __init__(self, browser, url):
        self.browser, self.session = browser, {}
        target = self.call("Target.createTarget", url=url)
        self.session = self.call("Target.attachToTarget", flatten=True, **target)

    def call(self, method, **parameters):
        self.browser.stdin.write(json.dumps({"id": 1, "method": method, "params": parameters} | self.session) + "\0")
        self.browser.stdin.flush()
        reply = {}
        while "id" not in reply:  # the others are events
            message = ""
            while (character := self.browser.stdout.read(1)) != "\0":
                assert character, "Chromium ended, or ran out of time"
                message += character
            reply = json.loads(message)
        assert "error" not in reply, reply
        return reply["result"]

    def value(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"].get("value")

    def texts(self, selector):
        return self.value(f"[...document.querySelectorAll('{selector}')].map((node) => node.textContent)")

    def status(self):
        while not (found := self.texts("#status")) or found[0].endswith("…"):
            time.sleep(0.2)
        return found[0]

    def score(self, text):
        self.value("document.getElementById('text').focus(); document.getElementById('text').select()")
        self.call("Input.insertText", text=text)
        self.value("document.getElementById('score').click()")
        return self.status()


@contextlib.contextmanager
def running(tmp_path):
    assert BROWSER, "Chromium is not on PATH"
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    # Chromium reads commands from descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", BROWSER, "--remote-debugging-pipe", *flags]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        end = functools.partial(os.killpg, process.pid, signal.SIGKILL)
        deadline = threading.Timer(180, end)
        deadline.start()
        try:
            yield process
        finally:
            deadline.cancel()
            end()
