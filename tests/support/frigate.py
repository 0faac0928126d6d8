"""A client written from the description of Frigate's ZMQ protocol, and a server for it. It imports no tensorkiln."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zmq


class Client:
    """`frame_seconds` is 0.2 in Frigate. Tests wait longer, since they time nothing."""

    def __init__(self, endpoint, name="model.onnx", model=b"", frame_seconds=60):
        self.endpoint, self.name, self.model, self.frame_seconds = endpoint, name, model, frame_seconds
        self.uploads, self.socket = 0, None
        self.connect()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close(0)

    def connect(self):
        if self.socket is not None:
            self.socket.close(0)
        self.socket = zmq.Context.instance().socket(zmq.REQ)
        self.socket.connect(self.endpoint)

    def send(self, header, *parts):
        self.socket.send_multipart([header if isinstance(header, bytes) else json.dumps(header).encode(), *parts])

    def ask(self, header, *parts, seconds=30):
        """None after a timeout."""
        self.send(header, *parts)
        if not self.socket.poll(seconds * 1000):
            self.connect()
            return None
        [reply] = self.socket.recv_multipart()
        return reply

    def upload(self):
        self.uploads += 1
        reply = json.loads(self.ask({"model_data": True, "model_name": self.name}, self.model))
        return reply["model_saved"] and reply["model_loaded"]

    def shake_hands(self):
        reply = json.loads(self.ask({"model_request": True, "model_name": self.name}))
        return reply["model_loaded"] if reply["model_available"] else self.upload()

    def detect(self, tensor, model_type):
        """None after a timeout, and the handshake that follows one."""
        header = {"shape": tensor.shape, "dtype": tensor.dtype.name, "model_type": model_type}
        if (reply := self.ask(header, tensor.tobytes(), seconds=self.frame_seconds)) is None:
            assert self.shake_hands()
            return None
        return np.frombuffer(reply, np.float32).reshape(20, 6)


@dataclass
class Server:
    process: subprocess.Popen
    output: Path

    def log(self):
        return self.output.read_text()

    @property
    def endpoint(self):
        """Waits until it is announced."""
        while "\n" not in (rest := self.log().partition("Serving on ")[2]):
            assert self.process.poll() is None, self.log()
            time.sleep(0.01)
        return rest.partition("\n")[0]


@contextmanager
def ipc_endpoint():
    """pytest's folders are too long for a socket's path."""
    with tempfile.TemporaryDirectory() as folder:
        yield f"ipc://{folder}/detector"


@contextmanager
def detecting(endpoint, *arguments, prelude="", **environment):
    """The `prelude` is Python that runs first. The server is killed at the end."""
    script = f"{prelude}\nfrom tensorkiln.cli import main; main()"
    command = [sys.executable, "-c", script, "serve", "--frigate", endpoint, *map(str, arguments)]
    with (
        tempfile.TemporaryDirectory() as folder,
        (output := Path(folder, "log")).open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment) as process,
    ):
        try:
            yield Server(process, output)
        finally:
            process.kill()
