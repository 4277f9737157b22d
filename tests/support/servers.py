"""`onnxloss serve` in a process of its own, on loopback."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time

import requests


class Server:
    def __init__(self, process, url):
        self.process, self.url, self.port = process, url, int(url.rpartition(":")[2])
        self.session = requests.Session()

    def post(self, route, status=200, headers=None, **body):
        response = self.session.post(self.url + route, json=body, headers=headers)
        assert response.status_code == status, response.text
        return response.json() if status == 200 else response.json()["error"]

    def complete(self, prompt, **body):
        return self.post("/v1/completions", prompt=prompt, **body)

    def metric(self, name):
        found = re.findall(
            rf"^(?:onnxloss_)?{re.escape(name)}(?:_total)? (\S+)", self.get("/metrics").text, re.MULTILINE
        )
        return sum(map(float, found))

    def get(self, route, **headers):
        return self.session.get(self.url + route, headers=headers)

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)


@contextlib.contextmanager
def serving(model, *flags, **environment):
    command = [sys.executable, "-m", "onnxloss", "serve", *map(str, [model, "--port", 0, "--json", *flags])]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, env=os.environ | environment) as process:
        try:
            announced = process.stdout.readline()
            assert announced, process.stderr.read()
            yield Server(process, json.loads(announced)["url"])
        finally:
            process.kill()
