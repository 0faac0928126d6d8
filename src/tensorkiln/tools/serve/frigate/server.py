"""The server's life."""

from __future__ import annotations

import signal
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack

import zmq

from tensorkiln.model.loading import Options
from tensorkiln.tools.serve.frigate.endpoint import Endpoint
from tensorkiln.tools.serve.frigate.kept import KeptUploads
from tensorkiln.tools.serve.frigate.log import Log
from tensorkiln.tools.serve.frigate.models import Models
from tensorkiln.tools.serve.frigate.protocol import Answer, Protocol
from tensorkiln.tools.serve.listening import close_or_exit

_SLACK_BYTES = 64 << 20
"""What the socket takes beyond the limit on uploads: any frame, and a model that can then be told why it is refused."""
_IDLE_MS, _WAITING_MS = 250, 5
_MOST_WAITING = 32
_SWITCH_SECONDS = 0.0005  # a frame waits this long for a compilation, each time that it takes the GIL


def serve_frigate(endpoint: Endpoint, given: str | None, options: Options, most_upload_bytes: int, log: Log) -> None:
    """Returns after SIGINT or SIGTERM."""
    stop = threading.Event()
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: stop.set()))
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
        with endpoint.bound(most_upload_bytes + _SLACK_BYTES) as router:
            models = Models(given, options, KeptUploads(endpoint), log, stop.is_set)
            first, required = list(models.latest().values()), models.get(models.given)
            exchange = _Exchange(router, Protocol(models, most_upload_bytes, log).answer)
            while not stop.is_set() and not all(loading.done() for loading in first):
                exchange.turn(_WAITING_MS)
            if not stop.is_set():
                if required:
                    required.result()
                log.note(f"Serving on {router.getsockopt_string(zmq.LAST_ENDPOINT)}")
            while not stop.is_set():
                exchange.turn(_IDLE_MS)
        log.flush()
        close_or_exit(models.close)


class _Exchange:
    def __init__(self, router: zmq.Socket[bytes], answer: Callable[[bytes, list[memoryview]], Answer]) -> None:
        self._router, self._answer = router, answer
        self._waiting: deque[tuple[list[memoryview], Answer]] = deque(maxlen=_MOST_WAITING)
        """Frigate has long given up on the oldest."""

    def turn(self, most_ms: int) -> None:
        """Takes a request if one comes, and sends the answers that are ready."""
        if self._router.poll(_WAITING_MS if self._waiting else most_ms):
            parts = [part.buffer for part in self._router.recv_multipart(copy=False)]
            start = next((at + 1 for at, part in enumerate(parts) if not part), 1)  # an empty part ends the address
            self._waiting.append((parts[:start], self._answer(bytes(parts[0]), parts[start:])))
        for _ in range(len(self._waiting)):
            address, answer = self._waiting.popleft()
            try:
                next(answer)
            except StopIteration as finished:
                self._router.send_multipart([*address, finished.value])
            else:
                self._waiting.append((address, answer))
