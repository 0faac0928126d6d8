"""Starts `tensorkiln serve` on a free port of the loopback interface, and talks to it."""

import http.client
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families


@dataclass
class Server:
    process: subprocess.Popen
    address: str
    greeting: str

    def connect(self):
        return closing(http.client.HTTPConnection(self.address, timeout=60))

    def open_socket(self, sent=b""):
        """With little room for what it does not read."""
        host, port = self.address.split(":")
        opened = socket.socket()
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        opened.settimeout(60)
        opened.connect((host, int(port)))
        opened.sendall(sent)
        return opened

    def ask(self, path, body=None, headers=None):
        """The status and the body. A dict is posted as JSON."""
        with self.connect() as connection:
            content = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, content, headers or {})
            response = connection.getresponse()
            is_json = response.headers["Content-Type"] == "application/json"
            return response.status, json.load(response) if is_json else response.read()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1].decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(sample.value for sample in samples if sample.name == name and sample.labels == labels)


@contextmanager
def serving(*arguments, prelude="", **environment):
    """The `prelude` is Python that runs first."""
    command = [
        sys.executable,
        "-c",
        f"{prelude}\nfrom tensorkiln.cli import main; main()",
        "serve",
        *map(str, arguments),
        "--port",
        "0",
    ]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **streams, text=True, env=os.environ | environment) as process:
        try:
            greeting = ""
            while not (line := process.stdout.readline()).startswith("Serving on"):
                assert line, greeting
                greeting += line
            yield Server(process, line.strip().rpartition("/")[2], greeting)
        finally:
            process.kill()


def openai_client(server, token="none"):
    import openai

    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://{server.address}/v1", api_key=token, max_retries=0, http_client=direct)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
